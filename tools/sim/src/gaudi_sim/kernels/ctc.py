"""`CTCLoss`, by the forward-backward recursion. Its lengths stay on the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaudi_sim.kernels.define import PositionalOnly, check, check_on_device, define

Floats = NDArray[np.float64]


def _path_sums(emissions: Floats, states: NDArray[np.int64]) -> Floats:
    """The log-probability of reaching each state at each frame."""
    may_skip = np.zeros(len(states), bool)
    may_skip[2:] = states[2:] != states[:-2]  # false for blanks, and between equal labels
    sums = np.full((len(emissions), len(states) + 2), -np.inf)  # two unreachable states in front
    sums[0, 2:4] = emissions[0, :2]
    for frame in range(1, len(emissions)):
        before = sums[frame - 1]
        arrivals = np.logaddexp(np.logaddexp(before[2:], before[1:-1]), np.where(may_skip, before[:-2], -np.inf))
        sums[frame, 2:] = arrivals + emissions[frame]
    return sums[:, 2:]


def _one_example(log_probs: Floats, labels: NDArray[np.int64], blank: int) -> tuple[float, Floats]:
    """The loss and its gradient. As in PyTorch, that is the gradient for the logits behind a log-softmax."""
    if len(log_probs) == 0:
        return (np.inf if len(labels) else 0.0), log_probs
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    emissions = log_probs[:, states]
    forward = _path_sums(emissions, states)
    backward = _path_sums(emissions[::-1, ::-1], states[::-1])[::-1, ::-1]
    likelihood = float(np.logaddexp.reduce(forward[-1, -2:]))
    with np.errstate(invalid="ignore"):  # an impossible alignment gives NaN
        occupancy = np.exp(forward + backward - emissions - likelihood)
    return -likelihood, np.exp(log_probs) - occupancy @ np.eye(log_probs.shape[1])[states]


def _loss(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    losses, gradient = torch.zeros(len(frames)), torch.zeros(log_probs.shape)
    rows = targets if targets.dim() == 2 else targets[: int(lengths.sum())].split(lengths.tolist())
    for index, (row, count, length) in enumerate(zip(rows, frames.tolist(), lengths.tolist(), strict=True)):
        check(0 <= count <= len(log_probs) and 0 <= length <= len(row), "CTCLoss got a length beyond its tensor")
        labels = row[:length].long().numpy()
        check(((labels >= 0) & (labels < log_probs.shape[2])).all(), "CTCLoss got a label outside the vocabulary")
        loss, slope = _one_example(log_probs[:count, index].double().numpy(), labels, blank)
        if not (zero_infinity and np.isinf(loss)):
            losses[index], gradient[:count, index] = loss, torch.from_numpy(slope)
    return losses, gradient


define(
    "ctc_loss_custom(Tensor log_probs, Tensor targets, Tensor frames, Tensor lengths, int blank, bool zero_infinity) "
    "-> (Tensor, Tensor)",
    _loss,
    lambda log_probs, *_: (log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)),
)


class CTCLoss(PositionalOnly):
    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Any:
        check_on_device("CTCLoss", log_probs, targets, input_lengths, target_lengths)
        check(log_probs.dim() == 3 and log_probs.dtype == torch.float32, "CTCLoss needs log_probs as [T, N, C] in fp32")
        check(targets.dim() in (1, 2) and targets.dtype in (torch.int32, torch.int64), "CTCLoss needs integer targets")
        check(input_lengths.shape == target_lengths.shape == log_probs.shape[1:2], "CTCLoss needs both lengths as [N]")
        check(reduction in ("none", "mean", "sum"), "CTCLoss reduces with 'none', 'mean' or 'sum'")
        losses, gradient = torch.ops.hpu.ctc_loss_custom(
            log_probs, targets, input_lengths, target_lengths, blank, zero_infinity
        )
        if reduction == "mean":
            divisors = target_lengths.clamp(min=1) * losses.shape[0]
            losses, gradient = losses / divisors, gradient / divisors[:, None]
        ctx.save_for_backward(gradient)
        return losses if reduction == "none" else losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast("hpu", enabled=False):
            return ctx.saved_tensors[0] * upstream.reshape(-1, 1), *[None] * 6
