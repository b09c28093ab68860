"""The rows of a split, and their faults."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, TypeVar, cast

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing, refuse
from gaudi_core.config.labels import LabelArguments

__all__ = [
    "Column",
    "Fault",
    "Layout",
    "Media",
    "Row",
    "RowStream",
    "Segment",
    "Sheet",
    "Split",
    "list_faults",
    "report_faults",
]

Answer = TypeVar("Answer")
Media = Path | bytes | Mapping[str, Any]
"""A file, a file's content, a data set's decoded form of it, a `Segment`, or the cells of a row of text."""


class Segment(TypedDict):
    """Part of a recording, in seconds. Without an `end` it runs to the recording's."""

    recording: Media
    start: float
    end: float | None


class Cells(NamedTuple):
    """What a table gives as a row's labels, as text."""

    form: Literal["cell", "list", "columns"]
    columns: tuple[str, ...]
    items: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Row:
    """One example, whose media is not opened until `load` is called."""

    name: str
    """Where the user finds it: a path, or a table with a line number."""
    load: Callable[[], Media]
    target: str
    fault: str | None = None
    """What is known to be wrong before the media is opened."""
    path: str | None = None
    """The media's path as a table gives it."""
    part: str | None = None
    """Which seconds of a recording, in words."""
    cells: Cells | None = None
    values: tuple[tuple[str, float], ...] | None = None
    """The target by the names of the model's outputs, unless it is one class. An output that is not named has 0."""

    @property
    def file(self) -> str:
        if not self.path:
            return self.name
        return f"{self.path} ({self.part})" if self.part else self.path

    @classmethod
    def of_file(cls, path: Path, target: str = "", name: str | None = None, fault: str | None = None) -> "Row":
        return cls(name or str(path), lambda: path, target, fault)


@dataclass(frozen=True)
class Split:
    rows: list[Row]
    class_names: list[str] | None = None
    """The classes in order, where the source declares them."""


class Source(NamedTuple):
    """A split that is not read yet."""

    parts: Callable[[], Iterable[Split]]
    folder_names: list[str] | None = None
    """Its classes, where they are folders."""

    def read(self) -> Split:
        parts = list(self.parts())
        return Split([row for part in parts for row in part.rows], parts[0].class_names if parts else None)


@dataclass(frozen=True)
class RowStream:
    """A split that is read anew, in the same order, each time that it is iterated. Its rows are not kept."""

    open: Callable[[], Iterator[Row]]
    class_names: list[str] | None = None
    """The classes in order, where the source declares them or has a folder for each."""

    def __iter__(self) -> Iterator[Row]:
        return self.open()


@dataclass(frozen=True)
class Sheet:
    """A table of any format, or the part of it that a stream has at hand, column by column."""

    source: str
    columns: Sequence[str]
    places: Sequence[str]
    """Of each row, for messages."""
    faults: Sequence[str | None]
    read: Callable[[str], list[Any]]
    locate: Callable[[str], Path | bytes]
    """The media that a path in a cell names."""
    classes: Mapping[str, list[str]]
    """Of the columns that declare them."""
    settled: dict[str, Any]
    """What the table's first part showed, which holds for the others."""
    arrow: Any = None
    """The `pyarrow.Table`, if the cells are in one. It may hold media."""

    def once(self, question: str, answer: Callable[[], Answer]) -> Answer:
        if question not in self.settled:
            self.settled[question] = answer()
        return cast(Answer, self.settled[question])

    def notice(self, message: str) -> None:
        """Not again for a later part, or a later pass."""
        self.once(message, lambda: notice(message))


class Reader(Protocol):
    """How a recipe makes rows of a table."""

    @property
    def layout(self) -> "Layout | None":
        """None for text, whose cells keep their spaces and whose `.txt` files have an example on each line."""

    def is_header(self, cells: Sequence[str]) -> bool: ...

    def read_sheet(self, sheet: Sheet) -> Split: ...


class Fault(NamedTuple):
    """Why a row cannot be used."""

    row: str
    reason: str


@dataclass(frozen=True)
class Column:
    """A column to look for, and the flag that renames it, if one does."""

    names: tuple[str, ...]
    """Accepted names, the best first."""
    flag: str
    is_given: bool = False

    @classmethod
    def named(cls, given: str | None, usual: tuple[str, ...], flag: str) -> "Column":
        return cls((given,) if given else usual, flag, bool(given))

    def find(self, columns: Sequence[str]) -> str | None:
        """The column that matches, whatever its case and stray spaces."""
        folded = {_fold(column): column for column in reversed(columns)}
        return next((folded[_fold(name)] for name in self.names if _fold(name) in folded), None)

    def require(self, columns: Sequence[str], source: str) -> str:
        found = self.find(columns)
        if found is None:
            cure = f"Name the right one with {self.flag}" if self.flag else "Rename the right one in the data"
            raise UserError(
                f"{source} has no column {' or '.join(map(repr, self.names))}. "
                f"Its columns are {listing([repr(column) for column in columns])}. {cure}."
            )
        if sum(_fold(column) == _fold(found) for column in columns) > 1:
            raise UserError(f"{source} has several columns named {found!r}. Rename all but one.")
        return found


@dataclass(frozen=True)
class Layout:
    """What a recipe looks for in the data."""

    noun: str
    extensions: frozenset[str]
    media: Column
    target: Column
    has_classes: bool = True
    """Whether a folder's name can be a target."""
    labels: LabelArguments | None = None
    """With a classifier's flags, a target may also be a list, or a column for each label."""
    has_segments: bool = False
    """Whether columns such as `offset` and `duration` select part of the media."""


def _fold(name: str) -> str:
    return "_".join(name.casefold().split())


def as_text(value: object) -> str:
    """A label or transcript as text, in one Unicode form and with plain, single spaces."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or value != value:  # NaN is how some writers mark a missing value
        return ""
    return " ".join(unicodedata.normalize("NFC", str(value)).replace("\0", " ").split())


def in_order(labels: Iterable[str]) -> list[str]:
    names = sorted(set(labels))
    return sorted(names, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names) else names


def list_faults(faults: Sequence[Fault]) -> str:
    return listing([f"{fault.row}: {fault.reason}" for fault in faults], 20, "\n  ")


def report_faults(faults: Sequence[Fault], skip: bool) -> None:
    """Name all faulty rows together, and stop unless the user chose to go on without them."""
    if not faults:
        return
    lines = list_faults(faults)
    count = "1 row" if len(faults) == 1 else f"{len(faults)} rows"
    if skip:
        notice(f"Leaving out {count}, which skipped.csv lists:\n  {lines}")
    else:
        refuse(f"{count} cannot be used:\n  {lines}\nMend or remove them, or add --skip_bad_samples.")
