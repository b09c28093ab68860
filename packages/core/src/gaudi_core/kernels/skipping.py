"""Zero gradients for weights that a forward pass leaves out. The ranks' exchanges then wait for no gradient."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

__all__ = ["passing_over"]


def zeros_like_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In one launch."""
    if len(tensors) < 2:
        return [torch.zeros_like(each) for each in tensors]
    zeros = [torch.empty_like(each) for each in tensors]
    torch._foreach_zero_(zeros)
    return zeros


def passing_over(hidden: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """`hidden`, whose backward pass also gives each of `weights` a gradient of zero."""
    trained = [each for each in weights if each.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return hidden
    return cast(Tensor, _PassOver.apply(hidden, *trained))  # type: ignore[no-untyped-call]


class _PassOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return upstream, *zeros_like_each(ctx.saved_tensors)
