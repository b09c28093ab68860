"""Running a text model's linear layers only on the positions that its loss depends on. Shapes then vary freely."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gaudi_core.kernels.stock import batch_norms
from gaudi_core.training.task import NO_LABEL

_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "labels"}


class _TokenLinears(TorchFunctionMode):
    """Within it, `run` takes the place of each linear layer that has a row for every position."""

    def __init__(self, mask: Tensor, run: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._shape, self._run = mask.shape, run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and args[0].shape[:-1] == self._shape:
            return self._run(*args)
        return func(*args, **kwargs or {})


def _real_positions(batch: Mapping[str, Any]) -> Tensor | None:
    """None unless it is text alone, padded on the right, and no padding has a label."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if not (batch.keys() <= _TEXT_INPUTS and isinstance(mask, Tensor) and isinstance(labels, Tensor)):
        return None
    # With one row, or as many as positions, a tensor of another kind could have the same sizes.
    if mask.dim() != 2 or len(mask) in (1, mask.shape[1]) or (mask := mask != 0).all():
        return None
    has_scored_padding = labels.shape == mask.shape and (labels[~mask] != NO_LABEL).any()
    return None if has_scored_padding or not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any() else mask


class Unpadded:
    """The first padded batch shows by its gradient which positions of each layer reach the loss."""

    def __init__(
        self, model: nn.Module, loss_of: Callable[[Mapping[str, Any]], Tensor | None], kernels: dict[str, str]
    ) -> None:
        self._model, self._loss_of, self._kernels = model, loss_of, kernels
        self._needs_first_alone: dict[Tensor, bool] | None = {} if batch_norms(model) else None
        """By the weight of each layer that can skip padding. A batch norm reads it, though only in training."""

    def around(self, batch: Mapping[str, Any]) -> AbstractContextManager[object]:
        if (mask := _real_positions(batch)) is None:
            return nullcontext()
        if self._needs_first_alone is None:
            with _without_zeros(self._model):
                self._needs_first_alone = self._examine(batch, mask)
        if not (layers := self._needs_first_alone):
            return nullcontext()
        self._kernels["linear layers"] = "without padding"
        real, first = mask.flatten().nonzero()[:, 0], torch.arange(0, mask.numel(), mask.shape[1])

        def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if weight not in layers:
                return functional.linear(hidden, weight, bias)
            rows = first if layers[weight] else real
            result = functional.linear(hidden.flatten(0, 1).index_select(0, rows), weight, bias)
            return result.new_zeros(mask.numel(), len(weight)).index_copy_(0, rows, result).view(*mask.shape, -1)

        return _TokenLinears(mask, linear)

    def _examine(self, batch: Mapping[str, Any], mask: Tensor) -> dict[Tensor, bool] | None:
        """Some losses read the padding, as question answering's does. Then nothing is left out. None leaves it open."""
        rows = torch.stack([mask.sum(1).argmin(), mask.sum(1).argmax()])
        calls: list[tuple[Tensor, Tensor]] = []

        def noting(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            result = functional.linear(hidden, weight, bias)
            calls.append((weight, probe := torch.zeros_like(result, requires_grad=True)))
            return result + probe

        with _TokenLinears(mask := mask[rows], noting):
            loss = self._loss_of({name: each[rows] for name, each in batch.items()})
        if loss is None or not calls or not loss.requires_grad:
            return {}
        gradients = torch.autograd.grad(loss, [probe for _, probe in calls], materialize_grads=True)
        reached = [gradient.ne(0).any(-1) for gradient in gradients]
        if any(each[~mask].any() for each in reached):
            return {}
        if not any(each[0].any() for each in reached):  # the padded row has no label, or no error
            return None
        is_per_row = batch["labels"].shape[1:] != mask.shape[1:]
        layers: dict[Tensor, bool] = {}
        for (weight, _), each in zip(calls, reached, strict=True):
            layers[weight] = layers.get(weight, is_per_row) and bool(each[:, 0].all() and not each[:, 1:].any())
        return layers


@contextmanager
def _without_zeros(model: nn.Module) -> Iterator[None]:
    """No gradient shows what lies behind a weight that starts at zero."""
    zeros = [each.detach() for each in model.parameters() if each.requires_grad and not each.any()]
    for each in zeros:
        each.copy_(torch.linspace(0.1, 0.2, each.numel()).view_as(each))
    try:
        yield
    finally:
        for each in zeros:
            each.zero_()
