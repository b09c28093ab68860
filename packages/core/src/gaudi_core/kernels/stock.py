"""Making a model's own forward pass fit the device: its precision, its attention, and its blocks for compiling."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import GAUDI_ATTENTION
from gaudi_core.kernels.attention import Attention, choose_attention, demanding_flag, masked_score
from gaudi_core.kernels.recompute import recompute_inside_hooks, recompute_within
from gaudi_core.runtime.base import Runtime

__all__ = ["StockPass", "batch_norms", "listed_blocks", "prepare_stock"]

_STATIC_SDPA, _FUSED_SDPA = "sdpa_always_masked", "sdpa_gaudi_fused"
_NAMES = {"eager": "plain attention", "sdpa": "PyTorch attention", _STATIC_SDPA: "PyTorch attention"}


class StockPass(nn.Module):
    """A model's own forward pass as a path of its own. Call it as the model, and give the task its `blocks`.

    Anywhere in a task's module, it promises that the module traces as one graph, and compile mode then makes one.
    Where blocks are compiled apart, so is each part of the model that lies around them.
    """

    def __init__(self, model: Any, runtime: Runtime, recompute: bool = False) -> None:
        super().__init__()
        self.model = model
        self.blocks = list(listed_blocks(model))
        for each in stock_models(model):
            prepare_stock(each, runtime)
        runtime.record.kernels["forward"] = "stock"
        if recompute and not self.blocks:
            raise UserError(f"{type(model).__name__} has no list of blocks. Remove --gradient_checkpointing.")
        # Not transformers' checkpointing, which many models lack, and which lies outside a compiled block.
        for block in self.blocks if recompute else ():
            recompute_inside_hooks(block)
            if runtime.mode != "compile" and (norms := batch_norms(block)):  # a graph updates them once by itself
                recompute_within(block, partial(_keeping_statistics, norms))
        for owner in model.modules():
            vars(owner).update({name: _Forgetful() for name, each in vars(owner).items() if _is_cache(name, each)})

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.model(*arguments, **keywords)


class _Forgetful(dict[Any, Any]):
    """In place of a cache of values that follow from weights. A replay, or loading weights, would leave it stale."""

    def __contains__(self, key: object) -> bool:
        return False

    def __bool__(self) -> bool:
        return False  # or its owner would replace it with a plain one


def _is_cache(name: str, value: object) -> bool:
    return name.endswith("_cache") and type(value) is dict


def stock_models(module: nn.Module) -> Iterator[Any]:
    """The outermost transformers models in it: itself, or those that PEFT or a script's own module wraps."""
    if isinstance(module, transformers.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from stock_models(child)


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    """The layers that make a row's result in training depend on the other rows of its batch."""
    return [each for each in module.modules() if isinstance(each, _BatchNorm)]


@contextmanager
def _keeping_statistics(norms: list[_BatchNorm]) -> Iterator[None]:
    """So that a block that runs a second time does not count its batch twice."""
    momenta = [each.momentum for each in norms]
    for each in norms:
        each.momentum = 0.0
    try:
        yield
    finally:
        for each, momentum in zip(norms, momenta, strict=True):
            each.momentum = momentum


def prepare_stock(model: Any, runtime: Runtime) -> None:
    """Call it on any model whose own forward pass will run. Only the instance changes."""
    runtime.spare_fp32_from_autocast()
    asked, flag = runtime.args.attn_implementation, demanding_flag(runtime)
    if model.config._attn_implementation == GAUDI_ATTENTION:
        model.set_attn_implementation("sdpa")  # which is what the name has stood for until here
        flag = flag or f'attn_implementation="{GAUDI_ATTENTION}"'
    if asked in ("eager", "sdpa"):
        with suppress(ValueError):  # the model has no such attention, which is announced below
            model.set_attn_implementation(asked)
    wants_fused = bool(flag) and asked not in ("eager", "sdpa")
    if model.config._attn_implementation == "sdpa":
        if wants_fused and runtime.device.type == "hpu":
            _use_masked(model, _FUSED_SDPA, partial(_attend, choose_attention(runtime), runtime.dtype))
        elif runtime.max_shapes is not None:
            _use_masked(model, _STATIC_SDPA, transformers.AttentionInterface()["sdpa"])
    kind = model.config._attn_implementation
    if kind != _FUSED_SDPA:
        name = _NAMES.get(kind, kind)
        if asked == "eager" or kind != "eager":  # which is also what a model without attention says
            runtime.record.kernels["attention"] = name
        if flag and name != _NAMES.get(asked or ""):
            notice(f"{flag} has no effect on this device and model, which runs its own default.")
    if runtime.args.flash_attention_fast_softmax and runtime.device.type == "hpu":
        notice("--flash_attention_fast_softmax has no effect on a model's own forward pass.")


def listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost `ModuleList`s."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_block else listed_blocks(child)


def parts_around(module: nn.Module, blocks: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The largest submodules that have weights and hold none of the `blocks`."""
    for child in (each for each in module.children() if each not in blocks):
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or any(each in blocks for each in child.modules()):
            yield from parts_around(child, blocks)
        elif any(True for _ in child.parameters()):
            yield child


def _use_masked(model: Any, name: str, attention: Any) -> None:
    """transformers reads the padding mask to see if it can be skipped: a host sync, which a replay would freeze.

    This registers an attention with a mask that is always built. The name is not saved with the model.
    """
    stock_mask = transformers.AttentionMaskInterface()["sdpa"]
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, lambda **options: stock_mask(**{**options, **never_skip}))
    model.set_attn_implementation(name)


def _attend(
    kernel: Attention,
    dtype: torch.dtype,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """Our kernel behind transformers' interface."""
    mask, is_causal = attention_mask, options.get("is_causal")
    has_more = any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if has_more or (mask is not None and mask.requires_grad):  # the kernel has no place for these, nor a gradient
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    if not torch.is_autocast_enabled(value.device.type):  # the next layer would not cast the result
        dtype = value.dtype
    if (scale := options.get("scaling")) not in (None, query.shape[-1] ** -0.5):
        query = query * (scale * query.shape[-1] ** 0.5)
    if mask is not None:
        lowest = masked_score(dtype)
        mask = (torch.where(mask, 0, lowest) if mask.dtype == torch.bool else mask.clamp(min=lowest)).to(dtype)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    q, k, v = (each.to(dtype) for each in (query, key, value))
    mixed = kernel(q, k, v, mask, options.get("dropout", 0.0), bool(is_causal) and mask is None and q.shape[2] > 1)
    return mixed.transpose(1, 2).contiguous(), None
