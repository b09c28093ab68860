"""Gradient checkpointing: for our blocks, and for a stock model.

It has to happen inside a compiled block. On a Gaudi each compiled graph has a seed of its own, which `checkpoint`
cannot rewind, so a block that ran a second time would draw other dropout masks.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from gaudi_core.common.errors import UserError, first_line

__all__ = ["enable_recompute", "recompute_inside_hooks", "run_block"]


def _keep_attention_dropout(_: object, op: Any, *arguments: Any, **__: Any) -> CheckpointPolicy:
    """The bridge does not tell torch that FusedSDPA is random, so no seed is saved for it. Its result is kept.

    Not so where a block could not be traced. There the generator is rewound, and a kept op would shift the later masks.
    """
    is_random = op.name().startswith("hpu::sdpa") and "fwd" in op.name() and arguments[4] > 0
    return (
        CheckpointPolicy.MUST_SAVE
        if is_random and type(arguments[0]) is not torch.Tensor
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


_CHECKPOINT = partial(checkpoint, use_reentrant=False)
_AROUND_FUSED_ATTENTION = partial(
    _CHECKPOINT, context_fn=partial(create_selective_checkpoint_contexts, _keep_attention_dropout)
)


def forward(block: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for a block's own, under the same name so that the block can still be copied and pickled."""
    if block._recomputes and block.training and torch.is_grad_enabled():
        return block._checkpoint(partial(block._plain_forward, **keywords), *arguments)
    return block._plain_forward(*arguments, **keywords)


def _take_over(block: nn.Module) -> dict[str, Any]:
    attributes = vars(block)
    if "_plain_forward" not in attributes:
        attributes.update(_plain_forward=block.forward, _recomputes=False)
        attributes.setdefault("_checkpoint", _CHECKPOINT)  # `keep_attention_dropout` may have come first
        attributes["forward"] = MethodType(forward, block)
    return attributes


def compile_block(block: nn.Module, **options: Any) -> None:
    """In place, which keeps parameter names. Its hooks stay outside the graph. `options` are `torch.compile`'s."""
    _take_over(block)["forward"] = MethodType(torch.compile(forward, **options), block)


def ask_for_input_gradient(block: nn.Module, arguments: tuple[Any, ...]) -> None:
    """A hook for before a block's forward pass."""
    if torch.is_grad_enabled() and arguments:
        arguments[0].requires_grad_()


def keep_attention_dropout(block: nn.Module) -> None:
    """For a block with FusedSDPA that runs in a compiled graph."""
    vars(block)["_checkpoint"] = _AROUND_FUSED_ATTENTION


def run_block(block: nn.Module, *arguments: Any, recompute: bool) -> Any:
    """Call a block, with gradient checkpointing if asked. A compiled block does that inside its own graph."""
    if hasattr(block, "_recomputes"):
        vars(block)["_recomputes"] |= recompute
    elif recompute and block.training:
        return getattr(block, "_checkpoint", _CHECKPOINT)(block, *arguments)
    return block(*arguments)


def recompute_inside_hooks(block: nn.Module) -> None:
    """For ZeRO-3, whose forward hook would release the weights in the middle of the backward pass."""
    _take_over(block)["_recomputes"] = True


def recompute_within(block: nn.Module, context: Callable[[], AbstractContextManager[None]]) -> None:
    """For a block that is not compiled: its second run, in the backward pass, gets a `context`."""
    _take_over(block)["_checkpoint"] = partial(_CHECKPOINT, context_fn=lambda: (nullcontext(), context()))


def move_recompute_inside(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Where a stock model would checkpoint a compiled block from outside, make the block do it."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    compiled = [block for block in blocks if hasattr(block, "_recomputes")]
    owners = [each for each in model.modules() if hasattr(each, "_gradient_checkpointing_func")]
    pairs: list[tuple[nn.Module, nn.Module]]
    if any(isinstance(each, GradientCheckpointingLayer) for each in owners):
        pairs = [(block, block) for block in compiled if isinstance(block, GradientCheckpointingLayer)]
    else:  # in older model code the parent does it
        pairs = [(owner, block) for owner in owners for block in compiled if block in list(owner.modules())[1:]]
    for owner, block in (pair for pair in pairs if pair[0] in owners):
        own, theirs = vars(block), vars(owner)
        if own["_checkpoint"] is _CHECKPOINT and theirs["_gradient_checkpointing_func"] is not _call:
            own["_checkpoint"] = theirs["_gradient_checkpointing_func"]  # with the user's options
        own["_recomputes"], theirs["_gradient_checkpointing_func"] = owner.gradient_checkpointing, _call


def _call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def enable_recompute(model: Any) -> None:
    """Stock gradient checkpointing, under its newer name if there is one."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise UserError(f"{first_line(error)}. Remove --gradient_checkpointing.") from error
    model.disable_input_require_grads()  # only the reentrant form needs a gradient for frozen embeddings


def recomputes(model: Any) -> bool:
    """Whether a transformers model has gradient checkpointing on."""
    newer = getattr(model, "is_activation_checkpointing", None)
    return bool(getattr(model, "is_gradient_checkpointing", False) if newer is None else newer)
