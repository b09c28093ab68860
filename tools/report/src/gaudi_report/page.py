"""One self-contained page about some runs."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from gaudi_report import plots
from gaudi_report.compare import SHOWN
from gaudi_report.runs import Run, leaves

_WORST_TRANSCRIPTS = 20
_RESULTS = (*SHOWN, "epoch", "train_samples", "eval_samples", "skipped_samples", "train_padding_fraction")
_SETUP = ("device", "mode", "precision", "world_size", "kernels.", "bridge.", "versions.")
_MISSING = "-"


def render(runs: Sequence[Run]) -> str:
    named = _by_name(runs)
    results = {name: run.results for name, run in named.items()}
    records = [dict(leaves(run.record or {})) for run in runs]
    arguments = _rows(records, [key for each in records for key in each if key.startswith("arguments.")])
    environment = jinja2.Environment(loader=jinja2.PackageLoader("gaudi_report", "."), autoescape=True)
    return environment.get_template("page.html").render(
        library=get_plotlyjs(),
        colours=dict(zip(named, cycle(plots.COLOURS))),
        results=_rows(list(results.values()), _RESULTS),
        curves=[_drawn(*each) for each in plots.curves({name: run.history() for name, run in named.items()}, results)],
        setup=_rows(records, [key for start in _SETUP for each in records for key in each if key.startswith(start)]),
        arguments={key.removeprefix("arguments."): row for key, row in arguments.items()},
        details={name: _details(run) for name, run in named.items()},
    )


def _by_name(runs: Sequence[Run]) -> dict[str, Run]:
    """Each by the end of its path that tells it from the others."""
    paths = [run.file.resolve() for run in runs]
    paths = [path.parent if path.name == "all_results.json" else path for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    named: dict[str, Run] = {}
    for number, (path, run) in enumerate(zip(paths, runs, strict=True), 1):
        name = str(path.relative_to(shared))
        named[f"{name} ({number})" if name in named else name] = run
    return named


def _rows(columns: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, list[str]]:
    rows = {key: [_text(column[key]) if key in column else _MISSING for column in columns] for key in keys}
    return {key: row for key, row in rows.items() if any(key in column for column in columns)}


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _details(run: Run) -> dict[str, Any]:
    matrix, fallbacks = run.table("eval_confusion.csv"), (run.record or {}).get("fallbacks")
    return {
        "confusion": _drawn(*plots.confusion(matrix)) if matrix else None,
        "labels": [] if matrix else run.table("eval_per_class.csv"),
        "transcripts": run.table("eval_predictions.csv", _WORST_TRANSCRIPTS),
        "is_simulated": "+simulated" in str((run.record or {}).get("versions")),
        "fallbacks": fallbacks if isinstance(fallbacks, list) else None,
    }


def _drawn(title: str, figure: Any) -> dict[str, str]:
    return {"title": title, "json": figure.to_json()}
