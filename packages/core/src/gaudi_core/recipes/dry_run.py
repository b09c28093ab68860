"""`--dry_run`: the recipe goes its usual way with an empty model, and then says what it would do."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gaudi_core.data.rows import Fault
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.doubts import doubt_settings
from gaudi_core.training.row_stream import RowUpdates
from gaudi_core.training.task import Batch, Examples, Task
from gaudi_core.training.updates import PlannedUpdates, shapes_for_training

_SAMPLED_UPDATES = 32
_MOST_CHARACTERS = 600


def describe_plan(
    task: Task,
    args: Any,
    runtime: Runtime,
    checkpoint: Path | None,
    skipped: Sequence[Fault],
    stream: RowUpdates | None = None,
) -> None:
    """On standard output, as it is the command's result."""
    ranks, data = runtime.planned_world.size, task.train_data or task.eval_data or task.test_data
    assert data is not None
    splits = {"to train on": task.train_data, "to evaluate on": task.eval_data, "to test on": task.test_data}
    counts = {what: len(rows) for what, rows in splits.items() if rows is not None} | {"left out": len(skipped)}
    streamed = [("Stream", "the rows, faults, labels and shapes are those of its first window")] * bool(stream)
    lines = [
        ("Device", f"{f'{ranks} x ' * (ranks > 1)}{runtime.device_name()}, in {runtime.precision}"),
        *([("Forward pass", path)] if (path := runtime.record.kernels.get("forward")) else ()),
        *streamed,
        ("Rows", ", ".join(f"{count:,} {what}" for what, count in counts.items())),
        *((name, _as_text(text)) for name, text in task.preview(data)),
        *(_training(task, task.train_data, args, runtime, checkpoint, stream) if task.train_data else ()),
        ("Memory", runtime.record.memory or "not estimated for an evaluation"),
    ]
    width = max(len(name) for name, _ in lines)
    print("A dry run: no weights were read, and nothing was written outside Hugging Face's caches.")
    print(*(f"{name:<{width}}  {text}" for name, text in lines), sep="\n", flush=True)


def _as_text(text: str) -> str:
    """On one line, with line ends and control characters spelt out."""
    half = _MOST_CHARACTERS // 2
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def _training(
    task: Task, data: Examples, args: Any, runtime: Runtime, checkpoint: Path | None, stream: RowUpdates | None
) -> Iterator[tuple[str, str]]:
    world = runtime.planned_world
    source = stream or _Sampled(data, args, runtime.max_shapes is not None, world)
    doubt_settings(args, source.total_steps)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * world.size
    steps = f"{source.total_steps:,}, each of up to {rows:,} rows"
    steps += f", {source.steps_per_epoch:,} in an epoch" * bool(source.rows)
    yield "Steps", steps + f". It resumes from {checkpoint}, if the flags and data fit it" * bool(checkpoint)
    trained = sum(weight.numel() for weight in task.trained_weights().values())
    yield "Trained weights", f"{trained:,} of {sum(weight.numel() for weight in task.model.parameters()):,}"
    shapes = source.plan(shapes_for_training(runtime.max_shapes, task))
    sizes = "; ".join(map(data.shape_form.format, *zip(*shapes, strict=True))) if shapes else ""
    yield "Planned shapes", sizes or "none, so each batch has its own"
    is_sampled = source.total_steps > _SAMPLED_UPDATES or world.size > 1 or bool(stream)
    sizes_of = [(each.tokens - each.shared_tokens, each.positions) for each in source.likely_batches(_SAMPLED_UPDATES)]
    tokens, positions = np.sum(sizes_of, axis=0)
    yield "Padding", f"{'about ' * is_sampled}{1 - tokens / positions:.1%}"


class _Sampled(PlannedUpdates):
    def likely_batches(self, count: int) -> Iterator[Batch]:
        """The first rank's, in `count` updates from all over the run."""
        chosen = set(np.linspace(0, self.total_steps - 1, count).round().astype(int).tolist())
        updates = (each for step, each in enumerate(self._coming(0)) if step in chosen)
        return (batch for each in updates for batch in self._collate(each)[0])
