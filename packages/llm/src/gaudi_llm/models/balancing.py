"""The auxiliary loss that spreads a mixture's tokens evenly over its experts."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_llm.kernels.experts import expert_layers


class Balancing:
    """Collects the routers' logits. A block returns them, as nothing else leaves a compiled or recomputed one."""

    def __init__(self, routed: dict[nn.Module, list[nn.Module]], index: int, top_k: int, coefficient: float) -> None:
        """`routed` has each block's routers, and `index` says which of their outputs holds the logits."""
        self._coefficient, self._top_k = coefficient, top_k
        self._logits: list[Tensor] = []
        self._first = next(block for block, routers in routed.items() if routers)
        for block, routers in routed.items():
            for router in routers:
                vars(router).update(_route=router.forward, _index=index, forward=MethodType(_route, router))
            if routers:
                vars(block).update(_unrouted=block.forward, _routers=routers, forward=MethodType(_run_block, block))
                block.register_forward_hook(self._collect)

    def _collect(self, block: nn.Module, _: Any, outputs: tuple[Any, list[Tensor]]) -> Any:
        # A pass that ran out of memory has left its own behind.
        self._logits = [*(() if block is self._first else self._logits), *outputs[1]]
        return outputs[0]

    def take_loss(self, weights: Tensor) -> Tensor:
        """Of the last forward pass, pooled over its layers as in transformers. Each place counts `weights` times."""
        logits, self._logits = torch.stack(self._logits), []
        with torch.autocast(logits.device.type, enabled=False):
            odds, shares = logits.float().softmax(dim=-1), weights[:, None] / weights.sum()
            is_chosen = torch.zeros_like(odds).scatter(-1, odds.topk(self._top_k).indices, 1.0)
            load, liking = ((each.mean(dim=0) * shares).sum(dim=0) for each in (is_chosen, odds))
            return (load * liking).sum() * (odds.shape[-1] * self._coefficient)


def choose_balancing(stock: Any, blocks: list[nn.Module], coefficient: float | None) -> Balancing | None:
    """Without a `coefficient`, the config's counts if the routers are trained or the config asks for their logits."""
    config, spec = stock.config.get_text_config(), stock.get_decoder().can_record_outputs.get("router_logits")
    kind, top_k = getattr(spec, "target_class", spec), getattr(config, "num_experts_per_tok", None)
    place = f".{(getattr(spec, 'layer_name', None) or '').strip('.')}"  # some routers are plain linear layers

    def is_router(name: str, module: nn.Module) -> bool:
        # Beside its trained copy of a module, PEFT keeps one that never runs.
        return type(module) is kind and place in f".{name}" and "original_module" not in name

    routed = {block: [each for name, each in block.named_modules() if is_router(name, each)] for block in blocks}
    if not (top_k and any(routed.values())):
        if coefficient:
            raise UserError(f"A {config.model_type} model has no routers to balance. Remove --router_aux_loss_coef.")
        if coefficient is None and getattr(config, "router_aux_loss_coef", None) and expert_layers(stock):
            notice(f"The routers of a {config.model_type} model cannot be found, so no auxiliary loss balances them.")
        return None
    trains = any(weight.requires_grad for each in routed.values() for weight in nn.ModuleList(each).parameters())
    if coefficient is None and (trains or getattr(config, "output_router_logits", False)):
        coefficient = getattr(config, "router_aux_loss_coef", None)
    return Balancing(routed, getattr(spec, "index", 0), top_k, coefficient) if coefficient else None


def _route(router: Any, *arguments: Any) -> Any:
    outputs = router._route(*arguments)
    router._logits = (outputs[router._index] if isinstance(outputs, tuple) else outputs).flatten(0, -2)
    return outputs


def _run_block(block: Any, *arguments: Any, **keywords: Any) -> tuple[Any, list[Tensor]]:
    outputs, logits = block._unrouted(*arguments, **keywords), [router._logits for router in block._routers]
    for router in block._routers:
        router._logits = None
    return outputs, logits
