"""RMSNorm and the rotary position embedding."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept_for, check_kernel

Norm = Callable[[Tensor, Tensor, float], Tensor]
"""Takes the hidden states, the weight and epsilon."""
Rope = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes q or k as `[rows, heads, tokens, size]`, cos and sin as `[1, 1, positions, size]`, and `[rows, tokens]` of
positions, which are the same in every row."""


def plain_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):  # Gaudi's would lower the mean and the products
        wide = hidden.float()
        return weight * (wide * (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()).to(hidden.dtype)


def torch_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden, weight.shape, weight, eps)


def cpu_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """PyTorch has no fused RMSNorm for a CPU, and autograd's backward pass through the plain one is slow."""
    if weight.requires_grad:
        return plain_norm(hidden, weight, eps)
    return cast(Tensor, _FrozenNorm.apply(hidden, weight, eps))  # type: ignore[no-untyped-call]


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = hidden.float()
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / wide.shape[-1] + eps).rsqrt()
        normed: Tensor = (wide * scale).to(hidden.dtype)
        ctx.save_for_backward(normed, weight, scale)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        normed, weight, scale = ctx.saved_tensors
        gradient = upstream * weight
        gradient.addcmul_(normed, (gradient * normed).mean(dim=-1, keepdim=True), value=-1)
        return gradient.mul_(scale.to(gradient.dtype)), None, None


def gaudi_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

    return cast(Tensor, FusedRMSNorm.apply(hidden.to(weight.dtype), weight, eps))


def plain_rope(states: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    cos, sin = (table.index_select(2, positions[0]) for table in (cos, sin))
    first, second = states.chunk(2, dim=-1)
    return torch.addcmul(states * cos, torch.cat([-second, first], dim=-1), sin)


def gaudi_rope(states: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingHelperV2

    return cast(Tensor, RotaryPosEmbeddingHelperV2.apply(states, cos, sin, positions))


_FUSED_NORMS: dict[str, tuple[str, Norm]] = {
    "hpu": ("FusedRMSNorm", gaudi_norm),
    "cuda": ("PyTorch RMSNorm", torch_norm),
    "cpu": ("CPU RMSNorm", cpu_norm),
}
_FUSED_ROPE = "RotaryPosEmbeddingHelperV2"


def choose_norm(runtime: Runtime) -> Norm:
    is_fused = accept_for(runtime, "norm", check_norm(runtime), fallback="plain RMSNorm")
    return _FUSED_NORMS[runtime.device.type][1] if is_fused else plain_norm


def choose_rope(runtime: Runtime, wants_fused: bool) -> Rope:
    is_fused = accept_for(runtime, "rope", check_rope(runtime) if wants_fused else {}, fallback="plain RoPE")
    return gaudi_rope if is_fused else plain_rope


def check_norm(runtime: Runtime) -> dict[str, str | None]:
    name, kernel = _FUSED_NORMS[runtime.device.type]
    weight, *rows = torch.randn(9, 32, generator=torch.Generator().manual_seed(0))
    inputs, eps = {"input": torch.stack(rows)}, 0.5  # large enough to matter
    if kernel is cpu_norm:  # which has a path of its own only for a frozen weight
        return {name: check_kernel(kernel, plain_norm, runtime, inputs, weight.to(runtime.dtype), eps)}
    return {name: check_kernel(kernel, plain_norm, runtime, inputs | {"weight": weight}, eps)}


def check_rope(runtime: Runtime) -> dict[str, str | None]:
    if runtime.device.type != "hpu":
        return {}
    generator = torch.Generator().manual_seed(0)
    states, angles = torch.randn(1, 2, 6, 16, generator=generator), torch.randn(1, 1, 4, 8, generator=generator)
    tables = [each.repeat(1, 1, 1, 2).to(runtime.dtype) for each in (angles.cos(), angles.sin())]
    others = runtime.to_device([*tables, torch.tensor([[0, 1, 2, 3, 0, 1]])])
    return {_FUSED_ROPE: check_kernel(gaudi_rope, plain_rope, runtime, {"input": states}, *others)}
