"""How an update is launched. Nothing in an update waits for the device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.kernels.recompute import move_recompute_inside
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.state import Counters
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import UPDATE_TERMS, Batch, Task
from gaudi_core.training.updates import Update


def with_share(batch: Batch, terms: int) -> list[Any]:
    """The inputs, and what each term weighs. That is a tensor, as a changing number would be baked into a new graph."""
    inputs = batch.inputs
    if UPDATE_TERMS in inputs:
        inputs = inputs | {UPDATE_TERMS: torch.tensor(max(1, terms))}
    return [inputs, torch.tensor(1 / max(1, terms) if batch.rows else 0.0, dtype=torch.float32)]


def _count(counters: Tensor, loss: Tensor, is_discarded: Tensor, is_alarming: Tensor) -> Tensor:
    loss_sum, discarded, in_a_row = counters.unbind()
    return torch.stack(
        [loss_sum + loss.masked_fill(is_discarded, 0), discarded + is_discarded, (in_a_row + 1) * is_alarming]
    )


class Step:
    """Trains a placed task, under any strategy, in eager, lazy and compile mode."""

    _counters: Tensor

    def __init__(
        self, task: Task, args: TrainingArguments, runtime: Runtime, strategy: Strategy, schedule: Schedule
    ) -> None:
        self._task, self._args, self._runtime, self._strategy = task, args, runtime, strategy
        self._forward: Any = strategy.set_up(task, args, schedule)
        self._count = runtime.as_one_launch(_count)
        self._zero = runtime.to_device(torch.zeros(()))
        self.grad_norm = torch.zeros(())
        """Of the last update, before clipping. On the device."""
        self.between_batches: Callable[[], None] = lambda: None
        self.set_counters(Counters())
        runtime.mark_step()

    def start(self, samples: Iterable[Batch]) -> None:
        """Call before the first update, with a batch of each shape. They are built only if they are needed."""
        move_recompute_inside(self._task.model, self._task.blocks)
        self._task.module.train()

    def update(self, update: Update) -> None:
        """Run each batch forward and backward, and then step. The loss is the mean over all ranks' terms."""
        self._begin(update)
        total = self._zero
        for index, batch in enumerate(update.batches):
            if index:
                self.between_batches()
            loss, share = self._run_forward(with_share(batch, update.size.terms))
            total = self._run_backward(loss, share, total, index, len(update.batches))
        self.grad_norm, self._counters = self._finish(total)
        self._runtime.mark_step()
        self._strategy.optimization.after_update()

    def _begin(self, update: Update) -> None:
        if not self._task.module.training:
            self._task.module.train()
        self._strategy.optimization.before_update()
        self._task.companion.before_update(update.number)

    def _run_forward(self, on_host: list[Any]) -> tuple[Tensor, Tensor]:
        """The summed loss, and the share of it that counts."""
        inputs, share = self._runtime.send(on_host)
        return self._forward(inputs)["loss"], share

    def _run_backward(self, loss: Tensor, share: Tensor, total: Tensor, index: int, batches: int) -> Tensor:
        """Returns `total` with this batch's part of the mean loss."""
        total = torch.addcmul(total, loss.detach(), share)
        self._runtime.before_backward()
        self._strategy.run_backward(loss, share, index, batches)
        self._runtime.mark_step()
        return total

    def _finish(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradient's norm and the new counters."""
        outcome = self._strategy.step_optimizer(total)
        return outcome.grad_norm, self._count(self._counters, total, outcome.is_discarded, outcome.is_alarming)

    def read_counters(self) -> Counters:
        """Waits for the device."""
        loss_sum, discarded, in_a_row = self._counters.tolist()
        return Counters(loss_sum, int(discarded), int(in_a_row))

    def set_counters(self, counters: Counters) -> None:
        self._counters = self._runtime.to_device(torch.tensor(counters, dtype=torch.float32))
