"""What a classifier says of rows that have no label."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gaudi_core.common.console import notice
from gaudi_core.common.progress import track
from gaudi_core.config.labels import REGRESSION, SINGLE_LABEL, ProblemType
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import EvaluationLoader, Inference, read_outputs
from gaudi_core.training.placement import place
from gaudi_core.training.task import Examples, Task


def predict_rows(
    task: Task,
    data: Examples,
    batch_size: int,
    runtime: Runtime,
    labels: Sequence[str],
    problem: ProblemType,
    top_k: int | None,
) -> list[dict[str, Any]]:
    if top_k and problem == REGRESSION:
        notice("--top_k has no effect on a regression, which has no labels to rank.")
    place(task, runtime)
    batches, results = EvaluationLoader(data, batch_size, runtime), {}
    for batch, outputs in track(read_outputs(batches, Inference(task.module, runtime)), "Predicting", len(batches)):
        for row, logits in zip(batch.rows, outputs["logits"], strict=False):
            results[row] = _prediction(logits, labels, problem, top_k)
    return [results[row] for row in range(len(data))]


def _prediction(logits: Tensor, labels: Sequence[str], problem: ProblemType, top_k: int | None) -> dict[str, Any]:
    if problem == SINGLE_LABEL:
        shares = logits.softmax(dim=-1)
        score, index = shares.max(dim=-1)
        best = {"label": labels[int(index)], "score": round(float(score), 6)}
        return best | {"scores": _ranked(shares, labels, top_k)} if top_k else best
    if problem == REGRESSION:
        values = [float(f"{value:.7g}") for value in logits.tolist()]
        return {"value": values[0]} if len(values) == 1 else {"values": dict(zip(labels, values, strict=True))}
    shares = logits.sigmoid()
    return {"labels": list(_ranked(shares, labels, above=0.5)), "scores": _ranked(shares, labels, top_k)}


def _ranked(
    shares: Tensor, labels: Sequence[str], most: int | None = None, above: float | None = None
) -> dict[str, float]:
    """The likeliest first. A name that several outputs have gets the highest of their scores."""
    scores: dict[str, float] = {}
    ordered, indices = shares.sort(descending=True, stable=True)
    for score, index in zip(ordered.tolist(), indices.tolist(), strict=True):
        if len(scores) == most:
            break
        if above is None or score > above:
            scores.setdefault(labels[index], round(score, 6))
    return scores
