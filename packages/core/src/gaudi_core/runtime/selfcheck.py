"""Comparing a rewritten forward pass or a fused kernel with its plain twin before it is trusted."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.common.errors import UserError, first_line
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world

__all__ = ["accept", "accept_for", "check_kernel", "find_mismatch", "miniature", "with_gradient"]

# The largest error, as a share of the largest value in the twin's tensor.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2, torch.float8_e5m2: 0.15}
_SMALLEST_SCALE = 1e-3  # some gradients are zero but for rounding

Results = Callable[[], Mapping[str, Tensor]]


def find_mismatch(candidate: Results, twin: Results, dtype: torch.dtype = torch.float32) -> str | None:
    """How the candidate's named tensors differ from the twin's, or None if they agree."""
    try:
        found, expected = candidate(), twin()
    except (ImportError, AttributeError, LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        return f"the self-check raised {type(error).__name__}: {first_line(error)}"
    for name, tensor in expected.items():
        if name not in found or found[name].shape != tensor.shape:
            return f"in the self-check, its {name} is missing or has another shape"
        actual, wanted = found[name].detach().cpu().float(), tensor.detach().cpu().float()
        deviation = float((actual - wanted).abs().max() / wanted.abs().max().clamp(min=_SMALLEST_SCALE))
        if not deviation <= TOLERANCES[dtype]:  # also true of NaN
            return f"in the self-check, its {name} is off by {deviation:.1%}"
    return None


@contextmanager
def miniature(config: Any, sizes: Mapping[str, Any]) -> Iterator[Any]:
    """A copy of a model's config with small `sizes`. Within it the CPU's generator is seeded, and then put back."""
    narrow = copy.deepcopy(config)
    narrow.update(dict(sizes))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield narrow


def with_gradient(model: nn.Module, logits: Tensor, loss: Tensor | None = None) -> dict[str, Tensor]:
    """What to compare of a forward pass. Without a `loss`, the gradient is that of the logits' squares.

    Each weight that gets a gradient is named too, since a small one that is lost would hide among the others.
    """
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    target = logits.square().sum() if loss is None else loss
    gradients = dict(zip(weights, torch.autograd.grad(target, list(weights.values()), allow_unused=True), strict=True))
    results = {f"gradient of {name}": torch.ones(()) for name, each in gradients.items() if each is not None}
    filled = [torch.zeros_like(weights[name]) if each is None else each for name, each in gradients.items()]
    results |= {"logits": logits, "gradient": torch.cat([each.flatten() for each in filled])}
    return results if loss is None else {"loss": loss} | results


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
    mismatch = next(filter(None, current_world().gather(mismatch)), None)  # all ranks take the same path
    if mismatch is not None:
        if demanded_by:
            raise UserError(f"{demanded_by} asks for {name}, but {mismatch}. Remove the flag to use {fallback}.")
        runtime.record.fall_back(name, fallback, mismatch)
    return mismatch is None


def accept_for(runtime: Runtime, role: str, verdicts: Mapping[str, str | None], *, fallback: str) -> bool:
    """Whether to use the device's one kernel in `verdicts`, if it has one. The record names what takes the `role`."""
    passed = [name for name, mismatch in verdicts.items() if accept(runtime, name, mismatch, fallback=fallback)]
    runtime.record.kernels[role] = passed[0] if passed else fallback
    return bool(passed)
