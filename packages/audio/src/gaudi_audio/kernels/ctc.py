"""The CTC loss: Gaudi's kernel beside its plain twin."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, find_mismatch

CtcLoss = Callable[[Tensor, Tensor, Any, Any, int, bool], Tensor]
"""Takes fp32 log-probabilities `[frames, examples, vocabulary]`, padded targets, the frames and the target length of
each example, the blank, and whether an impossible alignment costs 0. Returns each example's loss."""


def plain_ctc(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Tensor:
    """It reads the lengths on the host."""
    return functional.ctc_loss(log_probs, targets, frames, lengths, blank, "none", zero_infinity)


def gaudi_ctc(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Tensor:
    from habana_frameworks.torch.hpex.kernels import CTCLoss

    return cast(Tensor, CTCLoss.apply(log_probs, targets, frames, lengths, blank, "none", zero_infinity))


def choose_ctc(runtime: Runtime) -> CtcLoss:
    verdicts = check_kernels(runtime)
    fused = bool(verdicts) and accept(runtime, "CTCLoss", verdicts["CTCLoss"], fallback="PyTorch's CTC loss")
    runtime.record.kernels["loss"] = "CTCLoss" if fused else "PyTorch's CTC loss"
    return gaudi_ctc if fused else plain_ctc


def check_kernels(runtime: Runtime) -> dict[str, str | None]:
    if runtime.device.type != "hpu":
        return {}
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

    return {
        "CTCLoss": find_mismatch(partial(run, gaudi_ctc, runtime.device), partial(run, plain_ctc, torch.device("cpu")))
    }
