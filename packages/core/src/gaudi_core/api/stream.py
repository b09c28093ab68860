"""Updates from an iterable data set, whose rows come in its own order."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import ge
from typing import Any

from gaudi_core.api.examples import CollatedExamples
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.world import current_world
from gaudi_core.training.batching import UpdateRows, cut_update
from gaudi_core.training.streamed import SampledUpdates, doubled
from gaudi_core.training.task import Batch, Shape, StepSeed
from gaudi_core.training.updates import Coming

_UPDATES_READ_AHEAD = 32


class StreamedUpdates(SampledUpdates):
    """Shapes are planned on the first rows. Each rank reads all rows, and a resume reads past those that are done."""

    _DRIED_UP = "train_dataset has no rows left after step {}, also when read anew. Lower max_steps."

    def __init__(
        self,
        dataset: Any,
        as_examples: Callable[[list[Any]], CollatedExamples],
        longest: int | None,
        args: TrainingArguments,
        is_static: bool,
    ) -> None:
        self._dataset = dataset
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps * current_world().size
        for name in ("group_by_length", "auto_find_batch_size"):
            if getattr(args, name):
                raise UserError(f"{name} needs a train_dataset with a length and indexing. Remove it.")
        if args.max_steps <= 0 and not hasattr(dataset, "__len__"):
            raise UserError("An iterable train_dataset has no length, so the run needs max_steps. Give it.")
        rows = self._open(0)  # kept, since a stream may not give its first rows twice
        head = list(islice(rows, _UPDATES_READ_AHEAD * size))
        self._first_epoch = chain(head, rows)
        self.head = as_examples(head)
        self.head.fingerprint = "a stream"
        self._longest = longest or math.inf
        super().__init__(self.head, args, is_static, current_world())
        self._count_steps(len(dataset) if hasattr(dataset, "__len__") else 0)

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

    def _coming(self, steps_done: int) -> Iterator[Coming]:
        for taken in self._taken(lambda epoch: self._open(epoch) if epoch else self._first_epoch):
            if taken.step > steps_done:
                data = self.head.over(taken.rows)
                batches = cut_update(list(range(len(taken.rows))), data.lengths, self._args, self._world.size)
                rows = UpdateRows(StepSeed(self._args.seed, taken.epoch, taken.step), batches)
                yield Coming(data, rows, taken.epochs_done, taken.ends_epoch)

    def _fit(self, need: Shape) -> Shape:
        """Past the plan, widths double, so that few more shapes come."""
        if not self._plan.shapes or any(all(map(ge, shape, need)) for shape in self._plan.shapes):
            return super()._fit(need)
        return doubled(tuple(map(max, zip(*self._plan.shapes, strict=True))), need)
