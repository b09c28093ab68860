"""CSV, TSV, JSON, JSON Lines and Parquet, as people and spreadsheets write them."""

import csv
import io
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.versions import require_datasets
from gaudi_core.data.files import Files, extension
from gaudi_core.data.text import decode, read_blocks, split_lines, with_line_feeds

__all__ = [
    "JSON",
    "MOST_CELL_CHARACTERS",
    "PARQUET",
    "Record",
    "read_parquet",
    "read_table",
    "read_text",
    "require_file",
]

DELIMITED = (".csv", ".tsv", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
PARQUET = ".parquet"

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
MOST_CELL_CHARACTERS = 2**24
_MISQUOTED = "a quotation mark encloses only part of a cell; quote the cell and double it"
_DECODER = json.JSONDecoder()
_BLANK = re.compile(r"\s*")


@dataclass(frozen=True)
class Record:
    """A table's row, with its place for messages."""

    place: str
    values: dict[str, Any]
    fault: str | None = None


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: list[Record]


@dataclass(frozen=True)
class TextFile:
    """A file that can be read several times over."""

    path: str
    files: Files
    encoding: str | None = None
    announce: Callable[[str], None] = notice

    def blocks(self) -> Iterator[str]:
        with self.files.open(self.path) as file:
            yield from decode(read_blocks(file, self.path), self.path, self.encoding, self.announce)

    def lines(self) -> Iterator[str]:
        return split_lines(self.blocks())

    def check_line_lengths(self) -> None:
        """Before any of the file is kept."""
        with self.files.open(self.path) as file:
            deque(read_blocks(file, self.path), maxlen=0)


def require_file(path: Path, extensions: Sequence[str]) -> None:
    if not ((exists := os.path.exists(path)) and path.is_file()):  # noqa: PTH110 (a Path raises for a long name)
        raise UserError(f"{path} {'is not a file' if exists else 'does not exist'}. Check the path.")
    if extension(str(path)) not in extensions:
        raise UserError(f"Cannot read {path}. Save it as one of {', '.join(extensions)}.")


def read_parquet(path: Path, cache_dir: str | None) -> Any:
    """As a `datasets.Dataset`, which maps the table from disk and so keeps embedded media out of memory."""
    require_datasets()
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_parquet(str(path), cache_dir=cache_dir)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}. Write the file again.") from error


def read_table(
    path: Path, is_header: Callable[[Sequence[str]], bool], keep_spaces: bool = False, encoding: str | None = None
) -> Table:
    """Cells of a delimited file stay text, so "None" and "007" mean what they say."""
    file = TextFile(str(path), Files(), encoding, cache(notice))
    file.check_line_lengths()
    if extension(file.path) in JSON:
        return next(in_parts(file.path, [], read_json(file), None))
    return next(in_parts(file.path, *read_delimited(file, is_header, keep_spaces), None))


def read_text(path: Path) -> str:
    """A whole file, in whatever encoding it has."""
    file = TextFile(str(path), Files())
    if path.is_file():  # a pipe can be read only once
        file.check_line_lengths()
    return "".join(file.blocks())


def in_parts(path: str, header: list[str], records: Iterator[Record], size: int | None) -> Iterator[Table]:
    """At least one. Without a header, a part's columns are the keys of all records so far."""
    columns, part = header, list(islice(records, size))
    while True:
        columns = header or list(dict.fromkeys(chain(columns, (key for each in part for key in each.values))))
        if not columns:
            raise UserError(f"{path} is empty. It needs column names and one row for each example.")
        yield Table(columns, part)
        if not (part := list(islice(records, size))):
            return


def read_delimited(
    file: TextFile,
    is_header: Callable[[Sequence[str]], bool],
    keep_spaces: bool,
    delimiters: str | None = None,
    lookahead: int | None = None,
) -> tuple[list[str], Iterator[Record]]:
    """The header and the records. `lookahead` limits the rows that show whether a TSV quotes its cells."""
    head = list(islice(file.lines(), _MOST_TITLE_LINES))
    start, delimiter = _find_header(head, is_header, delimiters or _DELIMITERS)
    # A space after each delimiter of the header is the file's style, and no part of a cell.
    skips_spaces = not keep_spaces or f"{delimiter} " in "".join(head[start : start + 1])
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARACTERS))
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": skips_spaces}
    may_quote = delimiter == "\t" and (lookahead is not None or any('"' in block for block in file.blocks()))
    if may_quote and _has_literal_quotes(islice(_split_rows(file, start, dialect), lookahead)):
        file.announce(f"{file.path} has quotation marks that enclose no cell, so all are read as text.")
        dialect["quoting"] = csv.QUOTE_NONE
    rows = _split_rows(file, start, dialect)
    columns = [cell.strip() for row in islice(rows, 1) for cell in row.cells]

    def records() -> Iterator[Record]:
        for line, source, cells, misquoted in rows:
            if misquoted and len(source) > 1:
                raise UserError(f"{file.path}, line {line}: a quotation mark is never closed. Close or double it.")
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != columns:
                fault = _MISQUOTED if misquoted else None
                if any(stripped[len(columns) :]):
                    fault = f"it has more cells than the header; quote any cell that holds {delimiter!r}"
                values = dict(zip(columns, cells if keep_spaces else stripped, strict=False))
                yield Record(f"line {line}", values, fault)

    return columns, records()


def read_as_declared(file: TextFile, options: Mapping[str, Any], keep_spaces: bool) -> Iterator[Record]:
    """With the options of a data set's README, which are those of pandas. Cells still stay text."""
    import pandas

    as_text = {"dtype": str, "keep_default_na": False, "chunksize": 1000}
    try:
        frames = pandas.read_csv(_Readable(file.blocks()), **{**options, **as_text})
        for number, values in enumerate((each for frame in frames for each in frame.to_dict("records")), 1):
            cells = {str(name).strip(): cell if isinstance(cell, str) else "" for name, cell in values.items()}
            yield Record(f"row {number}", cells if keep_spaces else {name: cells[name].strip() for name in cells})
    except UserError:
        raise
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file.path} as its README.md says: {first_line(error)}. Mend one.") from error


