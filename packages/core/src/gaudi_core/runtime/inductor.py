"""Inductor on a CPU, with PyTorch's kernels for GELU, which Inductor does slowly, and softmax, which it repeats."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional


@torch.library.custom_op("gaudi_core::gelu", mutates_args=())
def _gelu(hidden: Tensor) -> Tensor:
    return functional.gelu(hidden.contiguous())


@torch.library.custom_op("gaudi_core::gelu_backward", mutates_args=())
def _gelu_backward(upstream: Tensor, hidden: Tensor) -> Tensor:
    gradient: Tensor = torch.ops.aten.gelu_backward(upstream.contiguous(), hidden.contiguous())
    return gradient


@torch.library.custom_op("gaudi_core::softmax", mutates_args=())
def _softmax(scores: Tensor) -> Tensor:
    return scores.softmax(dim=-1)


for _op in (_gelu, _gelu_backward, _softmax):
    _op.register_fake(lambda first, *_: first.new_empty(first.shape))
_gelu.register_autograd(
    lambda ctx, upstream: _gelu_backward(upstream, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
_softmax.register_autograd(
    lambda ctx, upstream: torch._softmax_backward_data(upstream, ctx.saved_tensors[0], -1, upstream.dtype),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def keep_kernels(graph: fx.GraphModule) -> None:
    """Inductor cannot look into an op of ours, and so calls it."""
    for part in graph.modules():  # a recomputed block is a graph of its own
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                is_gelu = node.target is functional.gelu and not node.kwargs
                is_softmax = node.op == "call_method" and node.target == "softmax" and node.kwargs == {"dim": -1}
                if (is_gelu or is_softmax) and len(node.args) == 1:
                    ops = torch.ops.gaudi_core
                    node.op, node.target, node.kwargs = (
                        "call_function",
                        (ops.gelu if is_gelu else ops.softmax).default,
                        {},
                    )
            part.recompile()


def inductor_with_kernels(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    """A backend for `torch.compile`."""
    keep_kernels(graph)
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)
