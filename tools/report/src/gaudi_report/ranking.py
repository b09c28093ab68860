"""Runs in the order of their quality, and what must be said for that order to be fair."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gaudi_report import metrics
from gaudi_report.runs import ReportError, Run
from gaudi_report.tables import read_rows

INCIDENTAL = ("output_dir", "overwrite_output_dir", "logging_dir", "run_name", "config")
# A later command may add the test scores, so that only test_data.json tells what they are of.
_OF_THE_TEST = ("do_predict", "test_dir", "test_file", "test_split_name")
_SHAPE_A_LOSS = (
    *("beta", "block_size", "chat_template", "ctc_loss_reduction", "dataset_concatenation", "label_smoothing_factor"),
    *("max_seq_length", "packing", "tokenizer_name", "train_on_inputs"),
)


class Criterion(NamedTuple):
    metric: str
    higher_is_better: bool
    origin: str

    def __str__(self) -> str:
        return f"{self.metric}, {'highest' if self.higher_is_better else 'lowest'} first ({self.origin})"

    def of(self, run: Run) -> float:
        """Less is better. NaN for a run that has no such figure."""
        return run.results.get(self.metric, math.nan) * (-1 if self.higher_is_better else 1)


class Group(NamedTuple):
    title: str
    """Empty where all runs are in one group."""
    places: dict[str, int | None]
    """By name, the best first. Equal runs share a place."""


@dataclass(frozen=True)
class Ranking:
    runs: Mapping[str, Run]
    criterion: Criterion

    def groups(self) -> list[Group]:
        """Only runs that were scored on the same data are ranked against each other."""
        values = {name: self.criterion.of(run) for name, run in self.runs.items()}
        scored = sorted((name for name in values if not math.isnan(values[name])), key=values.__getitem__)
        sets = by_data({name: self.runs[name] for name in scored}, metrics.split_of(self.criterion.metric))
        groups = []
        for data, names in sets.items():
            places = {name: 1 + sum(values[other] < values[name] for other in names) for name in names}
            groups.append(Group(f"Scored on {data}" * (len(sets) > 1), dict(places)))
        if others := [name for name in values if name not in scored]:
            groups.append(Group(f"Not ranked, for lack of {self.criterion.metric}", dict.fromkeys(others)))
        return groups

    def columns(self) -> list[str]:
        """The metric that ranks, then the other validation scores, and its twin of the test set."""
        metric, names = self.criterion.metric, _scores(self.runs)
        twins = [name for name in names if metrics.bare(name) == metrics.bare(metric)]
        plain = [name for name in names if metrics.split_of(name) == "eval"]
        return list(
            dict.fromkeys([metric, *(name for name in plain if not name.endswith(("chosen", "rejected"))), *twins])
        )

    def arguments(self) -> dict[str, dict[str, str]]:
        """Each run's values of those that differ. One that an older run does not know is no difference."""
        given = {name: run.arguments for name, run in self.runs.items()}
        hidden = INCIDENTAL + _OF_THE_TEST
        first = {key: value for each in given.values() for key, value in each.items() if key not in hidden}
        keys = sorted(key for key in first if any(each.get(key, first[key]) != first[key] for each in given.values()))
        return {name: {key: as_text(each[key]) for key in keys if key in each} for name, each in given.items()}

    def cautions(self) -> Iterator[str]:
        yield from self._data_cautions("eval", "validation")
        yield from self._data_cautions("test", "test")
        metric = metrics.bare(self.criterion.metric)
        if metric in ("loss", "perplexity") or metric.startswith("rewards/"):
            # Another model may have another tokenizer, and is another reference for DPO.
            shaping = _SHAPE_A_LOSS + ("model_name_or_path",) * (metric != "loss" or "perplexity" in _scores(self.runs))
            if keys := sorted({key for each in self.arguments().values() for key in each if key in shaping}):
                yield f"The runs differ in {', '.join(keys)}, which can change what {self.criterion.metric} measures."

    def _data_cautions(self, split: str, word: str) -> Iterator[str]:
        runs = {
            name: run for name, run in self.runs.items() if split in map(metrics.split_of, metrics.scores(run.results))
        }
        if len(runs) < 2:
            return
        unknown = [name for name, run in runs.items() if not run.data(split)]
        if len(sets := by_data(runs, split)) > 1:
            each = "; ".join(f"{', '.join(names)} on {data}" for data, names in sets.items())
            yield f"The {word} scores are of different data, and cannot be compared: {each}."
        elif len({_references(run, split) for run in runs.values() if f"{split}_wer" in run.results} - {()}) > 1:
            yield (
                f"The runs' {word} transcripts differ, perhaps only in case or punctuation, "
                f"so their error rates may not be comparable. See the references in {split}_predictions.csv."
            )
        if len(sets) == 1 and unknown:
            yield f"The {word} data is not recorded for {', '.join(unknown)}, and is taken to be the same."
            if len(rows := {run.results.get(f"{split}_samples") for run in runs.values()} - {None}) > 1:
                counts = " and ".join(sorted(map(str, rows)))
                yield f"The runs were scored on {counts} {word} rows, so their scores may not be comparable."
        for name in unknown:
            if split == "eval" and runs[name].beside("eval_run.json"):
                yield f"{name} was evaluated again after training, perhaps on other data: see its eval_run.json."


