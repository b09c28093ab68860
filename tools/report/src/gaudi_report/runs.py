"""Reading a run's output folder."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gaudi_report.metrics import full_name

_RESULTS_NAME = "all_results.json"


class ReportError(ValueError):
    """Bad input. The message names the cause."""


class Data(NamedTuple):
    source: str
    rows: int
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.source} ({self.rows:,} rows, fingerprint {self.fingerprint[:8]})"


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
        results, record = _numbers(read_object(file)), _beside(file, "run.json")
        return cls(results, read_object(record) if record else None, file)._with_training_arguments()

    def _with_training_arguments(self) -> "Run":
        """A run's scores on other data lie in its `evaluations/NAME`, whose own record has only defaults for those."""
        own, parent = self.arguments, self.file.resolve().parent.parent
        model, output = (os.path.normpath(str(own.get(key))) for key in ("model_name_or_path", "output_dir"))
        path = parent.with_name("run.json") if parent.name == "evaluations" else None
        if not (self.record and path and path.exists() and model == output and own.get("do_train") is False):
            return self
        typed = {key: value for key, value in own.items() if key in self.given and key != "model_name_or_path"}
        trained = replace(self, record=read_object(path))
        record = {"arguments": trained.arguments | typed, "given": [*trained.given, *typed]}
        return replace(self, record=self.record | record)

    def history(self) -> list[dict[str, float]]:
        """The log lines that have a step."""
        path = self.beside("trainer_state.json")
        entries = read_object(path).get("log_history", []) if path else []
        if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
            raise ReportError(f"The log_history of {path} must be a list of objects.")
        return [entry for entry in map(_numbers, entries) if "step" in entry]

    @property
    def arguments(self) -> dict[str, Any]:
        arguments = (self.record or {}).get("arguments")
        return arguments if isinstance(arguments, dict) else {}

    @property
    def given(self) -> list[str]:
        """The flags that were typed, if the run recorded them."""
        given = (self.record or {}).get("given")
        return given if isinstance(given, list) else []

    def data(self, split: str) -> Data | None:
        """What `eval` or `test` was scored on, if the run recorded it."""
        if (path := self.beside(f"{split}_data.json")) is None:
            return None
        content = read_object(path)
        if any(type(content.get(key)) is not kind for key, kind in Data.__annotations__.items()):
            raise ReportError(f"{path} must hold a source, rows and a fingerprint. Restore it, or remove it.")
        return Data(*(content[key] for key in Data._fields))

    def best_checkpoint(self) -> str:
        """In words, or nothing if the run evaluated no checkpoint."""
        try:
            state = read_object(path) if (path := self.beside("trainer_state.json")) else {}
        except ReportError:  # no reason to fail a comparison
            return "unknown: trainer_state.json is damaged"
        # transformers has not always recorded the step.
        step = state.get("best_global_step") or str(state.get("best_model_checkpoint")).rpartition("checkpoint-")[2]
        if not str(step).isdecimal():
            return ""
        place = f"checkpoint-{step}" if self.beside(f"checkpoint-{step}") else f"step {step}, no checkpoint kept"
        metric, value = self.arguments.get("metric_for_best_model"), _numbers(state).get("best_metric")
        return place if value is None else f"{place} ({full_name(str(metric)) if metric else 'score'} {value:.4g})"

    def beside(self, name: str) -> Path | None:
        return _beside(self.file, name)


def read_finished(paths: Sequence[Path]) -> tuple[dict[str, Run], list[str]]:
    """The runs that have results, by name, and a sentence for each of the others."""
    runs, unfinished = {}, []
    for name, path in zip(names_of(paths), paths, strict=True):
        if (path / _RESULTS_NAME if path.is_dir() else path).exists():
            runs[name] = Run.read(path)
        else:
            reason = f"it has no {_RESULTS_NAME}" if path.is_dir() else f"{path} does not exist"
            unfinished.append(f"{name} has no results yet: {reason}.")
    if not runs:
        raise ReportError(" ".join([*unfinished, "Name the output folder of a finished run."]))
    return runs, unfinished


def names_of(paths: Sequence[Path]) -> list[str]:
    """Each by the end of its path that tells it from the others."""
    places = [path.parent if path.name == _RESULTS_NAME else path for path in map(Path.resolve, paths)]
    shared = os.path.commonpath([place.parent for place in places])
    names = [str(place.relative_to(shared)) for place in places]
    return [f"{name} ({at + 1})" if name in names[:at] else name for at, name in enumerate(names)]


def _beside(file: Path, name: str) -> Path | None:
    """A results file of another name stands alone: what lies beside it may be of another run."""
    return file.with_name(name) if file.name == _RESULTS_NAME and file.with_name(name).exists() else None


def _numbers(content: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in content.items() if type(value) in (int, float)}


def leaves(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ReportError(f"Cannot read {path}: {error.strerror}. Name the output folder of a finished run.") from error
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ReportError(f"{path} must hold one JSON object.")
    return content
