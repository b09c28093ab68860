"""Comparing a rewritten forward pass or a fused kernel with its plain twin before it is trusted."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from gaudi_core.errors import UserError, first_line
from gaudi_core.runtime.base import Runtime

__all__ = ["accept", "check_kernel", "find_mismatch"]

# The largest error, as a share of the largest value in the twin's tensor.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2, torch.float8_e5m2: 0.15}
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


def check_kernel(
    kernel: Callable[..., Tensor],
    twin: Callable[..., Tensor],
    runtime: Runtime,
    inputs: Mapping[str, Tensor],
    *others: object,
    precision: torch.dtype | None = None,
) -> str | None:
    """How the output or the gradients of `inputs` differ, on the device and in the run's precision.

    Both are called with `inputs`, which start on the host, and then `others`. `precision` picks another tolerance.
    """

    def run(function: Callable[..., Tensor]) -> dict[str, Tensor]:
        leaves = [runtime.to_device(each.to(runtime.dtype)).detach().requires_grad_() for each in inputs.values()]
        output = function(*leaves, *others)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
        gradients = torch.autograd.grad(output, leaves, runtime.to_device(upstream))
        runtime.mark_step()
        return {"output": output} | {f"{name} gradient": each for name, each in zip(inputs, gradients, strict=True)}

    return find_mismatch(partial(run, kernel), partial(run, twin), precision or runtime.dtype)


def accept(runtime: Runtime, name: str, mismatch: str | None, *, fallback: str, demanded_by: str | None = None) -> bool:
    """Whether to use `name`. A failed check falls back out loud, or stops if a flag demanded it."""
    mismatch = next(filter(None, runtime.world.gather(mismatch)), None)  # all ranks take the same path
    if mismatch is not None:
        if demanded_by:
            raise UserError(f"{demanded_by} asks for {name}, but {mismatch}. Remove the flag to use {fallback}.")
        runtime.fall_back(name, fallback, mismatch)
    return mismatch is None
