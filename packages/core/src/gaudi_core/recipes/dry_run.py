"""`--dry_run`: the recipe goes its usual way with an empty model, and then says what it would do."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gaudi_core.data.rows import Fault
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Examples, Task
from gaudi_core.training.updates import PlannedUpdates, shapes_for_training

_SAMPLED_UPDATES = 32
_MOST_CHARACTERS = 600


def describe_plan(task: Task, args: Any, runtime: Runtime, checkpoint: Path | None, skipped: Sequence[Fault]) -> None:
    """On standard output, as it is the command's result."""
    ranks, data = runtime.planned_world.size, task.train_data or task.eval_data
    assert data is not None
    splits = {"to train on": task.train_data, "to evaluate on": task.eval_data, "left out": skipped}
    lines = [
        ("Device", f"{f'{ranks} x ' * (ranks > 1)}{runtime.device_name()}, in {runtime.precision}"),
        ("Rows", ", ".join(f"{len(rows):,} {what}" for what, rows in splits.items() if rows is not None)),
        *((name, _as_text(text)) for name, text in task.preview(data)),
        *(_training(task, task.train_data, args, runtime, checkpoint) if task.train_data else ()),
        ("Memory", runtime.record.memory or "not estimated for an evaluation"),
    ]
    width = max(len(name) for name, _ in lines)
    print("A dry run: no weights were read, and nothing was written.")
    print(*(f"{name:<{width}}  {text}" for name, text in lines), sep="\n", flush=True)


def _as_text(text: str) -> str:
    """On one line, with line ends and control characters spelt out."""
    half = _MOST_CHARACTERS // 2
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def _training(
    task: Task, data: Examples, args: Any, runtime: Runtime, checkpoint: Path | None
) -> Iterator[tuple[str, str]]:
    world = runtime.planned_world
    source = _Sampled(data, args, runtime.max_shapes is not None, world)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * world.size
    steps = f"{source.total_steps:,} of up to {rows:,} rows, {source.steps_per_epoch:,} in an epoch"
    yield "Steps", steps + f". It resumes from {checkpoint}" * bool(checkpoint)
    trained = sum(weight.numel() for weight in task.trained_weights().values())
    yield "Trained weights", f"{trained:,} of {sum(weight.numel() for weight in task.model.parameters()):,}"
    shapes = source.plan(shapes_for_training(runtime.max_shapes, task))
    sizes = "; ".join(map(data.shape_form.format, *zip(*shapes, strict=True))) if shapes else ""
    yield "Planned shapes", sizes or "none, so each batch has its own"
    is_sampled = source.total_steps > _SAMPLED_UPDATES or world.size > 1
    yield "Padding", f"{'about ' * is_sampled}{source.padding():.1%}"


class _Sampled(PlannedUpdates):
    def padding(self) -> float:
        """Of the first rank's batches, in updates from all over the run."""
        chosen = set(np.linspace(0, self.total_steps - 1, _SAMPLED_UPDATES).round().astype(int).tolist())
        updates = (each for step, each in enumerate(self._coming(0)) if step in chosen)
        sizes = [(each.tokens - each.shared_tokens, each.positions) for at in updates for each in self._collate(at)[0]]
        tokens, positions = np.sum(sizes, axis=0)
        return float(1 - tokens / positions)
