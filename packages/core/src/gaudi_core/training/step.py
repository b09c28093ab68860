"""How an update is launched. Nothing in an update waits for the device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.kernels.recompute import move_recompute_inside, recomputes
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.replay import find_obstacle
from gaudi_core.storage.state import Counters
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import Batch, Task
from gaudi_core.training.updates import Update

_RECOMPUTE_OBSTACLE = "with gradient checkpointing, a replay would recompute each block with other dropout masks"


def with_share(batch: Batch, terms: int) -> list[Any]:
    """The inputs, and what each term weighs. That is a tensor, as a changing number would be baked into a new graph."""
    return [batch.inputs, torch.tensor(1 / max(1, terms) if batch.rows else 0.0, dtype=torch.float32)]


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
        self.set_counters(Counters())
        runtime.mark_step()

    def start(self, samples: Iterable[Batch]) -> None:
        """Call before the first update, with a batch of each shape. They are built only if they are needed."""
        move_recompute_inside(self._task.model, self._task.blocks)
        self._task.module.train()

    def update(self, update: Update) -> None:
        """Run each batch forward and backward, and then step. The loss is the mean over all ranks' terms."""
        if not self._task.module.training:
            self._task.module.train()
        total = self._zero
        for index, batch in enumerate(update.batches):
            sent = self._runtime.send(with_share(batch, update.size.terms))
            total = self._run_batch(*sent, total, index, len(update.batches))
        self.grad_norm, self._counters = self._finish(total, update.number - 1)
        self._runtime.mark_step()

    def _run_batch(self, inputs: dict[str, Any], share: Tensor, total: Tensor, index: int, batches: int) -> Tensor:
        """Returns `total` with this batch's part of the mean loss."""
        loss = self._forward(inputs)["loss"]
        total = torch.addcmul(total, loss.detach(), share)
        self._runtime.before_backward()
        self._strategy.run_backward(loss, share, index, batches)
        self._runtime.mark_step()
        return total

    def _finish(self, total: Tensor, steps_done: int) -> tuple[Tensor, Tensor]:
        """Returns the gradient's norm and the new counters."""
        outcome = self._strategy.step_optimizer(total, steps_done)
        return outcome.grad_norm, self._count(self._counters, total, outcome.is_discarded, outcome.is_alarming)

    def read_counters(self) -> Counters:
        """Waits for the device."""
        loss_sum, discarded, in_a_row = self._counters.tolist()
        return Counters(loss_sum, int(discarded), int(in_a_row))

    def set_counters(self, counters: Counters) -> None:
        self._counters = self._runtime.to_device(torch.tensor(counters, dtype=torch.float32))


class ReplayedStep(Step):
    """The forward and backward passes are HPU graphs, unless something in the model stands in the way."""

    def start(self, samples: Iterable[Batch]) -> None:
        super().start(samples)
        runtime = self._runtime
        with self._leaving_no_trace():
            batches = list(samples)
            if self._args.gradient_checkpointing or recomputes(self._task.model):
                obstacle: str | None = _RECOMPUTE_OBSTACLE
            else:
                obstacle = find_obstacle(self._forward, runtime.to_device(batches[0].inputs))
            if obstacle is not None:
                runtime.record.fall_back("HPU graphs for training", "plain lazy mode", obstacle)
                return
            self._forward = runtime.for_replay(self._forward, len(batches))
            # A capture waits for the device, so all are made now and none in the middle of the run.
            for batch in batches:
                self._forward(runtime.send(with_share(batch, 1))[0])
        runtime.record.kernels["training"] = "HPU graphs"

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Trial forward passes must not advance a generator or a batch norm's statistics."""
        with self._runtime.keeping_generators():
            buffers = [(buffer, buffer.clone()) for buffer in self._forward.buffers()]
            self._runtime.mark_step()
            yield
            for buffer, before in buffers:
                buffer.copy_(before)
            self._runtime.mark_step()


def create_step(task: Task, args: TrainingArguments, runtime: Runtime, strategy: Strategy, schedule: Schedule) -> Step:
    """The form that the device and its flags ask for."""
    return (ReplayedStep if runtime.replays_training else Step)(task, args, runtime, strategy, schedule)
