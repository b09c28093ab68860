"""What a classifier says of rows that have no label."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gaudi_core.common.progress import track
from gaudi_core.config.labels import REGRESSION, SINGLE_LABEL, ProblemType
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import EvaluationLoader, Inference, read_outputs
from gaudi_core.training.placement import place
from gaudi_core.training.task import Examples, Task


def predict_rows(
    task: Task, data: Examples, batch_size: int, runtime: Runtime, labels: Sequence[str], problem: ProblemType
) -> list[dict[str, Any]]:
    place(task, runtime)
    batches, results = EvaluationLoader(data, batch_size, runtime), {}
    for batch, outputs in track(read_outputs(batches, Inference(task.module, runtime)), "Predicting", len(batches)):
        for row, logits in zip(batch.rows, outputs["logits"], strict=False):
            results[row] = _prediction(logits, labels, problem)
    return [results[row] for row in range(len(data))]


def _prediction(logits: Tensor, labels: Sequence[str], problem: ProblemType) -> dict[str, Any]:
    if problem == SINGLE_LABEL:
        score, index = logits.softmax(dim=-1).max(dim=-1)
        return {"label": labels[int(index)], "score": round(float(score), 6)}
    if problem == REGRESSION:
        values = [float(f"{value:.7g}") for value in logits.tolist()]
        return {"value": values[0]} if len(values) == 1 else {"values": dict(zip(labels, values, strict=True))}
    scores: dict[str, float] = {}
    for score, label in sorted(zip(logits.sigmoid().tolist(), labels, strict=True), key=lambda pair: -pair[0]):
        scores.setdefault(label, score)
    applying = [label for label, score in scores.items() if score > 0.5]
    return {"labels": applying, "scores": {label: round(score, 6) for label, score in scores.items()}}
