"""Attention and dropout: each fast form beside its plain twin."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.console import notice
from gaudi_core.runtime.base import Runtime
from gaudi_core.selfcheck import accept, find_mismatch

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]
"""Takes q, k and v as `[examples, heads, width, size]`, an additive key mask and the dropout rate."""

MASKED = -1e9  # not -inf, which would turn a spare example's row into NaN


def dropout(hidden: Tensor, rate: float) -> Tensor:
    """Training-mode `functional.dropout`, its twin, whose CPU form spends most of its time drawing numbers."""
    if rate == 0:
        return hidden
    if hidden.device.type != "cpu" or rate > 0.99 or torch.compiler.is_compiling():
        return functional.dropout(hidden, rate)
    # Seeded from torch's generator, so that a resume or a recomputed block draws the same mask.
    generator = np.random.SFC64(torch.randint(2**62, ()).numpy().item())
    draws = generator.random_raw(-(-hidden.numel() // 4)).view(np.uint16)[: hidden.numel()]  # four to a word
    threshold = round(rate * 2**16)
    kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(hidden.shape)
    return hidden * kept.to(hidden.dtype).mul_(2**16 / (2**16 - threshold))


def dropout_like(stock: nn.Dropout, hidden: Tensor) -> Tensor:
    return dropout(hidden, stock.p if stock.training else 0.0)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    return dropout((scores if mask is None else scores + mask).softmax(dim=-1), rate) @ value


def torch_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, rate)


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    # PyTorch's fused CPU kernel has no dropout, and the path that it takes instead widens to fp32.
    return (plain_attention if rate else torch_attention)(query, key, value, mask, rate)


def gaudi_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    # Positional only. After the rate: not causal, the default scale, the exact softmax, and recompute.
    return cast(Tensor, FusedSDPA.apply(query, key, value, mask, rate, False, None, "None", True))


_KERNELS: dict[str, Attention] = {
    "plain attention": plain_attention,
    "PyTorch attention": torch_attention,
    "CPU attention": cpu_attention,
    "FusedSDPA": gaudi_attention,
}
_BY_DEVICE = {"cpu": "CPU attention", "cuda": "PyTorch attention", "hpu": "FusedSDPA"}
_BY_FLAG = {"eager": "plain attention", "sdpa": "PyTorch attention"}


def choose_attention(runtime: Runtime) -> Attention:
    """The kernel that the flags or the device call for, once it has agreed with its twin on that device."""
    args = runtime.args
    demanded_by = "--use_flash_attention" if args.use_flash_attention else None
    if args.attn_implementation:
        demanded_by = f"--attn_implementation {args.attn_implementation}"
    name = _BY_FLAG.get(args.attn_implementation or "", _BY_DEVICE[runtime.device.type])
    if demanded_by and args.attn_implementation not in _BY_FLAG and name != "FusedSDPA":
        notice(f"{demanded_by} means Gaudi's FusedSDPA. Without a Gaudi, {name} runs in its place.")
    mismatch = None if name == "plain attention" else check_attention(_KERNELS[name], runtime)
    if not accept(runtime, name, mismatch, fallback="plain attention", demanded_by=demanded_by):
        name = "plain attention"
    runtime.kernels["attention"] = name
    return _KERNELS[name]


def check_kernels(runtime: Runtime) -> dict[str, str | None]:
    """How each kernel that this device would use differs from its twin, or None where it agrees."""
    name = _BY_DEVICE[runtime.device.type]
    return {name: check_attention(_KERNELS[name], runtime)}


def check_attention(kernel: Attention, runtime: Runtime) -> str | None:
    """How the kernel's output or gradients differ from the twin's, on the device and in the run's precision."""
    *inputs, upstream = torch.randn(4, 2, 2, 16, 32, generator=torch.Generator().manual_seed(0))
    mask = torch.where(torch.arange(16) < torch.tensor([16, 9]).view(2, 1, 1, 1), 0, MASKED)

    def run(attention: Attention) -> dict[str, Tensor]:
        query, key, value, bias, weights = runtime.to_device(
            [each.to(runtime.dtype) for each in (*inputs, mask, upstream)]
        )
        leaves = [each.detach().requires_grad_() for each in (query, key, value)]
        output = attention(leaves[0], leaves[1], leaves[2], bias, 0.0)
        gradients = torch.autograd.grad(output, leaves, weights)
        runtime.mark_step()
        return dict(
            zip(("output", "query gradient", "key gradient", "value gradient"), (output, *gradients), strict=True)
        )

    return find_mismatch(partial(run, kernel), partial(run, plain_attention), runtime.dtype)
