"""`--streaming`: a recipe's updates from rows that are checked and shuffled window by window."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from operator import ge
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaudi_core.common.console import holding_notices, notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object
from gaudi_core.common.prefetch import prefetch
from gaudi_core.data.heads import Head
from gaudi_core.data.rows import Fault, Row, list_faults, report_faults
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.advice import way_afresh
from gaudi_core.storage.checkpoints import MANIFEST_NAME
from gaudi_core.training.batching import UpdateRows, cut_update, shuffled
from gaudi_core.training.shapes import plan_shapes
from gaudi_core.training.stream_report import StreamReport
from gaudi_core.training.streamed import SampledUpdates, doubled
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed, Task
from gaudi_core.training.updates import Coming, Update, shapes_for_training
from gaudi_core.training.windows import Checked, Window, read_windows

__all__ = ["Feed", "RowUpdates"]

_BATCHES_TO_PLAN_ON = 1000
_BATCHES_WITHOUT_PLAN = 32
_HEADROOM = 1.125  # of the largest shape, over the sample's largest batch
_EXAMPLES = 1  # where a recipe's shape has its rows, which no batch exceeds


@dataclass(frozen=True)
class Feed:
    """What a recipe gives for `--streaming`. Its `train_data` holds the examples of `head`."""

    head: Head
    check: Callable[[list[Row]], Checked]
    """It runs in a background thread."""
    examples: Callable[[list[Any]], Examples]
    """Of what `check` has found usable."""
    join: Callable[[list[Any]], list[Any]] = list
    """Turns the usable rows of a whole window into what is trained on, such as blocks."""
    limit: Callable[[Shape], Shape] = tuple
    """Takes from a shape what no batch can need."""


class _Place(NamedTuple):
    """Of an example in a pass."""

    window: int = 0
    done: int = 0
    """The window's examples up to and with it."""
    fingerprint: str = ""
    """The window's."""
    skipped: int = 0
    """The rows that are left out up to the window's end, beyond those that the recipe has named."""


@dataclass(frozen=True)
class _Position:
    """After an update. A checkpoint keeps it."""

    step: int = 0
    epoch: int = 0
    steps_before_epoch: int = 0
    place: _Place = _Place()
    trained: int = 0
    unplanned: int = 0
    """Batches that no planned shape held."""
    grown: tuple[Shape, ...] = ()
    """The shapes that were made for them."""

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "_Position":
        return replace(cls(**saved), place=_Place(*saved["place"]), grown=tuple(map(tuple, saved["grown"])))


