"""Updates from rows that come one after another, and whose number may be unknown."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.world import World
from gaudi_core.training.batching import ceil
from gaudi_core.training.task import Examples, Shape
from gaudi_core.training.updates import PlannedUpdates


class Taken(NamedTuple):
    """The rows of one update."""

    rows: list[Any]
    step: int
    """From 1."""
    epoch: int
    steps_before_epoch: int
    epochs_done: float
    ends_epoch: bool


class SampledUpdates(PlannedUpdates):
    """Shapes are planned on a sample. Every rank reads all rows, and takes its own batches of each update."""

    _DRIED_UP: str
    """The error for a pass without rows, with a place for the step."""

    def __init__(self, sample: Examples, args: TrainingArguments, is_static: bool, world: World) -> None:
        ranks, one_epoch = world.size, copy.copy(args)
        self._side_by_side = args.asked_batch_size * ranks
        self._size = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks
        one_epoch.max_steps, one_epoch.num_train_epochs = -1, 1
        one_epoch.dataloader_drop_last &= len(sample) >= self._side_by_side
        super().__init__(sample, one_epoch, is_static, world)
        self._args = args

    def _count_steps(self, rows: int) -> None:
        """`rows` is 0 where it is not known."""
        args, self.rows = self._args, rows
        whole = rows - rows % self._side_by_side * args.dataloader_drop_last
        self.steps_per_epoch = math.ceil(whole / self._size) or max(1, args.max_steps)
        self.total_steps = args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * self.steps_per_epoch)

    def _take(self, rows: Iterator[Any]) -> list[Any]:
        taken = list(islice(rows, self._size))
        return taken[: len(taken) - len(taken) % self._side_by_side * self._args.dataloader_drop_last]

    def _taken(
        self, open_epoch: Callable[[int], Iterator[Any]], step: int = 0, first_epoch: int = 0, before: int = 0
    ) -> Iterator[Taken]:
        """The updates after `step`, which lies in `first_epoch`. That epoch has `before` steps before it."""
        for epoch in count(first_epoch):
            if step >= self.total_steps:
                return
            rows = open_epoch(epoch)
            if not (following := self._take(rows)) and step == before:
                raise UserError(self._DRIED_UP.format(step))
            while taken := following:
                step, following = step + 1, self._take(rows) if step + 1 < self.total_steps else []
                is_over = not following and step < self.total_steps
                done = epoch + (1 if is_over else min(1, (step - before) / self.steps_per_epoch))
                yield Taken(taken, step, epoch, before, done, not following)
            before = step


def doubled(shape: Shape, need: Shape) -> Shape:
    """Each size as often as it takes to hold `need`. So few shapes come past a plan."""
    return tuple(
        size << ((wanted - 1) // size).bit_length() if 0 < size < wanted else max(size, wanted)
        for size, wanted in zip(shape, map(int, need), strict=True)
    )
