"""Updates from an iterable data set, whose rows come in its own order."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from operator import ge
from typing import Any

from gaudi_core.api.examples import CollatedExamples
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.world import current_world
from gaudi_core.training.batching import UpdateRows, ceil, cut_update
from gaudi_core.training.task import Batch, Shape, StepSeed
from gaudi_core.training.updates import Coming, PlannedUpdates

_UPDATES_READ_AHEAD = 32


class StreamedUpdates(PlannedUpdates):
    """Shapes are planned on the first rows. Each rank reads all rows, and a resume reads past those that are done."""

    def __init__(
        self,
        dataset: Any,
        as_examples: Callable[[list[Any]], CollatedExamples],
        longest: int | None,
        args: TrainingArguments,
        is_static: bool,
    ) -> None:
        self._dataset, self._side_by_side = dataset, args.per_device_train_batch_size * current_world().size
        self._size = self._side_by_side * args.gradient_accumulation_steps
        for name in ("group_by_length", "auto_find_batch_size"):
            if getattr(args, name):
                raise UserError(f"{name} needs a train_dataset with a length and indexing. Remove it.")
        if args.max_steps <= 0 and not hasattr(dataset, "__len__"):
            raise UserError("An iterable train_dataset has no length, so the run needs max_steps. Give it.")
        rows = self._open(0)  # kept, since a stream may not give its first rows twice
        head = list(islice(rows, _UPDATES_READ_AHEAD * self._size))
        self._first_epoch = chain(head, rows)
        self.head = as_examples(head)
        self.head.fingerprint = "a stream"
        self._longest = longest or math.inf
        one_epoch = copy.copy(args)
        one_epoch.max_steps, one_epoch.num_train_epochs = -1, 1
        super().__init__(self.head, one_epoch, is_static)
        self.rows = len(dataset) if hasattr(dataset, "__len__") else 0
        whole = self.rows - self.rows % self._side_by_side * args.dataloader_drop_last
        self.steps_per_epoch = math.ceil(whole / self._size) or args.max_steps
        self.total_steps = args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * self.steps_per_epoch)

    def _open(self, epoch: int) -> Iterator[Any]:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        rows: Iterator[Any] = iter(self._dataset)
        return rows

    def plan(self, most: int | None) -> tuple[Shape, ...]:
        if widths := self.head.widths:  # later rows may be longer
            widths.limits = [max(each, self._longest) for each in widths.limits]
        return super().plan(most)

    def samples(self, steps_done: int) -> Iterator[Batch]:
        return super().samples(0)

    def _take(self, rows: Iterator[Any]) -> list[Any]:
        taken = list(islice(rows, self._size))
        return taken[: len(taken) - len(taken) % self._side_by_side * self._args.dataloader_drop_last]

    def _coming(self, steps_done: int) -> Iterator[Coming]:
        step = 0
        for epoch in count():
            rows, first = self._open(epoch) if epoch else self._first_epoch, step
            if not (following := self._take(rows)):
                raise UserError(
                    f"train_dataset has no rows left after step {step}, also when read anew. Lower max_steps."
                )
            while taken := following:
                step, following = step + 1, self._take(rows) if step + 1 < self.total_steps else []
                if step > steps_done:
                    data = self.head.over(taken)
                    batches = cut_update(list(range(len(taken))), data.lengths, self._args, self._world.size)
                    is_over = not following and step < self.total_steps
                    done = epoch + (1 if is_over else min(1, (step - first) / self.steps_per_epoch))
                    yield Coming(data, UpdateRows(StepSeed(self._args.seed, epoch, step), batches), done, not following)
            if step == self.total_steps:
                return

    def _fit(self, need: Shape) -> Shape:
        """Past the plan, widths double, so that few more shapes come."""
        if not self._plan.shapes or any(all(map(ge, shape, need)) for shape in self._plan.shapes):
            return super()._fit(need)
        widest = map(max, zip(*self._plan.shapes, strict=True))
        return tuple(
            width << max(0, math.ceil(math.log2(size / width))) for width, size in zip(widest, need, strict=True)
        )
