"""What the classifiers of audio and of images share: labels, the loss, the scores and prediction."""

from collections import Counter
from collections.abc import Mapping, Sequence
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
from gaudi_core.common.progress import track
from gaudi_core.data.labels import class_names
from gaudi_core.data.rows import Row, Split
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import CONFUSION_NAME, PER_CLASS_NAME
from gaudi_core.training.inference import EvaluationLoader, Inference, read_outputs
from gaudi_core.training.placement import place
from gaudi_core.training.task import NO_LABEL, Batch, Examples, Task

__all__ = ["ClassificationTask", "Classifier", "adopt_labels", "label_ids", "label_names", "pad_labels"]


def _counts_from_zero(config: Any) -> bool:
    return sorted(config.id2label) == list(range(config.num_labels))


def label_names(config: Any) -> list[str]:
    """The model's classes, in the order of its head."""
    if not _counts_from_zero(config):
        raise UserError(f"The ids in the model's id2label are not 0 to {config.num_labels - 1}. Mend its config.json.")
    return [config.id2label[index] for index in range(config.num_labels)]


def adopt_labels(config: Any, training: Split) -> None:
    """A head for the same classes keeps its order."""
    labels = class_names(training)
    if not _counts_from_zero(config) or set(labels) != set(label_names(config)):
        earlier = [config.id2label[index] for index in sorted(config.id2label)]
        if len(earlier) == len(labels) and not earlier[0].startswith("LABEL_"):
            notice(f"The checkpoint's head, for {listing(earlier, 3)}, is trained on for the new classes.")
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    if config.problem_type not in (None, "single_label_classification"):  # stock pipelines would apply a sigmoid
        config.problem_type = "single_label_classification"


def _index_of(config: Any) -> dict[str, int]:
    """A name that stands twice, as some of ImageNet's do, is one class."""
    return {name: index for index, name in enumerate(label_names(config))}


def label_ids(config: Any, rows: Sequence[Row]) -> list[int]:
    """A row with no label is not scored."""
    index_of = _index_of(config)
    return [index_of.get(row.target, NO_LABEL) for row in rows]


def pad_labels(labels: NDArray[np.int64], examples: int) -> Tensor:
    """Up to `examples`, with labels that no loss counts."""
    return torch.from_numpy(np.pad(labels, (0, examples - len(labels)), constant_values=NO_LABEL))


class Classifier(nn.Module):
    """Adds the loss to a module that maps a batch's inputs to `[examples, classes]`."""

    def __init__(self, logits: nn.Module) -> None:
        super().__init__()
        self.logits = logits

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        logits = self.logits(inputs).float()
        with torch.autocast(logits.device.type, enabled=False):
            loss = functional.cross_entropy(logits, inputs["labels"], ignore_index=NO_LABEL, reduction="sum")
        return {"loss": loss, "logits": logits}


class ClassificationTask(Task):
    """For a `module` that is a `Classifier`."""

    metric_names: Sequence[str] | None = ("accuracy",)

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        names, index_of = label_names(self.model.config), _index_of(self.model.config)
        found = [index_of[names[index]] for index in outputs["logits"].argmax(dim=-1).tolist()]
        pairs = zip(batch.inputs["labels"].tolist(), found, strict=True)
        return {"confusion": Counter(pair for pair in pairs if pair[0] != NO_LABEL)}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        confusion = totals["confusion"]
        return {
            "accuracy": sum(count for (true, found), count in confusion.items() if true == found) / confusion.total()
        }

    def save_evaluation(self, folder: Path, totals: Mapping[str, Any]) -> None:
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
        """A label and a score for each row, in order."""
        place(self, runtime)
        batches, labels, results = EvaluationLoader(data, batch_size, runtime), label_names(self.model.config), {}
        for batch, outputs in track(read_outputs(batches, Inference(self.module, runtime)), "Predicting", len(batches)):
            scores, indices = outputs["logits"].softmax(dim=-1).max(dim=-1)
            for row, score, index in zip(batch.rows, scores.tolist(), indices.tolist(), strict=False):
                results[row] = {"label": labels[index], "score": round(score, 6)}
        return [results[row] for row in range(len(data))]
