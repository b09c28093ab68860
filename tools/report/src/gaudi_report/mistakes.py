"""Where a run went wrong: its worst rows, its weakest classes and what it confuses."""

import heapq
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gaudi_report.runs import ReportError, Run, read_object
from gaudi_report.tables import read_matrix, read_rows

_MOST_MISTAKES = 24
_MOST_ROWS = 20
_MOST_CLASSES_OF_A_MATRIX = 100
# No SVG, which is a document and no picture.
_THUMBNAIL = re.compile(r"data:image/(jpeg|png|webp|gif);base64,[A-Za-z0-9+/]+=*")

Row = dict[str, str]


class Mistake(NamedTuple):
    row: Row
    thumbnail: str | None


class Matrix(NamedTuple):
    labels: list[str]
    counts: list[list[int]]


class Confusion(NamedTuple):
    label: str
    prediction: str
    rows: int


class Mistakes(NamedTuple):
    worst: list[Mistake]
    refused_thumbnails: int
    weakest: list[Row]
    classes: int
    matrix: Matrix | None
    confusions: list[Confusion]
    """Only of classes too many to take in from a matrix."""


def read_mistakes(run: Run, split: str) -> Mistakes:
    """`split` is `eval` or `test`."""
    rows = enumerate(read_rows(run.beside(f"{split}_predictions.csv"), "file", "prediction"))
    worst = dict(islice(((at, row) for at, row in rows if _is_wrong(row)), _MOST_MISTAKES))  # they come first
    given = read_object(path) if (path := run.beside(f"{split}_thumbnails.json")) else {}
    pictures = {at: given[str(at)] for at in worst if str(at) in given}
    safe = {at: uri for at, uri in pictures.items() if isinstance(uri, str) and _THUMBNAIL.fullmatch(uri)}
    classes = _weakest_first(path) if (path := run.beside(f"{split}_per_class.csv")) else []
    if pairs := run.beside(f"{split}_confusion_pairs.csv"):
        matrix, confusions = None, _most_frequent(_listed(pairs))
    else:
        matrix, confusions = _of_matrix(path) if (path := run.beside(f"{split}_confusion.csv")) else (None, [])
    mistakes = [Mistake(row, safe.get(at)) for at, row in worst.items()]
    return Mistakes(mistakes, len(pictures) - len(safe), classes[:_MOST_ROWS], len(classes), matrix, confusions)


def _is_wrong(row: Row) -> bool:
    return row.get("label", row.get("reference")) != row["prediction"]


def _weakest_first(path: Path) -> list[Row]:
    def strength(row: Row) -> tuple[float, float]:
        """A class that the data lacks comes last, and of equally weak ones the largest first."""
        score = row.get("f1") or row.get("accuracy")
        rows = float(row.get("rows", 1))
        return (-float(row["mse"]) if row.get("mse") else float(score) if score and rows else math.inf), -rows

    rows = list(read_rows(path, "label"))
    try:
        return sorted(rows, key=strength)
    except ValueError as error:
        raise ReportError(f"A score in {path} is no number: {error}. Restore the file, or remove it.") from error


def _listed(path: Path) -> Iterator[Confusion]:
    for row in read_rows(path, "label", "prediction", "rows"):
        if not row["rows"].isdecimal():
            raise ReportError(f"{path} has {row['rows']!r} for a count of rows. Restore the file, or remove it.")
        yield Confusion(row["label"], row["prediction"], int(row["rows"]))


def _of_matrix(path: Path) -> tuple[Matrix | None, list[Confusion]]:
    first = list(islice(read_matrix(path), _MOST_CLASSES_OF_A_MATRIX + 1))
    labels = [label for label, _ in first]
    matrix = Matrix(labels, [[counts.get(found, 0) for found in labels] for _, counts in first])
    if len(labels) <= _MOST_ROWS:
        return matrix, []
    pairs = (Confusion(label, *each) for label, counts in read_matrix(path) for each in counts.items())
    return matrix if len(labels) <= _MOST_CLASSES_OF_A_MATRIX else None, _most_frequent(pairs)


def _most_frequent(pairs: Iterable[Confusion]) -> list[Confusion]:
    wrong = (pair for pair in pairs if pair.label != pair.prediction)
    return heapq.nlargest(_MOST_ROWS, wrong, key=lambda pair: pair.rows)
