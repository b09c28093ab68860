"""What changed from one run to another, and whether that is a regression."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from gaudi_report import metrics
from gaudi_report.ranking import INCIDENTAL, Ranking, by_data
from gaudi_report.runs import ReportError, Run, leaves

_SPEEDS = ("train_samples_per_second", "eval_samples_per_second")
_QUALITIES = ("eval_accuracy", "eval_f1", "eval_map", "eval_mse", "eval_wer", "eval_cer", "perplexity")
COSTS = (*_SPEEDS, "train_runtime", "eval_runtime", "max_memory_allocated (GB)")
_INCIDENTAL = ("format_version", "given", "planned_shapes", *(f"arguments.{name}" for name in INCIDENTAL))


class Change(NamedTuple):
    name: str
    before: float | None
    after: float | None
    allowed_loss: float | None
    """In percent. None for a figure that is only shown."""
    higher_is_better: bool
    is_of_other_data: bool

    @property
    def percent(self) -> float:
        if self.before is None or self.after is None:
            return math.nan
        if self.before == 0:
            return self.after and self.after * math.inf
        return round(100 * (self.after - self.before) / abs(self.before), 9)  # so that exactly 5% is not more than 5%

    @property
    def fails(self) -> bool:
        loss = -self.percent if self.higher_is_better else self.percent
        if self.allowed_loss is None or (self.is_of_other_data and not math.isnan(loss)):
            return False
        return not loss <= self.allowed_loss  # also true of NaN


def find_changes(ranking: Ranking, speed_loss: float, quality_loss: float, is_asked: bool) -> list[Change]:
    """Of two runs. A metric that `is_asked` for is the only quality that counts."""
    (baseline, run), criterion = ranking.runs.values(), ranking.criterion
    # optimum-habana reports a rate of zero or less for a run that is no longer than its warm-up.
    known = {name: value for name, value in baseline.results.items() if math.isfinite(value)}
    speeds = [name for name in _SPEEDS if known.get(name, 0) > 0][:1]
    qualities = [name for name in _QUALITIES if name in known] or ["eval_loss"] * ("eval_loss" in known)
    if is_asked:
        if criterion.metric not in known:
            raise ReportError(f"The baseline has no {criterion.metric}. Choose another --metric.")
        qualities = [criterion.metric]
    allowed = dict.fromkeys(speeds, speed_loss) | dict.fromkeys(qualities, quality_loss)
    if not allowed:
        raise ReportError(f"The baseline has no speed or quality to compare, such as {_SPEEDS[0]} or eval_loss.")
    present = baseline.results | run.results
    differs = {split: len(by_data(ranking.runs, split)) > 1 for split in ("eval", "test")}
    return [
        Change(
            name,
            baseline.results.get(name),
            run.results.get(name),
            allowed.get(name),
            criterion.higher_is_better if is_asked and name == criterion.metric else metrics.higher_is_better(name),
            metrics.is_score(name) and differs[metrics.split_of(name)],
        )
        for name in (*COSTS, *metrics.scores(present), "train_loss")
        if name in present
    ]


def describe_changes(changes: list[Change]) -> Iterator[str]:
    yield f"{'':<27}{'baseline':>12}{'run':>12}{'change':>10}"
    for change in changes:
        before, after = ("-" if value is None else f"{value:.6g}" for value in (change.before, change.after))
        percent = "-" if math.isnan(change.percent) else f"{change.percent:+.2f}%"
        verdict = "" if change.allowed_loss is None else "  ok"
        if change.is_of_other_data:
            verdict = "  not compared: different data"
        if change.fails:
            verdict = "  FAILS: no figure" if percent == "-" else f"  FAILS: over {change.allowed_loss:g}% worse"
        yield f"{change.name:<27}{before:>12}{after:>12}{percent:>10}{verdict}"


def describe_better(ranking: Ranking, changes: list[Change]) -> Iterator[str]:
    criterion, (first, second) = ranking.criterion, ranking.runs
    places = next(iter(ranking.groups())).places
    if len(places) < 2 or None in places.values():
        lack = any(math.isnan(criterion.of(run)) for run in ranking.runs.values())
        yield f"Neither is called better: {f'a side has no {criterion.metric}' if lack else 'their data differs'}."
    elif places[first] == places[second]:
        yield f"They are equal by {criterion.metric} ({criterion.origin})."
    else:
        side, name = ("baseline", first) if places[first] == 1 else ("run", second)
        yield f"The {side}, {name}, is better by {criterion.metric} ({criterion.origin})."
        if side == "run" and any(each.fails and metrics.is_score(each.name) for each in changes):
            yield f"It fails by another score. With --metric {criterion.metric}, that is the only quality that counts."
    for name, run in ranking.runs.items():
        if best := run.best_checkpoint():
            yield f"Best checkpoint of {name}: {best}"


def describe_differences(baseline: Run, run: Run) -> Iterator[str]:
    if baseline.record is None or run.record is None:
        yield "Versions and arguments are not compared, since a side has no run.json."
        return
    old, new = (
        {key: value for key, value in leaves(record) if not _is_incidental(key)}
        for record in (baseline.record, run.record)
    )
    differing = [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]
    yield "What differs:" if differing else "Versions, arguments, device and kernels are the same."
    for key in differing:  # as JSON, which keeps a terminal from acting on the text
        yield f"  {json.dumps(key)[1:-1]}: {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}"


def _is_incidental(key: str) -> bool:
    return any(key == each or key.startswith(f"{each}.") for each in _INCIDENTAL)
