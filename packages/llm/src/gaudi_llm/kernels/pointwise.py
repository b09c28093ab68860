"""RMSNorm and the rotary position embedding."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.runtime.base import Runtime
from gaudi_core.selfcheck import accept, check_kernel

Norm = Callable[[Tensor, Tensor, float], Tensor]
"""Takes the hidden states, the weight and epsilon."""
Rope = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes q or k as `[1, heads, tokens, size]`, cos and sin as `[1, 1, positions, size]`, and positions `[1, tokens]`."""


def plain_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):  # Gaudi's would lower the mean and the products
        wide = hidden.float()
        return weight * (wide * (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()).to(hidden.dtype)


def torch_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden, weight.shape, weight, eps)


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
}
_FUSED_ROPE = "RotaryPosEmbeddingHelperV2"


def choose_norm(runtime: Runtime) -> Norm:
    for name, mismatch in check_norm(runtime).items():
        if accept(runtime, name, mismatch, fallback="plain RMSNorm"):
            runtime.kernels["norm"] = name
            return _FUSED_NORMS[runtime.device.type][1]
    runtime.kernels["norm"] = "plain RMSNorm"
    return plain_norm


def choose_rope(runtime: Runtime, wants_fused: bool) -> Rope:
    verdicts = check_rope(runtime) if wants_fused else {}
    fused = bool(verdicts) and accept(runtime, _FUSED_ROPE, verdicts[_FUSED_ROPE], fallback="plain RoPE")
    runtime.kernels["rope"] = _FUSED_ROPE if fused else "plain RoPE"
    return gaudi_rope if fused else plain_rope


def check_norm(runtime: Runtime) -> dict[str, str | None]:
    if runtime.device.type not in _FUSED_NORMS:
        return {}
    name, kernel = _FUSED_NORMS[runtime.device.type]
    weight, *rows = torch.randn(9, 32, generator=torch.Generator().manual_seed(0))
    # An epsilon that is large enough to matter.
    return {name: check_kernel(kernel, plain_norm, runtime, {"input": torch.stack(rows), "weight": weight}, 0.5)}


def check_rope(runtime: Runtime) -> dict[str, str | None]:
    if runtime.device.type != "hpu":
        return {}
    generator = torch.Generator().manual_seed(0)
    states, angles = torch.randn(1, 2, 6, 16, generator=generator), torch.randn(1, 1, 4, 8, generator=generator)
    tables = [each.repeat(1, 1, 1, 2).to(runtime.dtype) for each in (angles.cos(), angles.sin())]
    others = runtime.to_device([*tables, torch.tensor([[0, 1, 2, 3, 0, 1]])])
    return {_FUSED_ROPE: check_kernel(gaudi_rope, plain_rope, runtime, {"input": states}, *others)}
