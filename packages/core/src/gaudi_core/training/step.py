"""How an update is launched. Nothing in an update waits for the device."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.kernels.recompute import move_recompute_inside, recomputes
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.replay import find_obstacle
from gaudi_core.storage.state import Counters
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Outcome, Strategy
from gaudi_core.training.task import Batch, Task
from gaudi_core.training.updates import Update

_RECOMPUTE_OBSTACLE = "with gradient checkpointing, a replay would recompute each block with other dropout masks"


class Step:
    """Trains a placed task, under any strategy, in eager, lazy and compile mode."""

    _counters: Tensor

    def __init__(
        self, task: Task, args: TrainingArguments, runtime: Runtime, strategy: Strategy, schedule: Schedule
    ) -> None:
        self._task, self._args, self._runtime, self._strategy = task, args, runtime, strategy
        self._forward: Any = strategy.set_up(task, args, schedule)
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
        runtime, strategy = self._runtime, self._strategy
        if not self._task.module.training:
            self._task.module.train()
        total = runtime.to_device(torch.zeros(()))
        for index, batch in enumerate(update.batches):
            # A tensor, because a Python number that changes would be baked into a new graph.
            divisor = runtime.to_device(torch.tensor(float(max(1, update.size.terms)) if batch.rows else math.inf))
            loss = self._loss(batch, index) / divisor
            runtime.before_backward()
            strategy.run_backward(loss, index, len(update.batches))
            total += loss.detach()
            runtime.mark_step()
        self._count(total, strategy.step_optimizer(total, steps_done=update.number - 1))
        runtime.mark_step()

    def _loss(self, batch: Batch, index: int) -> Tensor:
        loss: Tensor = self._forward(self._runtime.to_device(batch.inputs))["loss"]
        return loss

    def _count(self, loss: Tensor, outcome: Outcome) -> None:
        self.grad_norm = outcome.grad_norm
        loss_sum, discarded, in_a_row = self._counters
        counters = (
            loss_sum + torch.where(outcome.is_discarded, 0, loss),
            discarded + outcome.is_discarded,
            torch.where(outcome.is_alarming, in_a_row + 1, 0),
        )
        self._counters = torch.stack(counters)

    def read_counters(self) -> Counters:
        """Waits for the device."""
        loss_sum, discarded, in_a_row = self._counters.tolist()
        return Counters(loss_sum, int(discarded), int(in_a_row))

    def set_counters(self, counters: Counters) -> None:
        self._counters = self._runtime.to_device(torch.tensor(counters, dtype=torch.float32))


class ReplayedStep(Step):
    """The forward and backward passes are HPU graphs, unless something in the model stands in the way."""

    _replays = False

    def start(self, samples: Iterable[Batch]) -> None:
        super().start(samples)
        runtime, accumulates = self._runtime, self._args.gradient_accumulation_steps > 1
        with self._leaving_no_trace():
            batches = list(samples)
            if self._args.gradient_checkpointing or recomputes(self._task.model):
                obstacle: str | None = _RECOMPUTE_OBSTACLE
            else:
                obstacle = find_obstacle(self._forward, runtime.to_device(batches[0].inputs))
            if obstacle is not None:
                runtime.record.fall_back("HPU graphs for training", "plain lazy mode", obstacle)
                return
            # Under accumulation the first batch of an update has a graph of its own, so a shape takes two.
            self._forward, self._replays = runtime.for_replay(self._forward, 2 * len(batches), accumulates), True
            # A capture waits for the device, so all are made now and none in the middle of the run.
            for batch, index in product(batches, range(2 if accumulates else 1)):
                self._loss(batch, index)
        runtime.record.kernels["training"] = "HPU graphs"

    def _loss(self, batch: Batch, index: int) -> Tensor:
        if self._replays:
            self._forward.set_iteration_count(index)
        return super()._loss(batch, index)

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
