"""The CTC loss: the kernels for a Gaudi and a GPU beside their plain twin."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept_for, find_mismatch

CtcLoss = Callable[[Tensor, Tensor, Any, Any, int, bool], Tensor]
"""Takes fp32 log-probabilities `[frames, examples, vocabulary]`, padded targets, the frames and the target length of
each example, the blank, and whether an impossible alignment costs 0. Returns each example's loss."""


def plain_ctc(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Tensor:
    """It reads the lengths on the host."""
    return functional.ctc_loss(log_probs, targets, frames, lengths, blank, "none", zero_infinity)


def gaudi_ctc(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Tensor:
    from habana_frameworks.torch.hpex.kernels import CTCLoss

    return cast(Tensor, CTCLoss.apply(log_probs, targets, frames, lengths, blank, "none", zero_infinity))


def cuda_ctc(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Tensor:
    """It never waits for the device, so a CUDA graph can hold it."""
    from gaudi_audio.kernels.triton_ctc import TritonCtc

    return cast(Tensor, TritonCtc.apply(log_probs, targets, frames, lengths, blank, zero_infinity))  # type: ignore[no-untyped-call]


_FUSED: dict[str, tuple[str, CtcLoss]] = {"hpu": ("CTCLoss", gaudi_ctc), "cuda": ("Triton CTC loss", cuda_ctc)}


def takes_device_lengths(runtime: Runtime) -> bool:
    """The fused kernels do, and on a GPU only graphs need one. PyTorch's loss would have to read such lengths back."""
    return runtime.device.type == "hpu" or runtime.replays_training


def choose_ctc(runtime: Runtime) -> CtcLoss:
    is_fused = accept_for(runtime, "loss", check_kernels(runtime), fallback="PyTorch's CTC loss")
    return _FUSED[runtime.device.type][1] if is_fused else plain_ctc


def check_kernels(runtime: Runtime) -> dict[str, str | None]:
    if not takes_device_lengths(runtime):
        return {}
    name, fused = _FUSED[runtime.device.type]
    logits = torch.randn(12, 3, 6, generator=torch.Generator().manual_seed(0))
    # A repeat, a clip with padding, and the empty target of a spare example. The blank is last.
    others = [
        torch.tensor(each) for each in ([[1, 1, 0, 3], [4, 2, 0, 0], [0] * 4], [12, 7, 1], [4, 2, 0], [1.0, 0.5, 2.0])
    ]

    def run(kernel: CtcLoss, device: torch.device) -> dict[str, Tensor]:
        leaf = logits.to(device, copy=True).requires_grad_()
        targets, frames, lengths, upstream = (each.to(device) for each in others)
        losses = kernel(leaf.log_softmax(dim=-1), targets, frames, lengths, 5, False)
        (gradient,) = torch.autograd.grad(losses, leaf, upstream)
        runtime.mark_step()
        return {"loss": losses, "gradient": gradient}

    return {name: find_mismatch(partial(run, fused, runtime.device), partial(run, plain_ctc, torch.device("cpu")))}
