"""Reading a run's output folder."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

_RESULTS_NAME = "all_results.json"
_MOST_CELL_CHARACTERS = 2**24


class ReportError(ValueError):
    """Bad input. The message names the cause."""


@dataclass(frozen=True)
class Run:
    results: dict[str, float]
    record: dict[str, Any] | None
    """`run.json`, which optimum-habana does not write."""
    file: Path
    """The results file. The others lie beside it."""

    @classmethod
    def read(cls, path: Path) -> "Run":
        """`path` is an output folder or a results file."""
        file = path / _RESULTS_NAME if path.is_dir() else path
        results, record = _numbers(_read_object(file)), _beside(file, "run.json")
        return cls(results, _read_object(record) if record else None, file)

    def history(self) -> list[dict[str, float]]:
        """The log lines that have a step."""
        path = _beside(self.file, "trainer_state.json")
        entries = _read_object(path).get("log_history", []) if path else []
        if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
            raise ReportError(f"The log_history of {path} must be a list of objects.")
        return [entry for entry in map(_numbers, entries) if "step" in entry]

    def table(self, name: str, most_rows: int | None = None) -> list[list[str]]:
        """The header and the first rows, or nothing if the run has no such table."""
        if (path := _beside(self.file, name)) is None:
            return []
        csv.field_size_limit(_MOST_CELL_CHARACTERS)
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                lines = filter(None, csv.reader(file, strict=True))
                rows = [list(map(_unguarded, row)) for row in islice(lines, most_rows and most_rows + 1)]
        except (OSError, ValueError, csv.Error) as error:
            raise ReportError(f"Cannot read {path}: {error}. Restore it, or remove it.") from error
        if any(len(row) != len(rows[0]) or len(row) < 2 for row in rows):
            raise ReportError(f"{path} is not the comma-separated table that a run writes. Restore it, or remove it.")
        return rows


def _beside(file: Path, name: str) -> Path | None:
    """A results file of another name stands alone: what lies beside it may be of another run."""
    return file.with_name(name) if file.name == _RESULTS_NAME and file.with_name(name).exists() else None


def _numbers(content: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in content.items() if type(value) in (int, float)}


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(tuple("=+-@")) else cell


def leaves(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ReportError(f"Cannot read {path}: {error.strerror}. Name the output folder of a finished run.") from error
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ReportError(f"{path} must hold one JSON object.")
    return content
