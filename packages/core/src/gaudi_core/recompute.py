"""Gradient checkpointing: for our blocks, and for a stock model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gaudi_core.errors import UserError, first_line

__all__ = ["enable_recompute", "run_block"]

_INSIDE = "recomputes_inside_its_hooks"


def run_block(block: nn.Module, *arguments: Any, recompute: bool) -> Any:
    if recompute and block.training and not getattr(block, _INSIDE, False):
        return checkpoint(block, *arguments, use_reentrant=False)
    return block(*arguments)


def recompute_inside_hooks(block: nn.Module) -> None:
    """For ZeRO-3, whose forward hook would release the weights in the middle of the backward pass."""
    plain: Callable[..., Any] = block.forward

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            return checkpoint(plain, *arguments, use_reentrant=False, **keywords)
        return plain(*arguments, **keywords)

    vars(block).update({"forward": forward, _INSIDE: True})


def enable_recompute(model: Any) -> None:
    """Stock gradient checkpointing, under its newer name if there is one."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise UserError(f"{first_line(error)}. Remove --gradient_checkpointing.") from error


def recomputes(model: Any) -> bool:
    newer = getattr(model, "is_activation_checkpointing", None)
    return bool(getattr(model, "is_gradient_checkpointing", False) if newer is None else newer)
