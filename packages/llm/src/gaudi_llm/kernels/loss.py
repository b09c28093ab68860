"""The output projection and its cross-entropy, a few rows at a time, so that a batch's logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

LEAST_ROWS_PER_CHUNK = 256
_LOGITS_PER_CHUNK = 2**27  # half a gigabyte in fp32


def rows_per_chunk(vocabulary: int, device: torch.device) -> int:
    """A CPU's cache holds few rows. An accelerator wants few, large products."""
    least = LEAST_ROWS_PER_CHUNK
    return least if device.type == "cpu" else max(1, _LOGITS_PER_CHUNK // vocabulary // least) * least


def plain_scores(logits: Tensor, targets: Tensor, is_scored: Tensor) -> dict[str, Tensor]:
    """The summed loss, and how many of the likeliest tokens are right."""
    with torch.autocast(logits.device.type, enabled=False):
        losses = functional.cross_entropy(logits.float(), targets, reduction="none")
        correct = (logits.argmax(dim=-1) == targets) & is_scored
        return {"loss": torch.where(is_scored, losses, 0).sum(), "correct": correct.sum()}


def chunked_scores(head: nn.Module, hidden: Tensor, targets: Tensor, is_scored: Tensor, rows: int) -> dict[str, Tensor]:
    """`plain_scores` of `head(hidden)`. In training there may be no count of what is right."""
    if hidden.requires_grad and type(head) is nn.Linear and not any(each.requires_grad for each in head.parameters()):
        return {"loss": _FrozenHeadLoss.apply(hidden, head, targets, is_scored, rows)}  # type: ignore[no-untyped-call]

    def score(states: Tensor, wanted: Tensor, counted: Tensor) -> dict[str, Tensor]:
        return plain_scores(head(states), wanted, counted)

    chunks = zip(hidden.split(rows), targets.split(rows), is_scored.split(rows), strict=True)
    parts = [
        checkpoint(score, *chunk, use_reentrant=False) if torch.is_grad_enabled() else score(*chunk) for chunk in chunks
    ]
    return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}


class _FrozenHeadLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, which saves computing them a second time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: nn.Linear, targets: Tensor, is_scored: Tensor, rows: int) -> Tensor:
        losses, gradients = [], []
        with torch.autocast(hidden.device.type, enabled=False):
            for states, wanted in zip(hidden.split(rows), targets.unsqueeze(-1).split(rows), strict=True):
                log_probs = head(states.to(head.weight.dtype)).log_softmax(dim=-1, dtype=torch.float32)
                losses.append(-log_probs.gather(1, wanted))
                errors = log_probs.exp_().scatter_add_(1, wanted, torch.full_like(losses[-1], -1))
                gradients.append(errors.to(head.weight.dtype) @ head.weight)
            is_scored = is_scored.unsqueeze(-1)
            ctx.save_for_backward(torch.where(is_scored, torch.cat(gradients), 0).to(hidden.dtype))
            return torch.where(is_scored, torch.cat(losses), 0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * upstream).to(gradient.dtype), None, None, None, None
