"""Clipping an update's gradient, and making it zero if it is not finite. The device decides, so the host never asks."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from gaudi_core.runtime import hpu_kernels
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept

Clipper = Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]
"""Takes the gradients and the loss. Returns the norm before clipping, and whether the update is discarded."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def create_clipper(max_norm: float, runtime: Runtime) -> Clipper:
    """It scales the gradients themselves. An infinite `max_norm` clips nothing."""
    if runtime.device.type != "hpu":
        return partial(_clip_together, max_norm)
    # Outside lazy mode, Intel's makes the host wait for a copy in every step.
    if runtime.config.use_fused_clip_norm and runtime.mode == "lazy" and math.isfinite(max_norm):
        mismatch = hpu_kernels.check_fused_clipping(runtime.device)
        if accept(runtime, "FusedClipNorm", mismatch, fallback="PyTorch's clipping"):
            runtime.record.kernels["clipping"] = "FusedClipNorm"
            return partial(_clip_fused, hpu_kernels.fused_clipper(max_norm))
    return partial(runtime.as_one_launch(_clip), max_norm)


def create_shard_clipper(max_norm: float, add_up: Callable[[Tensor], None], copies: int, runtime: Runtime) -> Clipper:
    """For a part of the gradient that `copies` ranks hold. One exchange sums the norm and, in place, the loss."""
    measure, scale = runtime.as_one_launch(_measure_shard), runtime.as_one_launch(_scale_shard)

    def clip(gradients: list[Tensor], loss: Tensor) -> tuple[Tensor, Tensor]:
        add_up(sums := measure(gradients, loss, copies))
        return scale(max_norm, gradients, loss, sums)

    return clip


def _measure_shard(gradients: list[Tensor], loss: Tensor, copies: int) -> Tensor:
    return torch.stack([_norm(gradients).square() / copies, loss])


def _scale_shard(max_norm: float, gradients: list[Tensor], loss: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    return _scale(max_norm, gradients, loss.copy_(sums[1]), sums[0].sqrt())


def _norm(gradients: list[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(each) for each in gradients]))
    return norm


def _is_bad(norm: Tensor, loss: Tensor) -> Tensor:
    return ~((norm + loss).abs() < math.inf)


def _clip(max_norm: float, gradients: list[Tensor], loss: Tensor) -> tuple[Tensor, Tensor]:
    return _scale(max_norm, gradients, loss, _norm(gradients))


def _scale(max_norm: float, gradients: list[Tensor], loss: Tensor, norm: Tensor) -> tuple[Tensor, Tensor]:
    is_bad, factor = _is_bad(norm, loss), (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor).masked_fill_(is_bad, 0)
    return norm, is_bad


def _clip_fused(
    kernel: Callable[[list[Tensor]], Tensor], gradients: list[Tensor], loss: Tensor
) -> tuple[Tensor, Tensor]:
    norm = kernel(gradients).reshape(())
    is_bad = _is_bad(norm, loss)
    for gradient in gradients:
        gradient.masked_fill_(is_bad, 0)
    return norm, is_bad


def _norm_together(gradients: list[Tensor]) -> Tensor:
    if all(each.is_cpu and each.dtype == torch.float32 for each in gradients):  # where a norm runs on one core
        return sum((each.flatten().dot(each.flatten()) for each in gradients), torch.zeros(())).sqrt()
    return torch.nn.utils.get_total_norm(gradients, foreach=True)


def _clip_together(max_norm: float, gradients: list[Tensor], loss: Tensor) -> tuple[Tensor, Tensor]:
    norm = _norm_together(gradients)
    if math.isfinite(max_norm):
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return _discard_if_bad(gradients, loss, norm.float())


def clip_in_optimizer(
    optimizer: Optimizer, max_norm: float, gradients: list[Tensor], loss: Tensor
) -> tuple[Tensor, Tensor]:
    """For torch's fused AdamW alone. It divides each gradient as it reads it, which saves a pass over all of them."""
    norm = _norm_together(gradients).float()
    vars(optimizer)["grad_scale"] = ((norm + 1e-6) / max_norm).nan_to_num().clamp(min=1.0)
    return _discard_if_bad(gradients, loss, norm)


def _discard_if_bad(gradients: list[Tensor], loss: Tensor, norm: Tensor) -> tuple[Tensor, Tensor]:
    is_bad = _is_bad(norm, loss)
    if not is_bad.is_cpu or is_bad.numpy():  # on the host, looking saves a pass
        _zero_if(is_bad, gradients)
    return norm, is_bad


def _zero_if(is_bad: Tensor, gradients: list[Tensor]) -> None:
    """With one product for all of them. It is of their bits, since NaN times zero is NaN."""
    for size in dict.fromkeys(each.itemsize for each in gradients):
        bits = [each.view(_INTEGERS[size]) for each in gradients if each.itemsize == size]
        torch._foreach_mul_(bits, (~is_bad).to(_INTEGERS[size]))
