"""One self-contained page about some runs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from gaudi_report import metrics, plots
from gaudi_report.compare import COSTS
from gaudi_report.mistakes import read_mistakes
from gaudi_report.ranking import Ranking, as_text
from gaudi_report.runs import Run, leaves

_COUNTS = ("epoch", "train_samples", "eval_samples", "test_samples", "skipped_samples", "train_padding_fraction")
_SETUP = ("device", "mode", "precision", "world_size", "kernels.", "bridge.", "versions.")
_SPLITS = {"eval": "Validation", "test": "Test"}
_MISSING = "-"


def render(ranking: Ranking, unfinished: Sequence[str]) -> str:
    groups = ranking.groups()
    runs = {name: ranking.runs[name] for group in groups for name in group.places}
    results = {name: run.results for name, run in runs.items()}
    scores = metrics.scores(key for each in results.values() for key in each)
    records = [dict(leaves(run.record or {})) for run in runs.values()]
    arguments = [run.arguments for run in runs.values()]
    curves = plots.curves({name: run.history() for name, run in runs.items()}, results)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("gaudi_report", "."), autoescape=True)
    environment.filters["text"] = _text
    return environment.get_template("page.html").render(
        library=get_plotlyjs(),
        colours=dict(zip(runs, cycle(plots.COLOURS))),
        ranking=ranking,
        groups=groups,
        notes=[*ranking.cautions(), *unfinished],
        results=_rows(list(results.values()), [*scores, "train_loss", *COSTS, *_COUNTS]),
        curves=[_drawn(*each) for each in sorted(curves, key=lambda each: each[0] != ranking.criterion.metric)],
        setup=_rows(records, [key for start in _SETUP for each in records for key in each if key.startswith(start)]),
        arguments=_rows(arguments, [key for each in arguments for key in each]),
        details={name: _details(run) for name, run in runs.items()},
    )


def _rows(columns: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, list[str]]:
    known = [key for key in dict.fromkeys(keys) if any(key in column for column in columns)]
    return {key: [_text(column[key]) if key in column else _MISSING for column in columns] for key in known}


def _text(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else as_text(value)


def _details(run: Run) -> dict[str, Any]:
    fallbacks = (run.record or {}).get("fallbacks")
    return {
        "best": run.best_checkpoint(),
        "splits": list(_splits(run)),
        "is_simulated": "+simulated" in str((run.record or {}).get("versions")),
        "fallbacks": fallbacks if isinstance(fallbacks, list) else None,
    }


def _splits(run: Run) -> Iterator[dict[str, Any]]:
    for split, title in _SPLITS.items():
        if any(found := read_mistakes(run, split)):
            figure = found.matrix and _drawn(*plots.confusion(found.matrix))
            yield found._asdict() | {"name": split, "title": title, "data": run.data(split), "figure": figure}


def _drawn(title: str, figure: Any) -> dict[str, str]:
    return {"title": title, "json": figure.to_json()}
