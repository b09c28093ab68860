"""Attention: each device's fast form, and their plain twin."""

from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.common.console import notice
from gaudi_core.kernels.dropout import dropout
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, check_kernel

__all__ = ["Attention", "check_attention", "choose_attention", "demanding_flag", "masked_score", "plain_attention"]

_MOST_KEYS_TO_KEEP_SCORES = 512  # their memory grows with the square of this


def masked_score(dtype: torch.dtype) -> float:
    """Not -inf, which would turn a spare example's row into NaN."""
    return max(-1e9, torch.finfo(dtype).min / 2)


def _causal_mask(scores: Tensor) -> Tensor:
    return scores.new_full(scores.shape[-2:], masked_score(scores.dtype)).triu(1)


class Attention(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool = ...) -> Tensor:
        """On `[examples, heads, width, size]`; `k` and `v` may have fewer heads. The additive mask gets no gradient."""


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool = False) -> Tensor:
    """It also takes tensors with more leading dimensions, as long as all have as many heads."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (each.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (k, v))
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    if causal:
        mask = _causal_mask(scores)
    return dropout((scores if mask is None else scores + mask).softmax(dim=-1), rate) @ v


def torch_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool = False) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, mask, rate, causal, enable_gqa=q.shape[1] != k.shape[1])


def cpu_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool = False) -> Tensor:
    # PyTorch's fused CPU kernel has no dropout, and in bf16 it takes up to three times as long as batched products.
    if not rate and (q.dtype != torch.bfloat16 or k.shape[-2] > _MOST_KEYS_TO_KEEP_SCORES):
        return torch_attention(q, k, v, mask, rate, causal)
    # The heads that share their keys go through one product, so that no key is repeated.
    keys, values = k.flatten(0, 1), v.flatten(0, 1)
    if q.dtype != torch.float32:
        keys = keys - keys[:, :1].detach()  # changes no softmax, and keeps the scores small enough to round
    queries = q.reshape(len(keys), -1, q.shape[-1])
    scores = torch.baddbmm(q.new_zeros(()), queries, keys.mT, beta=0, alpha=q.shape[-1] ** -0.5).view(*q.shape[:3], -1)
    if causal:
        mask = _causal_mask(scores)
    weights = dropout((scores if mask is None else scores + mask).softmax(dim=-1), rate)
    return weights.view(*queries.shape[:2], -1).bmm(values).view(q.shape)


def gaudi_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool = False, softmax: str = "None"
) -> Tensor:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    if q.requires_grad and not causal:  # where the fast softmax is not valid
        softmax = "None"
    # Positional only. The None is the default scale, and the True is recompute.
    return cast(Tensor, FusedSDPA.apply(q, k, v, mask, rate, causal, None, softmax, True))


_FAST_SOFTMAX = "FusedSDPA (fast softmax)"
_KERNELS: dict[str, Attention] = {
    "plain attention": plain_attention,
    "PyTorch attention": torch_attention,
    "CPU attention": cpu_attention,
    "FusedSDPA": gaudi_attention,
    _FAST_SOFTMAX: partial(gaudi_attention, softmax="fast"),
}
_BY_DEVICE = {"cpu": "CPU attention", "cuda": "PyTorch attention", "hpu": "FusedSDPA"}
_BY_FLAG = {"eager": "plain attention", "sdpa": "PyTorch attention"}


def demanding_flag(runtime: Runtime) -> str | None:
    """The flag that asks for an attention kernel by name, if one does."""
    args = runtime.args
    if args.attn_implementation:
        return f"--attn_implementation {args.attn_implementation}"
    return "--use_flash_attention" if args.use_flash_attention else None


def choose_attention(runtime: Runtime, causal: bool = False) -> Attention:
    """The kernel that the flags or the device call for, once it has agreed with its twin on that device."""
    args, demanded_by = runtime.args, demanding_flag(runtime)
    name = _BY_FLAG.get(args.attn_implementation or "", _BY_DEVICE[runtime.device.type])
    if demanded_by and args.attn_implementation not in _BY_FLAG and name != "FusedSDPA":
        notice(f"{demanded_by} means Gaudi's FusedSDPA. Without a Gaudi, {name} runs in its place.")
    if causal and args.flash_attention_fast_softmax and runtime.device.type == "hpu":
        if name == "FusedSDPA":
            name, demanded_by = _FAST_SOFTMAX, "--flash_attention_fast_softmax"
        else:
            notice(f"--flash_attention_fast_softmax has no effect with {demanded_by}.")
    mismatch = None if name == "plain attention" else _check(name, runtime, causal)
    if not accept(runtime, name, mismatch, fallback="plain attention", demanded_by=demanded_by):
        name = "plain attention"
    runtime.record.kernels["attention"] = name
    return _KERNELS[name]


def check_attention(runtime: Runtime, causal: bool = False) -> dict[str, str | None]:
    """How the kernel that this device would use differs from its twin, or None where it agrees."""
    name = _BY_DEVICE[runtime.device.type]
    return {name: _check(name, runtime, causal)}


def _check(name: str, runtime: Runtime, causal: bool) -> str | None:
    """A causal model's check has grouped queries, and any other's a key mask."""
    query, key, value = torch.randn(3, 2, 4, 16, 32, generator=torch.Generator().manual_seed(0))
    heads = 2 if causal else 4
    inputs = {"query": query, "key": key[:, :heads], "value": value[:, :heads]}
    padding = torch.where(torch.arange(16) < torch.tensor([16, 9]).view(2, 1, 1, 1), 0, masked_score(runtime.dtype))
    mask = None if causal else runtime.to_device(padding.to(runtime.dtype))
    return check_kernel(_KERNELS[name], plain_attention, runtime, inputs, mask, 0.0, causal)