def _references(run: Run, split: str) -> tuple[str, ...]:
    """As they were scored. A CTC model's have lost the characters that it cannot write."""
    try:
        rows = read_rows(run.beside(f"{split}_predictions.csv"), "reference")
        return tuple(sorted(row["reference"] for row in rows))
    except ReportError:  # no reason to fail a comparison
        return ()


def rank(runs: Mapping[str, Run], asked: str | None) -> Ranking:
    """By the metric that is `asked` for, else by the runs' own, else by the task's main one."""
    known = _scores(runs)
    own = {metrics.full_name(str(run.arguments.get("metric_for_best_model") or "loss")) for run in runs.values()}
    if asked is not None:
        metric, origin = metrics.full_name(asked), "--metric"
        if metric not in known:
            choice = f"Choose one of {', '.join(known)}." if known else "Evaluate them with --do_eval."
            raise ReportError(f"--metric {asked} is not a score of these runs. {choice}")
    elif len(own) == 1 and (metric := min(own)) in known and _is_chosen(metric, runs):
        origin = "the runs' --metric_for_best_model"
    else:
        main = [name for name in metrics.MAIN if name in known]
        metric = max(main, key=lambda name: sum(name in run.results for run in runs.values()), default="eval_loss")
        origin = "the default, which --metric changes"
    higher = metrics.higher_is_better(metric)
    is_own = set(map(metrics.bare, own)) == {metrics.bare(metric)}
    if is_own and all(run.arguments.get("greater_is_better") is (not higher) for run in runs.values()):
        higher = not higher
    return Ranking(runs, Criterion(metric, higher, origin))


def _is_chosen(metric: str, runs: Mapping[str, Run]) -> bool:
    """The loss is the default, and so a choice only where it was typed. No test score is ever one."""
    is_typed = all("metric_for_best_model" in run.given for run in runs.values())
    return metrics.split_of(metric) == "eval" and (metric != "eval_loss" or is_typed)


def by_data(runs: Mapping[str, Run], split: str) -> dict[str, list[str]]:
    """The runs' names by what they were scored on, the most first. Unrecorded data counts as the only recorded one."""
    found = {name: run.data(split) for name, run in runs.items()}
    known = {data.fingerprint: str(data) for data in found.values() if data}
    unknown = next(iter(known.values())) if len(known) == 1 else "data that is not recorded"
    sets: dict[str, list[str]] = {}
    for name, data in found.items():
        sets.setdefault(known[data.fingerprint] if data else unknown, []).append(name)
    return dict(sorted(sets.items(), key=lambda each: -len(each[1])))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _scores(runs: Mapping[str, Run]) -> list[str]:
    return metrics.scores(name for run in runs.values() for name in run.results)
