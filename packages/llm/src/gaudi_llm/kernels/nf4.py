"""Frozen linear layers whose weights are stored in NF4: four bits each, with a scale for each 64 of a row."""

import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.common.console import notice
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, find_mismatch

Widen = Callable[[Tensor, Tensor, torch.dtype], Tensor]
"""Takes the codes `[..., out, in / 2]` and the scales `[..., out, groups]`. Returns the weight `[..., out, in]`."""

GROUP = 64
_GAUDI_OP = "dequantize_nf4"
_ROWS_AT_ONCE = 1024  # bounds the fp32 copies, also of a stack of experts


def _levels() -> Tensor:
    """Zero, and evenly spaced quantiles of a normal distribution: seven down to -1, and eight up to 1."""
    quantile, reach = NormalDist().inv_cdf, 0.5 - (1 / 30 + 1 / 32) / 2
    shares = [step / 7 for step in range(-7, 0)] + [step / 8 for step in range(9)]
    return torch.tensor([quantile(0.5 + reach * share) / quantile(0.5 + reach) for share in shares])


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, two in a byte with the first in its high half, and the scales in bf16. Rows have an even length."""
    parts = [_quantize_rows(rows) for rows in weight.detach().flatten(0, -2).split(_ROWS_AT_ONCE)]
    codes, scale = (torch.cat(each).unflatten(0, weight.shape[:-1]) for each in zip(*parts, strict=True))
    return codes, scale


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups, levels = rows.float().contiguous().unflatten(1, (-1, math.gcd(rows.shape[1], GROUP))), _levels()
    # The peak keeps its sign, so that its side of zero gets the eight levels.
    peak = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    codes = torch.bucketize(groups / peak.masked_fill(peak == 0, 1), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    chosen = levels[codes]
    # The least-squares scale for these codes. The divisor is under 1 only for a group of zeros.
    scale = (groups * chosen).sum(dim=2) / chosen.square().sum(dim=2).clamp(min=1)
    codes = codes.flatten(1).to(torch.uint8)
    return codes[:, 0::2] * 16 + codes[:, 1::2], scale.bfloat16()


def plain_widen(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """On the host."""
    values = _levels()[torch.stack([codes >> 4, codes & 15], dim=-1).flatten(-2).long()]
    return (values * scale.float().repeat_interleave(values.shape[-1] // scale.shape[-1], dim=-1)).to(dtype)


def _looked_up(pairs: Tensor, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """One look-up gives both values of a byte, so the device needs no op on bits."""
    with torch.autocast(codes.device.type, enabled=False):
        values = functional.embedding(codes.int(), pairs.to(dtype)).view(*scale.shape, -1)
        return (values * scale.to(dtype).unsqueeze(-1)).flatten(-2)


def _on_gaudi(otherwise: Widen, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    size = 2 * codes.numel()
    if size != GROUP * scale.numel():  # Intel tests no smaller group
        return otherwise(codes, scale, dtype)
    flat = torch.ops.hpu.dequantize_nf4(codes.flatten(), scale.to(dtype).flatten(), GROUP, [size], dtype)
    return cast(Tensor, flat.view(*codes.shape[:-1], -1))


def choose_widen(runtime: Runtime) -> Widen:
    looked_up = partial(_looked_up, runtime.to_device(torch.cartesian_prod(_levels(), _levels())))
    runtime.record.kernels["linear"] = f"NF4 weights, widened to {runtime.precision}"
    if runtime.device.type != "hpu":
        return looked_up
    if not hasattr(torch.ops.hpu, _GAUDI_OP):
        notice(f"This Gaudi software has no {_GAUDI_OP}, so --load_in_4bit widens its weights with a table.")
        return looked_up
    fused, stored = partial(_on_gaudi, looked_up), quantize(torch.arange(16.0 * GROUP).sin().view(8, -1))
    # Before release 1.22 the op reads a byte's low half first, and so fails here.
    mismatch = find_mismatch(
        lambda: {"weight": fused(*runtime.to_device(list(stored)), runtime.dtype)},  # type: ignore[call-arg]
        lambda: {"weight": plain_widen(*stored, runtime.dtype)},
        runtime.dtype,
    )
    if not accept(runtime, _GAUDI_OP, mismatch, fallback="a table"):
        return looked_up
    runtime.record.kernels["linear"] = _GAUDI_OP
    return fused


class _Widened(torch.autograd.Function):
    """Widens the weight again in the backward pass, where autograd would keep every layer's wide copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, codes: Tensor, scale: Tensor, widen: Widen) -> Tensor:
        ctx.save_for_backward(codes, scale)
        ctx.widen = widen
        return functional.linear(hidden, widen(codes, scale, hidden.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream @ ctx.widen(*ctx.saved_tensors, upstream.dtype), None, None, None


class Nf4Linear(nn.Linear):
    """An `nn.Linear`, so that PEFT adapts it like any other. Its `weight` holds the codes."""

    compute_dtype = torch.float32
    """In which PEFT makes the adapter."""

    def __init__(self, stock: nn.Linear, widen: Widen, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which draws a random weight
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.weight, self.scale = (nn.Parameter(each, requires_grad=False) for each in quantize(stock.weight))
        self.bias = stock.bias
        self._widen = widen
        self._dtype = dtype

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            rows = input.to(self._dtype).reshape(-1, self.in_features)
            output: Tensor = _Widened.apply(rows, self.weight, self.scale, self._widen)  # type: ignore[no-untyped-call]
        output = output.view(*input.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias
