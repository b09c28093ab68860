"""The CTC loss for a GPU, with its lengths on the device. Triton comes with PyTorch's CUDA builds."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_STATES_AT_ONCE = 512


@triton.jit(do_not_specialize=["most_frames", "most_states"])  # type: ignore[untyped-decorator]
def _sum_paths(sums, scores, labels, frames, lengths, most_frames, most_states, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """The log-probability of all paths that reach each state in each frame: from the start, or from the end."""
    example, from_end = tl.program_id(0).to(tl.int64), tl.program_id(1)
    count, states = tl.load(frames + example), 2 * tl.load(lengths + example) + 1
    step, never = 1 - 2 * from_end, float("-inf")
    sums += (2 * example + from_end) * most_frames * most_states
    scores += example * most_frames * most_states
    labels += example * most_states
    for done in range(count):
        row = tl.where(from_end == 1, count - 1 - done, done) * most_states
        for first in range(0, states, BLOCK):
            order = first + tl.arange(0, BLOCK)
            inside = order < states
            state = tl.where(from_end == 1, states - 1 - order, order)
            earlier, follows = sums + row - step * most_states + state, inside & (done > 0)
            stay = tl.load(earlier, follows, never)
            move = tl.load(earlier - step, follows & (order > 0), never)
            skip = tl.load(earlier - 2 * step, follows & (order > 1), never)
            differs = tl.load(labels + state, inside) != tl.load(labels + state - 2 * step, inside & (order > 1))
            skip = tl.where(differs, skip, never)
            score = tl.load(scores + row + state, inside)
            top = tl.maximum(tl.maximum(stay, move), tl.maximum(skip, -1e30))
            total = top + tl.log(tl.exp(stay - top) + tl.exp(move - top) + tl.exp(skip - top))
            tl.store(sums + row + state, score + tl.where((done == 0) & (order < 2), 0.0, total), inside)
        tl.debug_barrier()  # the next frame reads what other threads wrote


class TritonCtc(torch.autograd.Function):
    """A target's states are its labels, with a blank before and after each."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, zero_infinity: bool
    ) -> Tensor:
        labels = targets.new_full((len(targets), 2 * targets.shape[1] + 1), blank)
        labels[:, 1::2] = targets
        scores = log_probs.transpose(0, 1).gather(2, labels[:, None].expand(-1, len(log_probs), -1)).contiguous()
        sums = scores.new_full((len(scores), 2, *scores.shape[1:]), -math.inf)
        try:
            _sum_paths[len(scores), 2](sums, scores, labels, frames, lengths, *scores.shape[1:], _STATES_AT_ONCE)
        except Exception as error:  # Triton's own kinds, or its C compiler's, which a self-check does not expect
            raise RuntimeError(f"Triton could not run the kernel: {error}") from error
        losses = -sums[:, 1, 0, :2].logsumexp(dim=-1)
        is_dropped = losses.isinf() & zero_infinity
        shares = (sums.sum(dim=1) - scores + losses[:, None, None]).exp()
        ctx.save_for_backward(torch.where(is_dropped[:, None, None], 0, shares), labels)
        ctx.vocabulary = log_probs.shape[-1]
        return torch.where(is_dropped, 0, losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        shares, labels = ctx.saved_tensors
        # A product sums the states of a label in one order, where a scatter's would change from run to run.
        is_label = labels[..., None] == torch.arange(ctx.vocabulary, device=labels.device)
        gradient = shares.bmm(is_label.to(shares.dtype)) * -upstream[:, None, None]
        return gradient.transpose(0, 1), None, None, None, None, None
