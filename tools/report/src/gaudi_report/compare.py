"""What changed from one run to another, and whether that is a regression."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from gaudi_report.runs import ReportError, Run, leaves

_SPEEDS = ("train_samples_per_second", "eval_samples_per_second")
_QUALITIES = ("eval_accuracy", "eval_f1", "eval_map", "eval_mse", "eval_wer", "eval_cer", "perplexity")
SHOWN = (
    *_SPEEDS,
    "train_runtime",
    "eval_runtime",
    "max_memory_allocated (GB)",
    *_QUALITIES,
    "eval_macro_f1",
    "eval_pearson",
    "eval_spearman",
    "eval_loss",
    "train_loss",
)
_HIGHER_IS_BETTER = (*_SPEEDS, "eval_accuracy", "eval_f1", "eval_map")
_INCIDENTAL = ("format_version", "planned_shapes", "arguments.output_dir", "arguments.overwrite_output_dir")


class Change(NamedTuple):
    name: str
    before: float | None
    after: float | None
    allowed_loss: float | None
    """In percent. None for a figure that is only shown."""

    @property
    def percent(self) -> float:
        if self.before is None or self.after is None:
            return math.nan
        if self.before == 0:
            return self.after and self.after * math.inf
        return round(100 * (self.after - self.before) / abs(self.before), 9)  # so that exactly 5% is not more than 5%

    @property
    def fails(self) -> bool:
        loss = -self.percent if self.name in _HIGHER_IS_BETTER else self.percent
        return self.allowed_loss is not None and not loss <= self.allowed_loss  # also true of NaN


def find_changes(baseline: Run, run: Run, speed_loss: float, quality_loss: float) -> list[Change]:
    # optimum-habana reports a rate of zero or less for a run that is no longer than its warm-up.
    known = {name: value for name, value in baseline.results.items() if math.isfinite(value)}
    speeds = [name for name in _SPEEDS if known.get(name, 0) > 0][:1]
    qualities = [name for name in _QUALITIES if name in known] or ["eval_loss"] * ("eval_loss" in known)
    allowed = dict.fromkeys(speeds, speed_loss) | dict.fromkeys(qualities, quality_loss)
    if not allowed:
        raise ReportError(f"The baseline has no speed or quality to compare, such as {_SPEEDS[0]} or eval_loss.")
    names = [name for name in SHOWN if name in baseline.results or name in run.results]
    return [Change(name, baseline.results.get(name), run.results.get(name), allowed.get(name)) for name in names]


def describe(changes: list[Change], baseline: Run, run: Run) -> Iterator[str]:
    yield f"{'':<27}{'baseline':>12}{'run':>12}{'change':>10}"
    for change in changes:
        before, after = ("-" if value is None else f"{value:.6g}" for value in (change.before, change.after))
        percent = "-" if math.isnan(change.percent) else f"{change.percent:+.2f}%"
        verdict = "" if change.allowed_loss is None else "  ok"
        if change.fails:
            verdict = "  FAILS: no figure" if percent == "-" else f"  FAILS: over {change.allowed_loss:g}% worse"
        yield f"{change.name:<27}{before:>12}{after:>12}{percent:>10}{verdict}"
    if baseline.record is None or run.record is None:
        yield "\nVersions and arguments are not compared, since a side has no run.json."
        return
    old, new = dict(leaves(baseline.record)), dict(leaves(run.record))
    differing = [
        key for key in sorted({*old, *new}) if old.get(key) != new.get(key) and not key.startswith(_INCIDENTAL)
    ]
    yield "\nWhat differs:" if differing else "\nVersions, arguments, device and kernels are the same."
    for key in differing:  # as JSON, which keeps a terminal from acting on the text
        yield f"  {json.dumps(key)[1:-1]}: {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}"
