"""A classifier's scores: from a confusion for one class to a row, else from `[rows, outputs]` of truths and logits."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Confusion = Mapping[tuple[int, int], int]
"""The rows of each pair of a true and a predicted class that occurs."""


class Scores(NamedTuple):
    overall: dict[str, float]
    outputs: list[dict[str, float]]


def single_label_scores(confusion: Confusion, classes: int) -> Scores:
    """As in scikit-learn, macro F1 is over the classes that are true or predicted, and recall over the true ones."""
    present, claimed = Counter[int](), Counter[int]()
    for (true, found), rows in confusion.items():
        present[true] += rows
        claimed[found] += rows
    outputs = [
        {
            "rows": present[at],
            "correct": right,
            "accuracy": _ratio(right, present[at]),
            "predicted": claimed[at],
            "precision": _ratio(right, claimed[at]),
            "f1": _ratio(2 * right, present[at] + claimed[at]),
        }
        for at, right in enumerate(confusion.get((at, at), 0) for at in range(classes))
    ]
    overall = {
        "accuracy": _ratio(sum(each["correct"] for each in outputs), present.total()),
        "macro_f1": _mean(each["f1"] for each in outputs),
        "balanced_accuracy": _mean(each["accuracy"] for each in outputs),
    }
    return Scores(overall, outputs)


def multi_label_scores(targets: Array, logits: Array) -> Scores:
    """A label counts from a probability of a half. The means are over the labels for which a score is defined."""
    true, found = targets >= 0.5, logits > 0
    right, present, claimed = (each.sum(axis=0).tolist() for each in (true & found, true, found))
    outputs = [
        {
            "rows": present[at],
            "precision": _ratio(right[at], claimed[at]),
            "recall": _ratio(right[at], present[at]),
            "f1": _ratio(2 * right[at], present[at] + claimed[at]),
            "average_precision": _average_precision(true[:, at], logits[:, at]),
            "predicted": claimed[at],
        }
        for at in range(true.shape[1])
    ]
    overall = {
        "f1": _ratio(2 * sum(right), sum(present) + sum(claimed)),
        "macro_f1": _mean(each["f1"] for each in outputs),
        "map": _mean(each["average_precision"] for each in outputs),
    }
    return Scores(overall, outputs)


def regression_scores(targets: Array, logits: Array) -> Scores:
    outputs = [
        {
            "mse": float(np.mean((true - found) ** 2)),
            "pearson": _correlation(true, found),
            "spearman": _correlation(_ranks(true), _ranks(found)) if np.isfinite(found).all() else math.nan,
        }
        for true, found in zip(targets.T, logits.T, strict=True)
    ]
    correlations = {name: _mean(each[name] for each in outputs) for name in ("pearson", "spearman")}
    return Scores({"mse": float(np.mean((targets - logits) ** 2))} | correlations, outputs)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def _mean(values: Iterable[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return _ratio(sum(defined), len(defined))


def _average_precision(true: NDArray[np.bool_], logits: Array) -> float:
    """Rows with equal logits pass the threshold together, so that their order is of no account."""
    _, level, rows = np.unique(-logits, return_inverse=True, return_counts=True)
    hits = np.bincount(level, weights=true)
    return _ratio(float(hits @ (hits.cumsum() / rows.cumsum())), int(true.sum()))


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, level, rows = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (rows.cumsum() - (rows - 1) / 2)[level]
    return ranks


def _correlation(first: Array, second: Array) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) > 0 and np.ptp(second) > 0 else math.nan
