"""Comparing a rewritten forward pass or a fused kernel with its plain twin before it is trusted."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gaudi_core.errors import UserError, first_line
from gaudi_core.runtime.base import Runtime

# The largest error, as a share of the largest value in the twin's tensor.
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 8e-2}
_SMALLEST_SCALE = 1e-3  # some gradients are zero but for rounding

Results = Callable[[], Mapping[str, Tensor]]


def find_mismatch(candidate: Results, twin: Results, dtype: torch.dtype = torch.float32) -> str | None:
    """How the candidate's named tensors differ from the twin's, or None if they agree."""
    try:
        found, expected = candidate(), twin()
    except (ImportError, AttributeError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        return f"the self-check raised {type(error).__name__}: {first_line(error)}"
    for name, tensor in expected.items():
        if name not in found or found[name].shape != tensor.shape:
            return f"in the self-check, its {name} is missing or has another shape"
        actual, wanted = found[name].detach().cpu().float(), tensor.detach().cpu().float()
        deviation = float((actual - wanted).abs().max() / wanted.abs().max().clamp(min=_SMALLEST_SCALE))
        if not deviation <= TOLERANCES[dtype]:  # also true of NaN
            return f"in the self-check, its {name} is off by {deviation:.1%}"
    return None


def accept(runtime: Runtime, name: str, mismatch: str | None, *, fallback: str, demanded_by: str | None = None) -> bool:
    """Whether to use `name`. A failed check falls back out loud, or stops if a flag demanded it."""
    if mismatch is not None:
        if demanded_by:
            raise UserError(f"{demanded_by} asks for {name}, but {mismatch}. Remove the flag to use {fallback}.")
        runtime.fall_back(name, fallback, mismatch)
    return mismatch is None
