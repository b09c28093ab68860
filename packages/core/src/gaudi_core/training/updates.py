"""Where updates come from: which batches make the next one, and the shapes that they are padded to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from gaudi_core.common.prefetch import one_ahead, prefetch
from gaudi_core.common.progress import track
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.failures import share
from gaudi_core.runtime.world import World, current_world
from gaudi_core.training.batching import TrainingOrder, UpdateRows
from gaudi_core.training.shapes import ShapePlan, plan_shapes
from gaudi_core.training.task import Batch, Examples, Shape, Task


class UpdateSize(NamedTuple):
    """What all ranks' batches of an update hold together."""

    rows: int
    terms: int
    tokens: int
    shared_tokens: int
    positions: int
    scores: int
    computed_scores: int


class Update(NamedTuple):
    """This rank's part of one optimizer step."""

    number: int
    """From 1."""
    batches: list[Batch]
    size: UpdateSize
    epoch: float = 0.0
    """How many are done with it."""
    ends_epoch: bool = False

    @classmethod
    def start(cls, number: int, batches: list[Batch], world: World, *place: Any) -> Callable[[], "Update"]:
        """All ranks must call. What it returns waits until they have, and gives the update."""
        own = [
            (len(each.rows), each.count, each.tokens, each.shared_tokens, each.positions, *each.scores)
            for each in batches
        ]
        sums = world.start_sum([*(sum(column) for column in zip(*own, strict=True)), 0])

        def finish() -> Update:
            *size, failures = sums()
            if failures:
                share(None)
            return cls(number, batches, UpdateSize(*size), *place)

        return finish

    @staticmethod
    def fail(error: Exception, world: World) -> Callable[[], Any]:
        """In place of `start`, on a rank that has no batches. All ranks then raise, where they would get the update."""
        sums = world.start_sum([0] * len(UpdateSize._fields) + [1])

        def finish() -> None:
            sums()
            share(error)

        return finish


class UpdateSource(ABC):
    """The updates of a run. Its position, for a resume, is the number of steps that are done."""

    total_steps: int
    steps_per_epoch: int
    rows: int
    """0 where that is not known."""

    @abstractmethod
    def plan(self, most: int | None) -> tuple[Shape, ...]:
        """Choose at most `most` shapes for all batches of the run. With None, each keeps its own."""

    @abstractmethod
    def samples(self, steps_done: int) -> Iterator[Batch]:
        """One batch of each shape that is still to come."""

    @abstractmethod
    def updates(self, steps_done: int) -> Generator[Update, None, None]:
        """Those after `steps_done`. All ranks must take them in step."""


def shapes_for_training(most: int | None, task: Task) -> int | None:
    """Evaluation takes one of the run's."""
    return most and max(1, most - (task.eval_data is not None))


class Coming(NamedTuple):
    """An update before its batches are built."""

    data: Examples
    rows: UpdateRows
    epoch: float
    ends_epoch: bool


class PlannedUpdates(UpdateSource):
    """From rows that are all known in advance. Batches are built in background threads."""

    def __init__(self, data: Examples, args: TrainingArguments, is_static: bool, world: World | None = None) -> None:
        self._data, self._args, self._is_static = data, args, is_static
        self._world = world or current_world()
        self._order = TrainingOrder(data.lengths, args, self._world.size)
        self._plan = ShapePlan()
        self.total_steps, self.steps_per_epoch = self._order.total_steps, self._order.steps_per_epoch
        self.rows = len(data)

    def plan(self, most: int | None) -> tuple[Shape, ...]:
        needs = (need for update in self._order.updates() for _, need in self._own_batches(self._data, update))
        self._plan = plan_shapes(needs, most, self._data.cheap_sizes)
        return self._plan.shapes

    def samples(self, steps_done: int) -> Iterator[Batch]:
        seen = set()
        for update in self._order.updates(steps_done):
            for rows, need in self._own_batches(self._data, update):
                shape = self._plan.fit(need)
                if (shape, len(rows)) not in seen:
                    seen.add((shape, len(rows)))
                    yield self._data.collate(rows or update.batches[0], shape, update.seed)

    def updates(self, steps_done: int) -> Generator[Update, None, None]:
        threads = self._data.loader_threads(self._args.dataloader_num_workers)
        collated = prefetch(self._collate, self._coming(steps_done), threads)
        with closing(track(collated, "Training", self.total_steps, steps_done, self._args.disable_tqdm)) as shown:
            started = self._started(shown, steps_done)
            # Ranks sum an update's size while the one before runs. Without threads, batches must be made in turn.
            for finish in one_ahead(started) if threads and self._world.size > 1 else started:
                yield finish()

    def _started(self, collated: Iterator[Any], steps_done: int) -> Iterator[Callable[[], Update]]:
        number = steps_done
        try:
            for number, (batches, *place) in enumerate(collated, steps_done + 1):
                yield Update.start(number, batches, self._world, *place)
        except Exception as error:  # the other ranks may start one more before they learn of it
            for _ in range(max(1, self.total_steps - number)):
                yield Update.fail(error, self._world)

    def _coming(self, steps_done: int) -> Iterator[Coming]:
        for number, rows in enumerate(self._order.updates(steps_done), steps_done + 1):
            ends_epoch = number % self.steps_per_epoch == 0 or number == self.total_steps
            yield Coming(self._data, rows, number / self.steps_per_epoch, ends_epoch)

    def _fit(self, need: Shape) -> Shape:
        return self._plan.fit(need)

    def _own_batches(self, data: Examples, update: UpdateRows) -> Iterator[tuple[list[int], Shape]]:
        """Where shapes are planned, all ranks take the same one. They then compile together, and not in turn."""
        world = self._world
        for start in range(0, len(update.batches), world.size):
            side_by_side = update.batches[start : start + world.size]
            own = side_by_side[world.rank]
            together = side_by_side if self._is_static else [own]
            needs = [data.needs(rows or update.batches[0]) for rows in together]
            yield own, tuple(max(sizes) for sizes in zip(*needs, strict=True))

    def _collate(self, coming: Coming) -> tuple[list[Batch], float, bool]:
        data, update, batches = coming.data, coming.rows, []
        for rows, need in self._own_batches(data, update):
            batch = data.collate(rows or update.batches[0], self._fit(need), update.seed)
            batches.append(batch if rows else batch.as_filler())
        return batches, coming.epoch, coming.ends_epoch
