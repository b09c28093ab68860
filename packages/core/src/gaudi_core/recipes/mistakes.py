"""A classifier's tables: each row's prediction, worst first, and which classes it confuses."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gaudi_core.common.errors import listing
from gaudi_core.common.files import write_table
from gaudi_core.recipes.scores import Array, Confusion
from gaudi_core.storage.output import CONFUSION_NAME, CONFUSION_PAIRS_NAME, PER_CLASS_NAME, PREDICTIONS_NAME

_MOST_CLASSES_IN_A_MATRIX = 100
_MOST_LABELS_IN_A_CELL = 20  # an untrained head claims half of its labels for every row
_SEPARATOR = ";"


class Answer(NamedTuple):
    """What the model says of an evaluation row."""

    row: int
    label: str | float
    prediction: str | float
    measure: float
    """Its confidence, or a regression's error."""

    @property
    def is_mistake(self) -> bool:
        return self.label != self.prediction


def multi_label_answer(row: int, targets: Array, logits: Array, names: Sequence[str]) -> Answer:
    """The confidence is of the label that it gets worst: the surest wrong one, or else the least sure."""
    is_true = targets >= 0.5
    chosen = (np.flatnonzero(each).tolist() for each in (is_true, logits > 0))
    true, found = ([*dict.fromkeys(names[at] for at in each)] for each in chosen)
    prediction = listing(found, max(_MOST_LABELS_IN_A_CELL, len(true)), _SEPARATOR)
    margin = abs(np.where(is_true, logits, -logits).min())
    return Answer(row, _SEPARATOR.join(true), prediction, round(1 / (1 + math.exp(-margin)), 6))


def regression_answer(row: int, targets: Array, logits: Array) -> Answer:
    """The error is the mean absolute one over the outputs."""

    def cell(values: Sequence[float]) -> str | float:
        texts = [f"{value:.7g}" for value in values]
        return float(texts[0]) if len(texts) == 1 else _SEPARATOR.join(texts)

    return Answer(row, cell(targets.tolist()), cell(logits.tolist()), float(f"{np.abs(targets - logits).mean():.6g}"))


def worst_first(answers: Iterable[Answer]) -> list[Answer]:
    """The mistakes from the largest measure down, and then the right rows from the least sure up."""

    def rank(each: Answer) -> tuple[bool, float, int]:
        measure = math.inf if math.isnan(each.measure) else each.measure  # NaN would undo the order of the others
        return not each.is_mistake, -measure if each.is_mistake else measure, each.row

    return sorted(answers, key=rank)


def write_answers(folder: Path, answers: Iterable[Answer], files: Sequence[str], measure: str) -> None:
    rows = ((files[each.row], *each[1:]) for each in answers)
    write_table(folder / PREDICTIONS_NAME, ["file", "label", "prediction", measure], rows)


def write_per_class(folder: Path, classes: Sequence[tuple[str, Mapping[str, float]]]) -> None:
    """A score that is not defined is an empty cell."""
    rows = (
        [name, *("" if math.isnan(each) else round(each, 4) for each in scores.values())] for name, scores in classes
    )
    write_table(folder / PER_CLASS_NAME, ["label", *classes[0][1]], rows)


def write_confusion(folder: Path, confusion: Confusion, names: Sequence[str]) -> None:
    """Of the classes that occur. For many, a matrix would be all but empty, and larger than the data."""
    classes = sorted({index for pair in confusion for index in pair})
    is_matrix = len(classes) <= _MOST_CLASSES_IN_A_MATRIX
    if is_matrix:
        matrix = ([names[true], *(confusion.get((true, found), 0) for found in classes)] for true in classes)
        write_table(folder / CONFUSION_NAME, ["label \\ prediction", *(names[found] for found in classes)], matrix)
    else:
        pairs = sorted(confusion, key=lambda pair: (pair[0] == pair[1], -confusion[pair], pair))
        rows = ((names[true], names[found], confusion[true, found]) for true, found in pairs)
        write_table(folder / CONFUSION_PAIRS_NAME, ["label", "prediction", "rows"], rows)
    (folder / (CONFUSION_PAIRS_NAME if is_matrix else CONFUSION_NAME)).unlink(missing_ok=True)  # of an earlier one