class RowUpdates(SampledUpdates):
    """Which rows share an update follows from the seed and the window's size, and not from the number of ranks."""

    _DRIED_UP = "A whole pass over the stream gives no batch after step {}. Give more rows, or smaller batches."
    _args: Any

    def __init__(
        self, feed: Feed, task: Task, args: Any, runtime: Runtime, checkpoint: Path | None, skipped: Sequence[Fault]
    ) -> None:
        """`skipped` are the rows that the recipe has left out already. All ranks must call."""
        assert task.train_data is not None
        super().__init__(task.train_data, args, runtime.max_shapes is not None, runtime.planned_world)
        self._feed, self._record, self._most = feed, runtime.record, shapes_for_training(runtime.max_shapes, task)
        self._skipped, self._named = skipped, {each.row for each in skipped}
        self._checkpoint, self._start = checkpoint, _read_position(checkpoint)
        self._position, self._listed = self._start, self._start.place.skipped
        self._report = StreamReport()
        self._sampled: list[tuple[list[int], Shape]] = []
        self._added: tuple[str, IO[bytes]] | None = None
        rows = 0
        if args.max_steps <= 0:
            notice("Without --max_steps, the stream is read through once to count the steps.")
            rows = sum(1 for _ in self._examples(0, _Place(), reports=False))
        self._count_steps(rows)

    @property
    def passes(self) -> float:
        return 1  # over the sample, so nothing of it is worth a cache

    def plan(self, most: int | None) -> tuple[Shape, ...]:
        if not self._sampled:
            self._sampled = list(self._sample(_BATCHES_WITHOUT_PLAN if most is None else _BATCHES_TO_PLAN_ON))
        needs = [need for _, need in self._sampled]
        roomy = [
            max(sizes) if index == _EXAMPLES or len(set(sizes)) == 1 else math.ceil(max(sizes) * _HEADROOM)
            for index, sizes in enumerate(zip(*needs, strict=True))
        ]
        self._plan = plan_shapes([*needs, self._feed.limit(tuple(roomy))], most, self._data.cheap_sizes)
        return self._plan.shapes

    def _sample(self, batches: int) -> Iterator[tuple[list[int], Shape]]:
        """Batches as windows like the head would give them."""
        args, data, size = self._args, self._data, self._size
        each_round = max(1, len(data) // size)
        for number in range(math.ceil(batches * args.per_device_train_batch_size / (each_round * size))):
            order = np.resize(shuffled(data.lengths, args, size, (0, number)), (each_round, size))
            for rows in order[:batches].tolist():
                update = UpdateRows(StepSeed(args.seed, 0, 0), cut_update(rows, data.lengths, args, self._world.size))
                yield from self._own_batches(data, update)

    def samples(self, steps_done: int) -> Iterator[Batch]:
        for shape in (*self._plan.shapes, *self._start.grown) or [self._sampled[0][1]]:
            rows = next(rows for rows, need in self._sampled if _holds(shape, need))
            yield self._data.collate(rows, shape, StepSeed(self._args.seed, 0, 0))

    def likely_batches(self, count: int) -> Iterator[Batch]:
        """Of the first rows, in the planned shapes."""
        for rows, need in self._sampled[:: max(1, len(self._sampled) // count)]:
            yield self._data.collate(rows, self._plan.fit(need), StepSeed(self._args.seed, 0, 0))

    def add_input(self, name: str, compute: Callable[[Iterable[Batch], int], Iterable[Tensor]]) -> None:
        """Read ahead through the rest of the run, and give each batch what `compute` gives for it now.

        `compute` takes this rank's batches, and about how many they are. The values wait in a temporary file.
        """
        self.plan(self._most)
        file = TemporaryFile()  # noqa: SIM115 - it lasts as long as the run
        collated = prefetch(self._collate, self._read(reports=False), self._threads())
        about = (self.total_steps - self._start.step) * self._args.gradient_accumulation_steps
        for value in compute((batch for batches, *_ in collated for batch in batches), about):
            np.save(file, value.numpy())
        self._added = name, file

    def list_skipped(self, output: Path) -> None:
        """On the main rank, before the first update."""
        self._report.open(output, self._skipped, self._checkpoint and self._checkpoint.parent, self._listed)

    def metrics(self) -> dict[str, float]:
        self._report.close()
        position = self._position
        metrics = {"skipped_samples": len(self._skipped) + self._listed, "train_samples": self.rows or position.trained}
        return {**metrics, "train_unplanned_batches": position.unplanned}

    def updates(self, steps_done: int) -> Generator[Update, None, None]:
        assert steps_done == self._start.step
        if self._added:
            self._added[1].seek(0)
        with closing(super().updates(steps_done)) as updates:
            for update in updates:
                assert update.position is not None
                self._position = _Position.of(update.position)
                for name, file in filter(None, [self._added]):
                    for batch in update.batches:
                        batch.inputs[name] = torch.from_numpy(np.load(file))
                yield update

    def _threads(self) -> int:
        return min(self._world.gather(super()._threads()))  # they decide at which step a rank comes to a window

    def _collate_or_fail(self, coming: Coming) -> Any:
        return self._report.failure or super()._collate_or_fail(coming)

    def _coming(self, steps_done: int) -> Iterator[Coming]:
        return self._read(reports=True)

    def _read(self, reports: bool) -> Iterator[Coming]:
        args, start, position = self._args, self._start, self._start

        def open_epoch(epoch: int) -> Iterator[tuple[Any, _Place]]:
            place = start.place if epoch == start.epoch else _Place(skipped=self._listed)
            return self._examples(epoch, place, reports)

        for taken in self._taken(open_epoch, start.step, start.epoch, start.steps_before_epoch):
            with holding_notices():  # they were given for the window
                data = self._feed.examples([example for example, _ in taken.rows])
            batches = cut_update(list(range(len(data))), data.lengths, args, self._world.size)
            # Rows are numbered anew in each update, so each update is an epoch to their generators.
            rows, shaped = UpdateRows(StepSeed(args.seed, taken.step, taken.step), batches), []
            position = replace(position, step=taken.step, epoch=taken.epoch, place=taken.rows[-1][1])
            position = replace(position, steps_before_epoch=taken.steps_before_epoch)
            position = replace(position, trained=position.trained + len(data))
            for own, need in self._own_batches(data, rows):
                shape, position = self._shape(need, position, reports)
                shaped.append((own, shape))
            yield Coming(data, rows, taken.epochs_done, taken.ends_epoch, shaped, asdict(position))

    def _shape(self, need: Shape, position: _Position, reports: bool) -> tuple[Shape, _Position]:
        """Past the plan, each new shape holds all before it."""
        planned, grown = self._plan.shapes, position.grown
        if not planned or any(_holds(shape, need) for shape in planned):
            return self._plan.fit(need), position
        if not any(_holds(shape, need) for shape in grown):
            largest = tuple(map(max, zip(*planned, *grown, strict=True)))
            grown += (tuple(map(max, self._feed.limit(doubled(largest, need)), map(int, need))),)
            if reports:
                notice(
                    f"A batch of step {position.step} is larger than any of the first rows gave, and gets a shape of "
                    "its own, which compiles once. A larger --shuffle_buffer plans on more rows."
                )
        self._record.shapes["unplanned"] = grown
        shape = next(shape for shape in grown if _holds(shape, need))
        return shape, replace(position, grown=grown, unplanned=position.unplanned + 1)

    def _examples(self, epoch: int, after: _Place, reports: bool) -> Iterator[tuple[Any, _Place]]:
        """The rest of one pass, in the order of training."""
        args, feed, skipped = self._args, self._feed, after.skipped
        windows = read_windows(feed.head.open_all, feed.check, args.shuffle_buffer, after.window, current_world())
        is_resumed, again = bool(after.fingerprint), 0
        with closing(windows):
            for window in windows:
                if reports and epoch and (unnamed := self._unnamed(window)):
                    again += len(unnamed)
                    if again > self._listed:
                        self._tell_change(unnamed)
                report_faults([] if args.skip_bad_samples else window.checked.faults, skip=False)
                usable = feed.join(list(window.checked.usable))
                with holding_notices() as said:
                    data = feed.examples(usable) if usable else None
                if is_resumed and not (data and data.fingerprint == after.fingerprint):
                    break
                if reports and not (epoch or is_resumed):
                    skipped = self._tell(window, said)
                done, is_resumed = after.done * is_resumed, False
                if data is not None:
                    order = shuffled(data.lengths, args, self._size, (4, epoch, window.number))
                    for number, index in enumerate(order[done:], done + 1):
                        yield usable[index], _Place(window.number, number, data.fingerprint, skipped)
        if is_resumed:
            first = after.window * args.shuffle_buffer
            raise UserError(
                f"Cannot resume from {self._checkpoint}: the training data has changed between its rows {first + 1} "
                f"and {first + args.shuffle_buffer}, or rows before them have come or gone. Undo that, "
                f"or to start afresh, {way_afresh(args)}."
            )

    def _unnamed(self, window: Window) -> list[Fault]:
        return [each for each in (*window.checked.faults, *window.checked.left_out) if each.row not in self._named]

    def _tell_change(self, faults: Sequence[Fault]) -> None:
        """Skipping them is no cure, since a resume refuses other data."""
        change = f"The data has changed during the run: more rows are faulty than at first.\n  {list_faults(faults)}"
        if not self._args.skip_bad_samples:
            raise UserError(f"{change}\nRestore them.")
        self._report.add([], [("a later pass", f"{change}\nThey are left out.")])

    def _tell(self, window: Window, said: Sequence[str]) -> int:
        """Returns how many rows the stream has listed so far."""
        skipped = self._unnamed(window)
        is_head = window.number == 0 and window.rows <= len(self._feed.head)
        self._report.add(skipped, [] if is_head else [*window.notices, *(("the stream", each) for each in said)])
        self._listed += len(skipped)
        return self._listed


def _holds(shape: Shape, need: Shape) -> bool:
    return all(map(ge, shape, need))


def _read_position(checkpoint: Path | None) -> _Position:
    """A checkpoint that has none is refused when it is restored."""
    if checkpoint is None or not (checkpoint / MANIFEST_NAME).exists():
        return _Position()
    try:
        saved = read_json_object(checkpoint / MANIFEST_NAME)["totals"].get("stream")
        return _Position.of(saved) if saved else _Position()
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{checkpoint} is damaged. Delete it to resume from the checkpoint before it.") from error
