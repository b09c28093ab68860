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
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.common.files import write_table
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelArguments, ProblemType
from gaudi_core.data.heads import Head
from gaudi_core.data.labels import class_names
from gaudi_core.data.problems import find_problem
from gaudi_core.data.rows import Row, Split, as_text
from gaudi_core.data.splits import Purpose
from gaudi_core.data.values import read_targets
from gaudi_core.recipes.prediction import predict_rows
from gaudi_core.recipes.scores import Scores, multi_label_scores, regression_scores
from gaudi_core.recipes.streamed_labels import follow_labels, with_model_classes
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


def _id2label(config: Any) -> Mapping[int, str]:
    """Some configs, such as PVT's, keep `num_labels` apart from the names, and may have none."""
    return config.id2label or {index: f"LABEL_{index}" for index in range(config.num_labels)}


def _counts_from_zero(names: Mapping[int, str]) -> bool:
    return sorted(names) == list(range(len(names)))


def label_names(config: Any) -> list[str]:
    """The model's classes, in the order of its head."""
    if not _counts_from_zero(names := _id2label(config)):
        raise UserError(f"The ids in the model's id2label are not 0 to {len(names) - 1}. Mend its config.json.")
    return [names[index] for index in range(len(names))]


def problem_type(config: Any) -> ProblemType:
    """The model's. As in transformers' loss, a head with one output and no stated type is a regression."""
    problem: ProblemType = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)
    return problem


def adopt_labels(config: Any, training: Split) -> None:
    """For one class to a row. `settle_labels` takes every kind."""
    _name_head(config, class_names(training), SINGLE_LABEL)


def settle_labels(config: Any, splits: Mapping[Purpose, Split], args: Any) -> dict[Purpose, Split]:
    """Read the splits' labels. With `--do_train` the config follows the training labels, and else they follow it.

    `args` are the recipe's flags. A row with bad labels gets a fault, which `scan_labelled` reports.
    """
    asked, settled = _asked_problem(args), dict[Purpose, Split]()
    if args.do_train:
        training = _with_given_classes(splits["train"], args)
        if isinstance(training.rows, Head) and len(training.rows) == args.shuffle_buffer and asked != REGRESSION:
            training = with_model_classes(training, list(_id2label(config).values()))
        problem = asked or find_problem(training)
        settled["train"], names = read_targets(training, problem, args)
        _announce(problem, names, settled["train"], is_found=asked is None)
        _name_head(config, names, problem)
        if isinstance(training.rows, Head):
            settled["train"] = follow_labels(training, settled["train"], problem, names, args)
    elif asked and asked != problem_type(config):
        if config.problem_type or asked == SINGLE_LABEL:
            raise UserError(
                f"The model is for {problem_type(config)}, and the flags ask for {asked}. "
                "Leave out --problem_type and --label_separator, or add --do_train."
            )
        config.problem_type = asked
    if args.class_names and not args.do_train:
        notice("--class_names has no effect without --do_train: the classes are the model's.")
    return {
        purpose: settled.get(purpose) or read_targets(split, problem_type(config), args, label_names(config))[0]
        for purpose, split in splits.items()
    }


def _with_given_classes(split: Split, args: LabelArguments) -> Split:
    if not args.class_names:
        return split
    if any(row.cells and row.cells.form == "columns" for row in split.rows):
        raise UserError("The data has a column for each label. Remove --class_names, and choose with --label_columns.")
    return replace(split, class_names=list(map(as_text, args.class_names)))


def _asked_problem(args: LabelArguments) -> ProblemType | None:
    return MULTI_LABEL if args.label_separator else args.problem_type


def _announce(problem: ProblemType, names: Sequence[str], split: Split, is_found: bool) -> None:
    values = [row.values for row in split.rows if row.values is not None]
    origin = " That follows from the training labels, and --problem_type sets another kind." * is_found
    if problem == REGRESSION:
        notice(f"This is a regression of {listing(names, 5)}.{origin}")
    elif problem == MULTI_LABEL:
        most = max(map(len, values), default=0)
        notice(f"This is multi-label classification, with up to {most} of {listing(names, 5)} in a row.{origin}")


