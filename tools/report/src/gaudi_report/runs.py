"""Reading a run's output folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_RESULTS_NAME = "all_results.json"


class ReportError(ValueError):
    """Bad input. The message names the cause."""


@dataclass(frozen=True)
class Run:
    results: dict[str, float]
    record: dict[str, Any] | None
    """`run.json`, which optimum-habana does not write."""

    @classmethod
    def read(cls, path: Path) -> "Run":
        """`path` is an output folder or a results file."""
        file = path / _RESULTS_NAME if path.is_dir() else path
        results = {name: value for name, value in _read_object(file).items() if type(value) in (int, float)}
        record = file.with_name("run.json")
        return cls(results, _read_object(record) if file.name == _RESULTS_NAME and record.exists() else None)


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
