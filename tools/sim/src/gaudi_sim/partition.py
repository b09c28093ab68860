"""How many launches a compiled graph takes. The bridge runs an op that it lacks on its own, between two pieces."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gaudi_sim import op_table, rules


def count_launches(graph: Graph) -> int:
    """Pieces merge wherever no lacking op lies between them, so their number is that on the worst path."""
    pieces: dict[Node, int] = {}
    outside: set[Node] = set()
    single_ops = 0
    for node in graph.nodes:
        sources = node.all_input_nodes
        pieces[node] = max((pieces[each] for each in sources), default=0)
        if node.op != "call_function":
            outside.add(node)
        elif _is_free(node):
            outside.update([node] * outside.issuperset(sources))
        elif _fits(node):
            pieces[node] = max((pieces[each] + (each in outside) for each in sources), default=1)
        else:
            outside.add(node)
            single_ops += not any(each.is_cpu for each in _tensors(node)) and _name(node) not in rules.COPIES
    return max(pieces.values()) + single_ops


def _op(node: Node) -> Any:
    """What a `checkpoint` wraps to save or replay a random op counts as that op."""
    return next((each for each in (node.target, *node.args[:2]) if isinstance(each, torch._ops.OpOverload)), None)


def _name(node: Node) -> str:
    return op.overloadpacket.__name__ if (op := _op(node)) else ""


def _tensors(*nodes: Node) -> list[Tensor]:
    values = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in nodes])
    return [each for each in values if isinstance(each, Tensor)]


def _is_free(node: Node) -> bool:
    if node.target is operator.getitem or not _tensors(node):
        return True
    if _name(node) == "permute" and _tensors(node)[0].dtype == torch.int64:  # the one view that the bridge lacks
        return False
    return bool(_op(node) and _op(node).is_view) or _name(node) in {"_unsafe_view", *rules.ALLOCATIONS}


def _fits(node: Node) -> bool:
    name, op, tensors = _name(node), _op(node), _tensors(*node.all_input_nodes, node)
    if op is None or all(each.is_cpu for each in _tensors(node)):
        return False
    if name in rules.COPIES:
        return not any(each.is_cpu for each in tensors)
    has_symbols = any(isinstance(size, torch.SymInt) for each in tensors for size in each.shape)
    if has_symbols and (name.startswith("sdpa") or name in ("index", "index_put")):
        return False
    if op.namespace == "hpu":
        return True
    numbers = [each for each in node.args if isinstance(each, float | bool)]
    # The bridge's graph language has no way to write these numbers.
    if any(each != each or (isinstance(each, bool) and name in ("full", "mul")) for each in numbers):
        return False
    if name in ("index", "index_put") and (None in node.args[1] or any(each.is_cpu for each in tensors)):  # type: ignore[operator]
        return False
    return name.removesuffix("_") in op_table.IN_GRAPHS and not rules.falls_back(name, tensors)
