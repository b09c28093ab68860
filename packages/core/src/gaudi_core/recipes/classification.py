"""What the classifiers of audio and of images share: labels, the loss, the scores and prediction.

A recipe takes every kind of label, one class, several labels or scores, in six steps:

1. Its flags include `LabelArguments`, and its `Layout` has `labels=args`.
2. `splits = settle_labels(config, splits, args)`, before the model is loaded and before rows are held out.
3. Its examples keep `label_targets(config, rows)`, and their fingerprint covers it.
4. A batch's inputs include `label_inputs(targets[rows], examples)`.
5. Its module is `Classifier(logits, config)`, and its task a `ClassificationTask`.
6. Once the task has its data, and before it is placed, it calls `task.weigh_classes(args)`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gaudi_core.common.errors import listing
from gaudi_core.common.files import write_json
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ProblemType
from gaudi_core.recipes.balance import balanced_weights, count_classes, is_uneven, note_unseen, say_counts, with_weights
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
from gaudi_core.recipes.mistakes import (
    Answer,
    multi_label_answer,
    regression_answer,
    worst_first,
    write_answers,
    write_confusion,
    write_per_class,
)
from gaudi_core.recipes.prediction import predict_rows
from gaudi_core.recipes.scores import Scores, multi_label_scores, regression_scores, single_label_scores
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import THUMBNAILS_NAME
from gaudi_core.training.stepcheck import Trial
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
    SINGLE_LABEL: ("accuracy", "macro_f1", "balanced_accuracy"),
    MULTI_LABEL: ("f1", "macro_f1", "map"),
    REGRESSION: ("mse", "pearson", "spearman"),
}
_MOST_THUMBNAILS = 24


class ClassificationTask(Task):
    """For a `module` that is a `Classifier`. Its examples may have their `rows`, and a `thumbnail` for an index."""

    settings_if_unsaid: Mapping[str, Any] = {"--class_weights": "none"}
    _class_weights = "none"
    _suggests_weights = False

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

    @cached_property
    def _names(self) -> list[str]:
        """Found once, as a head may have many thousands."""
        return label_names(self.model.config)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return class_ids(self.model.config)

    def weigh_classes(self, args: Any) -> None:
        """Before training, say how many rows each class has, and follow `--class_weights`."""
        training: Any = self.train_data
        evaluation: Any = self.eval_data
        if training is None or self._problem == REGRESSION:
            return
        counts = count_classes(training.rows, self._names)
        say_counts("The stream's first rows" if args.streaming else "Training rows", counts)
        if evaluation is not None:
            say_counts("Evaluation rows", count_classes(evaluation.rows, self._names))
        self._class_weights = args.class_weights
        if args.class_weights == "balanced":
            self.module.class_weights = balanced_weights(counts, self._names)
        else:
            self._suggests_weights = self._problem == SINGLE_LABEL and not args.streaming and is_uneven(counts)

    def with_own_loss(self, trial: Trial) -> Trial:
        """The recipe in miniature, with class weights if this task has them."""
        return trial if self._class_weights == "none" else with_weights(trial)

    def settings(self) -> dict[str, Any]:
        return {"--class_weights": self._class_weights}  # the weights follow from the data, which is compared too

    def preview(self, data: Any) -> Sequence[tuple[str, str]]:
        """`data` has its `rows`, and `describe` for what the model gets of one."""
        names, first = self._names, data.rows[0]
        counts = count_classes(data.rows, names)
        labels = names if self._problem == REGRESSION else [f"{name} ({counts[name]:,})" for name in names]
        target = (
            first.target if first.values is None else ", ".join(f"{name} = {each:g}" for name, each in first.values)
        )
        return [
            ("Labels", listing(labels, 20)),
            ("Example", f"{first.file}: {data.describe(0)}"),
            ("Its label", target),
        ]

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        labels, logits = (each[: len(batch.rows)] for each in (batch.inputs["labels"], outputs["logits"]))
        if self._problem != SINGLE_LABEL:  # ranks and average precision need every row
            return {"rows": list(batch.rows), "targets": [labels.numpy().copy()], "logits": [logits.numpy().copy()]}
        names, confusion, answers = self._names, Counter[tuple[int, int]](), []
        found, confidences = logits.argmax(dim=-1).tolist(), logits.softmax(dim=-1).amax(dim=-1).tolist()
        for row, true, output, confidence in zip(batch.rows, labels.tolist(), found, confidences, strict=True):
            if true != NO_LABEL:
                confusion[true, self._ids[names[output]]] += 1
                answers.append(Answer(row, names[true], names[output], round(confidence, 6)))
        return {"confusion": confusion, "answers": answers}

    def _scores(self, totals: Mapping[str, Any]) -> Scores:
        if self._problem == SINGLE_LABEL:
            return single_label_scores(totals["confusion"], len(self._names))
        targets, logits = (np.concatenate(totals[name]).astype(np.float64) for name in ("targets", "logits"))
        return (regression_scores if self._problem == REGRESSION else multi_label_scores)(targets, logits)

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return self._scores(totals).overall

    def save_evaluation(self, folder: Path, totals: Mapping[str, Any]) -> None:
        """`totals` are of `eval_data`."""
        classes = list(zip(self._names, self._scores(totals).outputs, strict=True))
        if self._problem != REGRESSION:
            note_unseen({name: classes[at][1] for name, at in self._ids.items()}, self._suggests_weights)
        if self._problem == SINGLE_LABEL:
            classes = [(name, each) for name, each in classes if each["rows"] or each["predicted"]]
            write_confusion(folder, totals["confusion"], self._names)
        write_per_class(folder, classes)
        if rows := getattr(self.eval_data, "rows", None):
            answers = worst_first(self._answers(totals))
            measure = "error" if self._problem == REGRESSION else "confidence"
            write_answers(folder, answers, [row.file for row in rows], measure)
            if thumbnail := getattr(self.eval_data, "thumbnail", None):
                worst = [each for each in answers[:_MOST_THUMBNAILS] if each.is_mistake]
                write_json(folder / THUMBNAILS_NAME, {at: thumbnail(each.row) for at, each in enumerate(worst)})

    def _answers(self, totals: Mapping[str, Any]) -> Iterable[Answer]:
        if self._problem == SINGLE_LABEL:
            answers: list[Answer] = totals.get("answers", [])  # a subclass may count only the confusion
            return answers
        answer = regression_answer if self._problem == REGRESSION else partial(multi_label_answer, names=self._names)
        return map(answer, totals["rows"], chain(*totals["targets"]), chain(*totals["logits"]))

    def predict(
        self, data: Examples, batch_size: int, runtime: Runtime, top_k: int | None = None
    ) -> list[dict[str, Any]]:
        """For each row, in order: a label and its score, the labels that apply and all scores, or the values."""
        return predict_rows(self, data, batch_size, runtime, label_names(self.model.config), self._problem, top_k)
