"""Reading a stream window by window. Each rank checks its share in the background, and all get the whole."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import count, islice
from typing import Any, NamedTuple

from gaudi_core.common.console import holding_notices, say
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.prefetch import in_background
from gaudi_core.data.rows import Fault, Row
from gaudi_core.runtime.world import World

__all__ = ["Checked"]


class Checked(NamedTuple):
    """What a recipe makes of some rows. It must not depend on which other rows they come with."""

    usable: Sequence[Any]
    faults: Sequence[Fault]
    """They stop a run without `--skip_bad_samples`."""
    left_out: Sequence[Fault] = ()
    """By a limit, such as one on the length."""


class Window(NamedTuple):
    number: int
    """From 0, in each pass."""
    rows: int
    checked: Checked
    notices: list[tuple[str, str]]
    """Which rows each is about, and its text."""


class _Share(NamedTuple):
    """One rank's part of a `Window`."""

    rows: int
    checked: Any = None
    notices: Sequence[tuple[str, str]] = ()
    error: str | None = None


def read_windows(
    open_all: Callable[[], Iterator[Row]], check: Callable[[list[Row]], Checked], size: int, first: int, world: World
) -> Generator[Window, None, None]:
    """From the window `first` on. The rows before it are read past, unchecked. All ranks must take them in step."""
    with closing(in_background(_shares(open_all, check, size, first, world))) as ready:
        if first:
            say(f"Reading past the {first * size} rows of the stream that are done")
        for number, (rows, own, error) in enumerate(ready):
            if number < first and not error:
                continue
            shares = world.gather(own)  # errors too, so that all ranks stop at one step
            if error:
                raise error
            if message := next((each.error for each in shares if each.error), None):
                raise UserError(message)
            if any(each.rows != len(rows) for each in shares):
                raise UserError("The training data ends at different rows on the ranks. Give all the same data.")
            if not rows:
                return
            parts = [own.checked] if world.size == 1 else [_unpack(each.checked, rows) for each in shares]
            whole = Checked(*([item for part in column for item in part] for column in zip(*parts, strict=True)))
            yield Window(number, len(rows), whole, [notice for each in shares for notice in each.notices])


def _shares(
    open_all: Callable[[], Iterator[Row]], check: Callable[[list[Row]], Checked], size: int, first: int, world: World
) -> Iterator[tuple[list[Row], _Share, Exception | None]]:
    try:
        with holding_notices():  # they were given when the head was read
            stream = open_all()
        for _ in range(first):  # one by one, so that the thread can be ended in between
            with holding_notices():
                deque(islice(stream, size), maxlen=0)
            yield [], _Share(0), None
        for number in count(first):
            with holding_notices() as said:
                rows = list(islice(stream, size))
                start, end = (len(rows) * each // world.size for each in (world.rank, world.rank + 1))
                checked = check(rows[start:end]) if start < end else Checked([], [])
            place = f"rows {number * size + start + 1} to {number * size + end}"
            packed = checked if world.size == 1 else _pack(checked, rows)
            yield rows, _Share(len(rows), packed, [(place, each) for each in said]), None
            if not rows:
                return
    except Exception as error:  # a source's library raises any kind
        cause = str(error) if isinstance(error, UserError) else f"Rank {world.rank} failed: {first_line(error)}."
        yield [], _Share(0, error=cause), error


def _pack(checked: Checked, rows: Sequence[Row]) -> bytes:
    """A row's media stays behind, since every rank has it."""
    places = {id(row.load): place for place, row in enumerate(rows)}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    Packer(packed := io.BytesIO()).dump(checked)
    return packed.getvalue()


def _unpack(packed: bytes, rows: Sequence[Row]) -> Checked:
    """What a rank of this run has packed."""
    unpacker = _Unpacker(io.BytesIO(packed))
    unpacker.rows = rows
    checked: Checked = unpacker.load()
    return checked


class _Unpacker(pickle.Unpickler):
    rows: Sequence[Row]

    def persistent_load(self, place: int) -> Any:
        return self.rows[place].load
