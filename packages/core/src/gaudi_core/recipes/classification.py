"""What the classifiers of audio and of images share: labels, the loss, the scores and prediction.

A recipe takes every kind of label, one class, several labels or scores, in five steps:

1. Its flags include `LabelArguments`, and its `Layout` has `labels=args`.
2. `splits = settle_labels(config, splits, args)`, before the model is loaded and before rows are held out.
3. Its examples keep `label_targets(config, rows)`, and their fingerprint covers it.
4. A batch's inputs include `label_inputs(targets[rows], examples)`.
5. Its module is `Classifier(logits, config)`, and its task a `ClassificationTask`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gaudi_core.common.errors import listing
from gaudi_core.common.files import write_table
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ProblemType
from gaudi_core.recipes.classifier import Classifier, label_inputs, pad_labels
from gaudi_core.recipes.labelling import (
    adopt_labels,
    class_ids,
    label_ids,
    label_names,
    label_targets,
    problem_type,
    settle_labels,
)
from gaudi_core.recipes.prediction import predict_rows
from gaudi_core.recipes.scores import Scores, multi_label_scores, regression_scores
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import CONFUSION_NAME, PER_CLASS_NAME
from gaudi_core.training.task import NO_LABEL, Batch, Examples, Task

__all__ = [
    "ClassificationTask",
    "Classifier",
    "adopt_labels",
    "label_ids",
    "label_inputs",
    "label_names",
    "label_targets",
    "pad_labels",
    "problem_type",
    "settle_labels",
]

_METRICS = {
    SINGLE_LABEL: ("accuracy",),
    MULTI_LABEL: ("f1", "macro_f1", "map"),
    REGRESSION: ("mse", "pearson", "spearman"),
}


class ClassificationTask(Task):
    """For a `module` that is a `Classifier`."""

    @property
    def metric_names(self) -> Sequence[str] | None:
        names: Sequence[str] | None = vars(self).get("_metric_names", _METRICS[self._problem])
        return names

    @metric_names.setter
    def metric_names(self, names: Sequence[str] | None) -> None:
        self._metric_names = names

    @property
    def _problem(self) -> ProblemType:
        return problem_type(self.model.config)

    def preview(self, data: Any) -> Sequence[tuple[str, str]]:
        """`data` has its `rows`, and `describe` for what the model gets of one."""
        names, first = label_names(self.model.config), data.rows[0]
        counts = Counter(name for row in data.rows for name, value in row.values or [(row.target, 1)] if value)
        labels = names if self._problem == REGRESSION else [f"{name} ({counts[name]:,})" for name in names]
        target = (
            first.target if first.values is None else ", ".join(f"{name} = {each:g}" for name, each in first.values)
        )
        return [
            ("Labels", listing(labels, 20)),
            ("Example", f"{first.file}: {data.describe(0)}"),
            ("Its label", target),
        ]

    def _scores(self, totals: Mapping[str, Any]) -> Scores:
        targets, logits = (np.concatenate(totals[name]).astype(np.float64) for name in ("targets", "logits"))
        return (regression_scores if self._problem == REGRESSION else multi_label_scores)(targets, logits)

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        if self._problem != SINGLE_LABEL:  # ranks and average precision need every row
            kept = {"targets": batch.inputs["labels"], "logits": outputs["logits"]}
            return {name: [each[: len(batch.rows)].numpy().copy()] for name, each in kept.items()}
        names, index_of = label_names(self.model.config), class_ids(self.model.config)
        found = [index_of[names[index]] for index in outputs["logits"].argmax(dim=-1).tolist()]
        pairs = zip(batch.inputs["labels"].tolist(), found, strict=True)
        return {"confusion": Counter(pair for pair in pairs if pair[0] != NO_LABEL)}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        if self._problem != SINGLE_LABEL:
            return self._scores(totals).overall
        confusion = totals["confusion"]
        return {
            "accuracy": sum(count for (true, found), count in confusion.items() if true == found) / confusion.total()
        }

    def save_evaluation(self, folder: Path, totals: Mapping[str, Any]) -> None:
        if self._problem == SINGLE_LABEL:
            self._save_confusion(folder, totals)
            return
        outputs = self._scores(totals).outputs
        cells = (["" if math.isnan(value) else round(value, 4) for value in each.values()] for each in outputs)
        rows = ([name, *each] for name, each in zip(label_names(self.model.config), cells, strict=True))
        write_table(folder / PER_CLASS_NAME, ["label", *outputs[0]], rows)

    def _save_confusion(self, folder: Path, totals: Mapping[str, Any]) -> None:
        """Only of the classes that occur, as a head may have thousands."""
        confusion, names = totals["confusion"], label_names(self.model.config)
        classes = sorted({index for pair in confusion for index in pair})
        matrix = {true: [confusion[true, found] for found in classes] for true in classes}
        columns = ["label \\ prediction", *(names[found] for found in classes)]
        write_table(folder / CONFUSION_NAME, columns, ([names[true], *counts] for true, counts in matrix.items()))
        scores = [(names[true], sum(counts), confusion[true, true]) for true, counts in matrix.items()]
        rows = ((name, count, right, round(right / count, 4)) for name, count, right in scores if count)
        write_table(folder / PER_CLASS_NAME, ["label", "rows", "correct", "accuracy"], rows)

    def predict(self, data: Examples, batch_size: int, runtime: Runtime) -> list[dict[str, Any]]:
        """For each row, in order: a label and its score, the labels that apply and all scores, or the values."""
        return predict_rows(self, data, batch_size, runtime, label_names(self.model.config), self._problem)
