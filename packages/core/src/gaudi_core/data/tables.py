"""CSV, TSV, JSON, JSON Lines and Parquet, as people and spreadsheets write them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.versions import require_datasets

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
_MOST_LINE_BYTES = 2**24
_MOST_JSON_LINE_BYTES = 2**30  # a whole array often stands on one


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


def require_file(path: Path, extensions: Sequence[str]) -> None:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    if path.suffix.lower() not in extensions:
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


def read_table(path: Path, is_header: Callable[[Sequence[str]], bool], keep_spaces: bool = False) -> Table:
    """Cells of a delimited file stay text, so "None" and "007" mean what they say."""
    text = read_text(path)
    is_json = path.suffix.lower() in JSON
    table = _read_json(path, text) if is_json else _read_delimited(path, text, is_header, keep_spaces)
    if not table.columns:
        raise UserError(f"{path} is empty. It needs column names and one row for each example.")
    return table


def read_text(path: Path) -> str:
    try:
        _check_line_lengths(path)
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        # Despite its name this suits any text that starts in ASCII: it reads byte order marks and NUL patterns.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = _decode_legacy(path, content)
    if "\0" in text:
        raise UserError(f"{path} is not a text file. Save it as UTF-8 CSV or JSON Lines.")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _check_line_lengths(path: Path) -> None:
    """In blocks, before any of the file is kept."""
    most, length = _MOST_JSON_LINE_BYTES if path.suffix.lower() == ".json" else _MOST_LINE_BYTES, 0
    with path.open("rb") as file:
        while path.is_file() and (block := file.read(1 << 16)):  # a pipe can be read only once
            last_end = max(block.rfind(b"\n"), block.rfind(b"\r"))
            length = length + len(block) if last_end < 0 else len(block) - last_end
            if length > most:
                raise UserError(f"{path} has a line of over {most >> 20} MB. Give one example on each line.")


def _decode_legacy(path: Path, content: bytes) -> str:
    # With valid multi-byte characters beside the invalid bytes, no single encoding reads all of it.
    if not content.startswith(codecs.BOM_UTF8) and content.decode("utf-8", "ignore").isascii():
        try:
            text = content.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            notice(f"{path} is not UTF-8, so it is read as Windows-1252.")
            return text
    raise UserError(f"{path} is neither UTF-8, UTF-16 nor Windows-1252 throughout. Save it as UTF-8.")


def _read_delimited(path: Path, text: str, is_header: Callable[[Sequence[str]], bool], keep_spaces: bool) -> Table:
    lines = list(io.StringIO(text, newline=None))
    start, delimiter = _find_header(lines, is_header)
    # A space after each delimiter of the header is the file's style, and no part of a cell.
    skips_spaces = not keep_spaces or f"{delimiter} " in "".join(lines[start : start + 1])
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARACTERS))
    dialect = {"delimiter": delimiter, "skipinitialspace": skips_spaces}
    rows = list(_split_rows(path, lines, start, dialect))
    if delimiter == "\t" and any(_has_literal_quotes(row, len(rows[0].cells)) for row in rows):
        notice(f"{path} has quotation marks that enclose no cell, so all are read as text.")
        rows = list(_split_rows(path, lines, start, dialect | {"quoting": csv.QUOTE_NONE}))
    columns, records = [cell.strip() for cell in rows[0].cells] if rows else [], []
    for line, source, cells, misquoted in rows[1:]:
        if misquoted and len(source) > 1:
            raise UserError(f"{path}, line {line}: a quotation mark is never closed. Close or double it.")
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != columns:
            fault = "a quotation mark encloses only part of a cell; quote the cell and double it" if misquoted else None
            if any(stripped[len(columns) :]):
                fault = f"it has more cells than the header; quote any cell that holds {delimiter!r}"
            values = dict(zip(columns, cells if keep_spaces else stripped, strict=False))
            records.append(Record(f"line {line}", values, fault))
    return Table(columns, records)


class _Cells(NamedTuple):
    line: int
    source: list[str]
    cells: list[str]
    misquoted: bool


def _split_rows(path: Path, lines: list[str], start: int, dialect: dict[str, Any]) -> Iterator[_Cells]:
    reader, first = csv.reader(islice(lines, start, None), **dialect), start
    try:
        for cells in reader:
            source = lines[first : start + reader.line_num]
            yield _Cells(first + 1, source, cells, _is_misquoted(source, dialect))
            first += len(source)
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}. Check its quotation marks.") from error


def _is_misquoted(source: list[str], dialect: dict[str, Any]) -> bool:
    """The lenient reader drops such a row's quotation marks, or joins it to the next rows."""
    try:
        if '"' in source[0]:
            list(csv.reader([line.replace(" ", "") for line in source], strict=True, **dialect))
    except csv.Error:
        return True
    return False


def _has_literal_quotes(row: _Cells, width: int) -> bool:
    """Many programs write tabs between cells and never quote one."""
    joins_whole_rows = len(row.source) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in row.source)
    return row.misquoted or joins_whole_rows


def _find_header(lines: list[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str]:
    """The header's line and the delimiter. Titles and a `sep=` line may stand above it."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    candidates = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in (declared[1] if declared else _DELIMITERS)
        if line.strip() and not (declared and number == 0)
    ]
    if not candidates:
        return len(lines), ","
    # Where no line has the wanted columns, take the first widest, so that the error can list what is there.
    number, delimiter, _ = max(candidates, key=lambda each: (True, 0) if is_header(each[2]) else (False, len(each[2])))
    return number, delimiter


def _read_json(path: Path, text: str) -> Table:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.lstrip().startswith("[") and any(map(_is_whole_object, text.lstrip().split("\n", 3)[:3])):
        lines = enumerate(text.split("\n"), 1)
        return _table_of([_read_json_line(f"line {number}", line) for number, line in lines if line.strip()])
    decoder, blank = json.JSONDecoder(), re.compile(r"\s*")
    items: list[tuple[str, Any]] = []
    position, line, counted = len(text) - len(text.lstrip()), 1, 0
    try:
        while position < len(text):
            line, counted = line + text.count("\n", counted, position), position
            item, position = decoder.raw_decode(text, position)
            items.append((f"line {line}", item))
            position = blank.match(text, position).end()  # type: ignore[union-attr]
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend that line.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {line}: {_json_fault(error)}. Mend it.") from error
    if len(items) == 1 and isinstance(items[0][1], list):
        items = [(f"item {number}", item) for number, item in enumerate(items[0][1], 1)]
    return _table_of([_record(place, item) for place, item in items])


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


def _table_of(records: list[Record]) -> Table:
    return Table(list(dict.fromkeys(key for record in records for key in record.values)), records)
