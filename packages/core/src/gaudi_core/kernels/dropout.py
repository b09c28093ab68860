"""Dropout. Its twin is `functional.dropout`, whose CPU form spends most of its time drawing numbers."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

__all__ = ["dropout_like"]


def dropout(hidden: Tensor, rate: float) -> Tensor:
    """As in training mode."""
    if rate == 0:
        return hidden
    if hidden.device.type != "cpu" or rate > 0.99 or torch.compiler.is_compiling():
        return functional.dropout(hidden, rate)
    # Seeded from torch's generator, so that a resume or a recomputed block draws the same mask.
    generator = np.random.SFC64(torch.randint(2**62, ()).numpy().item())
    draws = generator.random_raw(-(-hidden.numel() // 4)).view(np.uint16)[: hidden.numel()]  # four to a word
    threshold = round(rate * 2**16)
    kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(hidden.shape)
    return cast(Tensor, _Masked.apply(hidden, kept, 2**16 / (2**16 - threshold)))  # type: ignore[no-untyped-call]


def dropout_like(stock: nn.Module, hidden: Tensor) -> Tensor:
    """`stock` is an `nn.Dropout`, or the `nn.Identity` that stands in for one at a rate of 0."""
    return dropout(hidden, getattr(stock, "p", 0.0) if stock.training else 0.0)


class _Masked(torch.autograd.Function):
    """Keeps the mask as bytes for the backward pass, and allocates nothing but its result."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return _scale_kept(hidden, kept, scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _scale_kept(upstream, ctx.saved_tensors[0], ctx.scale), None, None


def _scale_kept(values: Tensor, kept: Tensor, scale: float) -> Tensor:
    result = kept.to(values.dtype)
    return torch.addcmul(values.new_zeros(()), result, values, value=scale, out=result)
