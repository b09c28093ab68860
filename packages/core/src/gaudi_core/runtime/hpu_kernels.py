"""Gaudi's fused optimizer and clipping, and their self-checks against plain arithmetic on the host."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gaudi_core.runtime.selfcheck import find_mismatch


def fused_adamw(groups: list[dict[str, Any]], **options: Any) -> Optimizer:
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW

    return cast(Optimizer, FusedAdamW(groups, **options))


def is_fused_adamw(optimizer: Optimizer) -> bool:
    loaded = sys.modules.get("habana_frameworks.torch.hpex.optimizers")
    return loaded is not None and type(optimizer) is loaded.FusedAdamW


def set_fused_step(optimizer: Optimizer, step: int) -> None:
    """FusedAdamW counts in its groups, and leaves each parameter's own count at 0."""
    for group in optimizer.param_groups:
        group["step"] = step
    for state in optimizer.state.values():
        state["step"] = 0


def fused_clipper(max_norm: float) -> Callable[[list[Tensor]], Tensor]:
    """It clips fp32 gradients in place, and returns their norm before that."""
    from habana_frameworks.torch.hpex.normalization import FusedClipNorm

    clipper = FusedClipNorm([torch.zeros((), dtype=torch.float32)], max_norm)  # it looks only at the dtype
    return lambda gradients: cast(Tensor, clipper.clip_norm([SimpleNamespace(grad=each) for each in gradients]))


def _small_tensors(count: int) -> Tensor:
    return torch.randn(count, 8, 16, generator=torch.Generator().manual_seed(0))


def _parameter(weight: Tensor, gradient: Tensor, device: torch.device) -> nn.Parameter:
    parameter = nn.Parameter(weight.to(device))
    parameter.grad = gradient.to(device)
    return parameter


def check_fused_adamw(device: torch.device) -> str | None:
    """One step from a restored state, which also shows that the step count is where a resume puts it."""
    weight, gradient, mean, root = _small_tensors(4)
    rate, decay, beta1, beta2, step = 0.1, 0.2, 0.8, 0.9, 3

    def fused() -> dict[str, Tensor]:
        parameter = _parameter(weight, gradient, device)
        optimizer = fused_adamw(
            [{"params": [parameter], "weight_decay": decay}], lr=rate, betas=(beta1, beta2), eps=1e-8
        )
        optimizer.state[parameter] = {"exp_avg": mean.to(device), "exp_avg_sq": root.square().to(device)}
        set_fused_step(optimizer, step - 1)
        optimizer.step()
        return {"update": parameter.detach().cpu() - weight}

    def plain() -> dict[str, Tensor]:
        first = (beta1 * mean + (1 - beta1) * gradient) / (1 - beta1**step)
        second = (beta2 * root.square() + (1 - beta2) * gradient.square()) / (1 - beta2**step)
        return {"update": -rate * (decay * weight + first / second.sqrt())}

    return find_mismatch(fused, plain)


def check_fused_clipping(device: torch.device) -> str | None:
    gradients, max_norm = _small_tensors(2), 0.5

    def fused() -> dict[str, Tensor]:
        on_device = [gradient.flatten().to(device) for gradient in gradients]
        norm = fused_clipper(max_norm)(on_device)
        clipped = [each.cpu().view(gradients.shape[1:]) for each in on_device]
        return {"norm": norm.cpu().reshape(()), "clipped gradient": torch.stack(clipped)}

    norm = gradients.norm()
    return find_mismatch(fused, lambda: {"norm": norm, "clipped gradient": gradients * max_norm / norm})
