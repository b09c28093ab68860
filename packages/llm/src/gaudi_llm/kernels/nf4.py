"""Frozen linear layers whose weights are stored in NF4: four bits each, with a scale for each 32 of a row."""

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

GROUP = 32  # the usual 64 costs a small model over a tenth in perplexity
_GAUDI_OP = "dequantize_nf4"
_VALUES_AT_ONCE = 2**18  # bounds the fp32 copies, also of a stack of experts
_STRETCHES = (1.0, 0.92, 1.08, -1.0, 0.85)
"""The scales that a group tries, in units of its peak. The sign decides which side of zero gets eight levels."""
_CELLS = 1024  # of a table that finds the nearest level, for each side of zero. A search takes far longer.


def _levels() -> Tensor:
    """Zero, and evenly spaced quantiles of a normal distribution: seven down to -1, and eight up to 1."""
    quantile, reach = NormalDist().inv_cdf, 0.5 - (1 / 30 + 1 / 32) / 2
    shares = [step / 7 for step in range(-7, 0)] + [step / 8 for step in range(9)]
    return torch.tensor([quantile(0.5 + reach * share) / quantile(0.5 + reach) for share in shares])


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, two in a byte with the first in its high half, and the scales in bf16. Rows have an even length."""
    chunks = weight.detach().flatten(0, -2).split(max(1, _VALUES_AT_ONCE // weight.shape[-1]))
    parts = [_quantize_rows(rows) for rows in chunks]
    codes, scale = (torch.cat(each).unflatten(0, weight.shape[:-1]) for each in zip(*parts, strict=True))
    return codes, scale


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the scale with the least squared error. Large weights count more, as they matter more."""
    groups, levels = rows.float().reshape(-1, math.gcd(rows.shape[1], GROUP)), _levels()
    nearest = torch.bucketize(torch.linspace(-1, 1, 2 * _CELLS + 1), (levels[1:] + levels[:-1]) / 2)
    sizes, rounded = groups.abs(), levels[nearest]
    peak = groups.gather(1, sizes.argmax(dim=1, keepdim=True))
    shares = (groups / peak).nan_to_num_(0)

    def look_up(table: Tensor, stretch: Tensor | float) -> Tensor:
        cells = (shares * (_CELLS / stretch)).clamp_(-_CELLS, _CELLS).add_(_CELLS + 0.5).int()
        return table.index_select(0, cells.flatten()).view_as(cells)

    scales, gains = [], []
    for stretch in _STRETCHES:
        chosen = look_up(rounded, stretch)
        weighted = chosen * sizes
        overlap = (weighted * shares).sum(dim=1)
        scales.append((overlap / (weighted * chosen).sum(dim=1)).nan_to_num_(0))  # least squares, for these codes
        gains.append(overlap * scales[-1])  # by which the error is less than that of zeros
    best = torch.stack(gains, dim=1).argmax(dim=1, keepdim=True)
    codes = look_up(nearest.to(torch.uint8), torch.tensor(_STRETCHES)[best]).view(rows.shape)
    scale = torch.stack(scales, dim=1).gather(1, best) * peak
    return codes[:, 0::2] * 16 + codes[:, 1::2], scale.view(len(rows), -1).bfloat16()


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
    if size != GROUP * scale.numel():  # the self-check covers no other group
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