class _Readable(io.TextIOBase):
    def __init__(self, blocks: Iterator[str]) -> None:
        self._lines = split_lines(blocks)

    def read(self, size: int | None = -1) -> str:
        return self.readline()

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        return next(self._lines, "")


class _Cells(NamedTuple):
    line: int
    source: list[str]
    cells: list[str]
    misquoted: bool


def _split_rows(file: TextFile, start: int, dialect: dict[str, Any]) -> Iterator[_Cells]:
    source: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(file.lines(), start, None):
            source.append(line)
            yield line

    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            yield _Cells(start + reader.line_num - len(source) + 1, source, cells, _is_misquoted(source, dialect))
            source = []
    except csv.Error as error:
        raise UserError(f"{file.path}, line {start + reader.line_num}: {error}. Check its quotation marks.") from error


def _is_misquoted(source: list[str], dialect: dict[str, Any]) -> bool:
    """The lenient reader drops such a row's quotation marks, or joins it to the next rows."""
    try:
        if '"' in source[0]:
            list(csv.reader([line.replace(" ", "") for line in source], strict=True, **dialect))
    except csv.Error:
        return True
    return False


def _has_literal_quotes(rows: Iterable[_Cells]) -> bool:
    """Many programs write tabs between cells and never quote one."""
    width = 0
    for row in rows:
        width = width or len(row.cells)
        joins_rows = len(row.source) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in row.source)
        if row.misquoted or joins_rows:
            return True
    return False


def _find_header(lines: list[str], is_header: Callable[[Sequence[str]], bool], delimiters: str) -> tuple[int, str]:
    """The header's line and the delimiter. Titles and a `sep=` line may stand above it."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    candidates = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for delimiter in (declared[1] if declared else delimiters)
        if line.strip() and not (declared and number == 0)
    ]
    if not candidates:
        return len(lines), ","
    # Where no line has the wanted columns, take the first widest, so that the error can list what is there.
    number, delimiter, _ = max(candidates, key=lambda each: (True, 0) if is_header(each[2]) else (False, len(each[2])))
    return number, delimiter


def read_json(file: TextFile, field: str | None = None) -> Iterator[Record]:
    """An array of objects, one on each line, or several in a row. `field` is the key that holds the array."""
    values = _JsonValues(file)
    if field is not None:
        whole = values.take()[1]
        if not isinstance(whole, dict) or not isinstance(items := whole.get(field), list | dict):
            raise UserError(f"{file.path} has no rows under {field!r}, the field that its README.md names. Mend one.")
        if isinstance(items, dict):  # a list for each column
            items = [dict(zip(items, cells, strict=False)) for cells in zip(*items.values(), strict=False)]
        yield from (_record(f"item {number}", item) for number, item in enumerate(items, 1))
    elif values.peek() == "[":
        yield from (_record(f"item {number}", item) for number, item in enumerate(values.array(), 1))
    elif any(map(_is_whole_object, "".join(islice(dropwhile(str.isspace, file.lines()), 3)).lstrip().split("\n"))):
        lines = enumerate(file.lines(), 1)
        yield from (_read_json_line(f"line {number}", line) for number, line in lines if not line.isspace())
    else:
        while values.peek():
            yield _record(*values.take())


class _JsonValues:
    """Takes one value after another from a file, of which it keeps only the part at hand."""

    def __init__(self, file: TextFile) -> None:
        self._path, self._blocks = file.path, with_line_feeds(file.blocks())
        self._text, self._position, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._move(_BLANK.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def take(self) -> tuple[str, Any]:
        """With its place."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if not self._read_on():
                    self._move(error.pos)
                    raise self._invalid(error.msg) from error
            except (RecursionError, ValueError) as error:
                raise UserError(f"{self._path}, line {self._line}: {_json_fault(error)}. Mend it.") from error
            else:
                if end + 2 < len(self._text) or not self._read_on():  # a number may go on in the next block
                    place = f"line {self._line}"
                    self._move(end)
                    return place, value

    def array(self) -> Iterator[Any]:
        mark = self._mark("[")
        if self.peek() == "]":
            mark = self._mark("]")
        while mark != "]":
            yield self.take()[1]
            mark = self._mark(",]")
        if self.peek():
            raise self._invalid("Extra data")

    def _mark(self, allowed: str) -> str:
        if not (mark := self.peek()) or mark not in allowed:
            raise self._invalid("Expecting ',' delimiter")
        self._position += 1
        return mark

    def _move(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> bool:
        """As much again as is held, so that a long value is parsed only a few times."""
        more = list(islice(self._blocks, 1 + ((len(self._text) - self._position) >> 15)))
        if more:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)

    def _invalid(self, reason: str) -> UserError:
        return UserError(f"{self._path}, line {self._line}: not valid JSON ({reason}). Mend that line.")


def _is_whole_object(line: str) -> bool:
    return line.startswith("{") and _read_json_line("", line).fault is None


def _read_json_line(place: str, line: str) -> Record:
    """A broken line is one faulty row, so that all are named together."""
    try:
        return _record(place, json.loads(line))
    except (RecursionError, ValueError) as error:
        return Record(place, {}, _json_fault(error))


def _json_fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return f"not valid JSON ({getattr(error, 'msg', None) or first_line(error)})"


def _record(place: str, item: object) -> Record:
    return Record(place, item) if isinstance(item, dict) else Record(place, {}, "it is not a JSON object")
