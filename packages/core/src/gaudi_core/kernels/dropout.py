"""Dropout. Its twin is `functional.dropout`, whose CPU form spends most of its time drawing numbers."""

import math
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

__all__ = ["dropout", "dropout_like"]


def dropout(hidden: Tensor, rate: float) -> Tensor:
    """As in training mode."""
    if rate == 0:
        return hidden
    if hidden.device.type != "cpu" or rate > 0.99:
        return functional.dropout(hidden, rate)
    # Seeded from torch's generator, so that a resume or a recomputed block draws the same mask.
    seed = torch.randint(2**62, ())
    if torch.compiler.is_compiling():
        # Inductor's `where` on bytes and its division are both slower than these products.
        kept: Tensor = _draw_in_graph(seed, hidden.numel(), rate)
        return hidden * kept.view(hidden.shape) * (1 / (1 - rate))
    kept = _draw_kept(seed, hidden.numel(), rate).view(hidden.shape)
    return cast(Tensor, _Masked.apply(hidden, kept, 1 / (1 - rate)))  # type: ignore[no-untyped-call]


def _draw_kept(seed: Tensor, count: int, rate: float) -> Tensor:
    """Independent bytes that are 0 at this rate, and else 1."""
    bits = np.random.SFC64(seed.numpy().item())
    threshold = math.floor(rate * 256)
    kept: NDArray[np.uint8] = (bits.random_raw(-(-count // 8)).view(np.uint8)[:count] >= threshold).view(np.uint8)
    # A byte gives the rate in 256ths. A Poisson number of uniform hits drops the rest, each place on its own.
    generator = np.random.Generator(bits)
    hits = generator.poisson(count * math.log((1 - threshold / 256) / (1 - rate)))
    kept[generator.integers(count, size=hits)] = 0
    return torch.from_numpy(kept)


# Inductor's own generator would take a quarter of a Wav2Vec2 step.
_draw_in_graph = torch.library.custom_op("gaudi_core::draw_kept", _draw_kept, mutates_args=())
_draw_in_graph.register_fake(lambda seed, count, rate: seed.new_empty(count, dtype=torch.uint8))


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
