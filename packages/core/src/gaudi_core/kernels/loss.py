"""The output projection and its cross-entropy, a few rows at a time, so that a batch's logits never exist."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

__all__ = ["LEAST_ROWS_PER_CHUNK", "Head", "rows_per_chunk", "summed_scores", "token_losses"]

LEAST_ROWS_PER_CHUNK = 256
_LOGITS_PER_CHUNK = 2**27  # half a gigabyte in fp32


def rows_per_chunk(vocabulary: int, device: torch.device) -> int:
    """A CPU's cache holds few rows. An accelerator wants few, large products."""
    least = LEAST_ROWS_PER_CHUNK
    return least if device.type == "cpu" else max(1, _LOGITS_PER_CHUNK // vocabulary // least) * least


class Head(nn.Module):
    """A model's last layer, whose logits are scaled and then softly capped."""

    def __init__(self, layer: nn.Module, scale: float = 1.0, cap: float | None = None) -> None:
        super().__init__()
        self.layer, self.scale, self.cap = layer, scale, cap

    def forward(self, hidden: Tensor) -> Tensor:
        return self.finish(self.layer(hidden))

    def finish(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return (logits.float() * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits.float() * self.scale

    @property
    def plain_weight(self) -> Tensor | None:
        """The layer's weight, if nothing else of it needs a gradient."""
        layer = self.layer
        is_plain = type(layer) is nn.Linear and (layer.bias is None or not layer.bias.requires_grad)
        return cast(Tensor, layer.weight) if is_plain else None


def _plain_losses(logits: Tensor, targets: Tensor) -> Tensor:
    with torch.autocast(logits.device.type, enabled=False):
        return functional.cross_entropy(logits.float(), targets, reduction="none")


def token_losses(head: Head, hidden: Tensor, targets: Tensor, rows: int) -> Tensor:
    """The cross-entropy of `head(hidden)` for each row."""
    weight = head.plain_weight
    if hidden.requires_grad and weight is not None and not weight.requires_grad:
        return cast(Tensor, _FrozenHeadLosses.apply(hidden, head, targets, rows))  # type: ignore[no-untyped-call]
    return torch.cat(_in_chunks(lambda states, wanted: _plain_losses(head(states), wanted), rows, hidden, targets))


def summed_scores(head: Head, hidden: Tensor, targets: Tensor, is_scored: Tensor, rows: int) -> dict[str, Tensor]:
    """The summed loss and, where there is no gradient, how many of the likeliest tokens are right."""
    if not torch.is_grad_enabled():

        def score(states: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
            logits = head(states)
            return _plain_losses(logits, wanted), logits.argmax(dim=-1) == wanted

        losses, is_right = map(torch.cat, zip(*_in_chunks(score, rows, hidden, targets), strict=True))
        return {"loss": torch.where(is_scored, losses, 0).sum(), "correct": (is_right & is_scored).sum()}
    if (weight := head.plain_weight) is not None and weight.requires_grad:
        return {"loss": _TrainedHeadLoss.apply(hidden, weight, head, targets, is_scored, rows)}  # type: ignore[no-untyped-call]
    return {"loss": torch.where(is_scored, token_losses(head, hidden, targets, rows), 0).sum()}


def _in_chunks(score: Callable[[Tensor, Tensor], Any], rows: int, hidden: Tensor, targets: Tensor) -> list[Any]:
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return [
        checkpoint(score, *chunk, use_reentrant=False) if torch.is_grad_enabled() else score(*chunk) for chunk in chunks
    ]


def _losses_and_errors(head: Any, weight: Tensor, states: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient by the layer's output. Taking it now saves computing the logits again."""
    bias = None if head.layer.bias is None else head.layer.bias.to(weight.dtype)
    logits = head.finish(functional.linear(states, weight, bias))
    log_probs = logits.log_softmax(dim=-1, dtype=torch.float32)
    losses = -log_probs.gather(1, wanted[:, None])
    errors = log_probs.exp_().scatter_add_(1, wanted[:, None], torch.full_like(losses, -1))
    if head.cap is not None:
        errors *= 1 - (logits / head.cap).square()
    return losses.squeeze(1), (errors if head.scale == 1 else errors * head.scale).to(weight.dtype)


class _FrozenHeadLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Any, targets: Tensor, rows: int) -> Tensor:
        weight, losses, gradients = head.layer.weight, [], []
        with torch.autocast(hidden.device.type, enabled=False):
            if hidden.dtype.itemsize < weight.dtype.itemsize:  # as autocast would narrow it
                weight = weight.to(hidden.dtype)
            for states, wanted in zip(hidden.to(weight.dtype).split(rows), targets.split(rows), strict=True):
                own, errors = _losses_and_errors(head, weight, states, wanted)
                losses.append(own)
                gradients.append(errors @ weight)
            ctx.save_for_backward(torch.cat(gradients).to(hidden.dtype))
            return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * upstream[:, None]).to(gradient.dtype), None, None, None


class _TrainedHeadLoss(torch.autograd.Function):
    """Only the sum, as the weight's gradient adds up over the rows before their upstream gradients are known."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, head: Any, targets: Tensor, scored: Tensor, rows: int) -> Any:
        losses, gradients, total = [], [], None
        with torch.autocast(hidden.device.type, enabled=False):
            # A spare row is zero, and so adds nothing to the weight's gradient.
            narrow, kept = weight.to(hidden.dtype), torch.where(scored[:, None], hidden, 0)
            for states, wanted in zip(kept.split(rows), targets.split(rows), strict=True):
                own, errors = _losses_and_errors(head, narrow, states, wanted)
                losses.append(own)
                gradients.append(errors @ narrow)
                total = (errors.T @ states).float() if total is None else total.add_(errors.T @ states)
            ctx.save_for_backward(torch.where(scored[:, None], torch.cat(gradients), 0), total)
            ctx.dtype = weight.dtype
            return torch.where(scored, torch.cat(losses), 0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient, total = ctx.saved_tensors
        return (gradient.float() * upstream).to(gradient.dtype), (total * upstream).to(ctx.dtype), *[None] * 4