def _name_head(config: Any, labels: Sequence[str], problem: ProblemType) -> None:
    """A head for the same classes keeps its order."""
    if not _counts_from_zero(names := _id2label(config)) or set(labels) != set(names.values()):
        earlier = [names[index] for index in sorted(names)]
        if len(earlier) == len(labels) and not earlier[0].startswith("LABEL_"):
            notice(f"The checkpoint's head, for {listing(earlier, 3)}, is trained on for the new classes.")
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    config.num_labels = len(_id2label(config))
    if config.problem_type not in (None, problem):
        notice(f"The checkpoint is for {config.problem_type}, and is now trained for {problem} (--problem_type).")
    config.problem_type = problem  # by which stock pipelines choose a softmax, a sigmoid or neither


def _index_of(config: Any) -> dict[str, int]:
    """A name that stands twice, as some of ImageNet's do, is one class."""
    return {name: index for index, name in enumerate(label_names(config))}


def label_ids(config: Any, rows: Sequence[Row]) -> list[int]:
    """A row with no label is not scored."""
    index_of = _index_of(config)
    return [index_of.get(row.target, NO_LABEL) for row in rows]


def label_targets(config: Any, rows: Sequence[Row]) -> NDArray[Any]:
    """For one class to a row `label_ids` as int64, and else `[rows, outputs]` of float32."""
    if problem_type(config) == SINGLE_LABEL:
        return np.array(label_ids(config, rows), np.int64)
    names, index_of = label_names(config), _index_of(config)
    targets = np.zeros((len(rows), len(names)), np.float32)
    for at, row in enumerate(rows):
        for name, value in row.values or ():
            targets[at, index_of[name]] = value
    return targets if len(index_of) == len(names) else targets[:, [index_of[name] for name in names]]


def label_inputs(targets: NDArray[Any], examples: int) -> dict[str, Tensor]:
    """A batch's targets for `Classifier`, padded to `examples` with rows that weigh nothing.

    For one class to a row they may also be `[rows, classes]` of probabilities, as mixup makes them.
    """
    if targets.ndim == 1:
        return {"labels": pad_labels(targets, examples)}
    padded = np.pad(targets.astype(np.float32), ((0, examples - len(targets)), (0, 0)))
    return {"labels": torch.from_numpy(padded), "is_labelled": torch.from_numpy(np.arange(examples) < len(targets))}


def pad_labels(labels: NDArray[np.int64], examples: int) -> Tensor:
    """Up to `examples`, with labels that no loss counts."""
    return torch.from_numpy(np.pad(labels, (0, examples - len(labels)), constant_values=NO_LABEL))


class Classifier(nn.Module):
    """Adds the loss to a module that maps a batch's inputs to `[examples, classes]`.

    It is transformers' loss for the `problem_type` of `config`, summed over the rows. The inputs hold `label_inputs`.
    """

    def __init__(self, logits: nn.Module, config: Any = None) -> None:
        super().__init__()
        self.logits = logits
        self._problem = SINGLE_LABEL if config is None else problem_type(config)

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        logits, labels = self.logits(inputs).float(), inputs["labels"]
        with torch.autocast(logits.device.type, enabled=False):
            if labels.is_floating_point():
                counts = inputs["is_labelled"].unsqueeze(-1)
                # The logits too, so that whatever a spare row holds gives no gradient.
                loss = torch.where(counts, self._terms(torch.where(counts, logits, 0.0), labels.float()), 0.0).sum()
            else:
                loss = functional.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum")
        return {"loss": loss, "logits": logits}

    def _terms(self, logits: Tensor, targets: Tensor) -> Tensor:
        """`[examples, outputs]`, which add up to each row's loss."""
        if self._problem == SINGLE_LABEL:
            return -targets * logits.log_softmax(dim=-1)
        loss = functional.mse_loss if self._problem == REGRESSION else functional.binary_cross_entropy_with_logits
        return loss(logits, targets, reduction="none") / logits.shape[-1]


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
        names, index_of = label_names(self.model.config), _index_of(self.model.config)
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

    def predict(
        self, data: Examples, batch_size: int, runtime: Runtime, top_k: int | None = None
    ) -> list[dict[str, Any]]:
        """For each row, in order: a label and its score, the labels that apply and all scores, or the values."""
        return predict_rows(self, data, batch_size, runtime, label_names(self.model.config), self._problem, top_k)
