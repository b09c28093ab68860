"""A run's CSV files, read a line at a time: a confusion matrix of 10,000 classes takes 200 MB."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from gaudi_report.runs import ReportError

_MOST_CELL_CHARACTERS = 2**24
_NOT_ZERO = re.compile(r"[^,0][^,]*")


def read_rows(path: Path | None, *columns: str) -> Iterator[dict[str, str]]:
    """The rows of a table that has at least these `columns`."""
    if path is None:
        return
    with _opened(path) as file:
        rows = (list(map(_unguarded, row)) for row in csv.reader(file, strict=True) if any(row))
        header = next(rows, [])
        if len(header) < 2 or not set(columns) <= set(header):
            raise ValueError(f"it is not the comma-separated table that a run writes, with {' and '.join(columns)}")
        for number, row in enumerate(rows, 1):
            if len(row) != len(header):
                raise ValueError(f"row {number} has {len(row)} cells, and the header {len(header)}")
            yield dict(zip(header, row, strict=True))


def read_matrix(path: Path) -> Iterator[tuple[str, dict[str, int]]]:
    """Each label with its counts by prediction, but for the zeros."""
    fault = "it must have a row of counts for each of its columns"
    with _opened(path) as file:
        labels = list(map(_unguarded, next(filter(any, csv.reader(file, strict=True)), [])[1:]))
        expected = iter(labels)
        for line in file:
            # Nearly all cells are 0, so they stay one string in which the others are searched.
            if '"' in line:
                label, *quoted = next(csv.reader(chain([line], file), strict=True))
                cells = ",".join(quoted)
            else:
                label, _, cells = line.rstrip("\r\n").partition(",")
            if not label and not cells.strip(","):
                continue
            counts, column, start = dict[str, int](), 0, 0
            if _unguarded(label) != next(expected, None) or cells.count(",") != len(labels) - 1:
                raise ValueError(fault)
            for found in _NOT_ZERO.finditer(cells):
                if not found[0].isdecimal():
                    raise ValueError(fault)
                column, start = column + cells.count(",", start, found.start()), found.start()
                counts[labels[column]] = int(found[0])
            yield _unguarded(label), counts
        if not labels or next(expected, None) is not None:
            raise ValueError(fault)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        raise ReportError(f"{path} is not UTF-8, as the run wrote it. Restore it, or remove it.") from error
    except (OSError, ValueError, csv.Error) as error:
        raise ReportError(f"Cannot read {path}: {error}. Restore it, or remove it.") from error


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(tuple("=+-@")) else cell
