"""`--auto_find_batch_size`: the largest batches that fit, found by trial before step 1. Updates keep their rows."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import is_out_of_memory
from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.kernels.recompute import move_recompute_inside
from gaudi_core.kernels.stock import batch_norms
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.checkpoints import MANIFEST_NAME
from gaudi_core.training.buckets import Buckets
from gaudi_core.training.placement import Forward
from gaudi_core.training.replayed import _leaving_no_trace
from gaudi_core.training.step import with_share
from gaudi_core.training.task import Batch, Task
from gaudi_core.training.updates import PlannedUpdates, shapes_for_training

_BLOCK_VALUES = 2**25  # of a bucket, and of a piece of the room that is held
_SPARE_SHARE = 0.05  # of a device's memory, for the gaps that a long run leaves in it
_MOST_LATE_ERRORS = 100


def find_batch_size(task: Task, args: TrainingArguments, runtime: Runtime, checkpoint: Path | None) -> None:
    """Changes `args`. All ranks must call, with a placed task and before its `Trainer` is built."""
    if not args.auto_find_batch_size:
        return
    data = task.train_data
    assert data is not None
    if checkpoint:
        _follow(checkpoint, args)
        data.set_batch_size(args.per_device_train_batch_size)
    if runtime.record.fsdp:
        notice("Under --fsdp, --auto_find_batch_size goes by the memory estimate alone, and tries no batch.")
    else:
        if runtime.device.type == "cpu":
            notice("A CPU may kill a process that runs out of memory before --auto_find_batch_size can step in.")
        for size in [each for each in args.smaller_batch_sizes() if each >= data.least_batch_size]:
            if all(current_world().gather(_fits(task, args, runtime))):
                break
            say(f"Batches of {args.per_device_train_batch_size} rows run out of memory")
            args.split_batches(size)
            data.set_batch_size(size)
    data.set_batch_size(size := args.per_device_train_batch_size)
    if args.asked_batch_size != size:
        interact = data.least_batch_size > 1 or bool(batch_norms(task.module))
        notice(
            f"Training with --per_device_train_batch_size {size} and --gradient_accumulation_steps "
            f"{args.gradient_accumulation_steps}. "
            f"Each update keeps its rows{', but batch norms and mixup see fewer at a time' * interact}."
        )


def _follow(checkpoint: Path, args: TrainingArguments) -> None:
    """The search starts at its size. A checkpoint whose updates have another size is refused when it is restored."""
    manifest = checkpoint / MANIFEST_NAME
    saved = read_json_object(manifest).get("settings", {}) if manifest.exists() else {}
    size, steps = (saved.get(f"--{name}", 0) for name in ("per_device_train_batch_size", "gradient_accumulation_steps"))
    if size * steps == args.per_device_train_batch_size * args.gradient_accumulation_steps:
        args.split_batches(size)


class _Survey(PlannedUpdates):
    def largest(self) -> Iterator[Batch]:
        """This rank's largest batch of the run by each measure: tokens, width and so on. Often they are all one."""
        best: dict[int, Any] = {}
        for update in self._order.updates():
            for own, need in self._own_batches(self._data, update):
                rows, shape = own or update.batches[0], self._plan.fit(need)
                width = int(self._data.lengths[rows].max())
                # The first sizes of a shape are its main ones, and a collator that pads has sizes of its own.
                sizes = (*shape[:4], width * len(rows), width, len(rows))
                for index, size in enumerate(sizes):
                    if index not in best or (size, sizes) > best[index][0]:
                        best[index] = (size, sizes), (rows, shape, update.seed)
        for batch in {key[1]: batch for key, batch in best.values()}.values():
            yield self._data.collate(*batch)


def _fits(task: Task, args: TrainingArguments, runtime: Runtime) -> bool:
    assert task.train_data is not None
    most, was_training = runtime.max_shapes, task.module.training
    survey = _Survey(task.train_data, args, is_static=most is not None)
    survey.plan(shapes_for_training(most, task))
    move_recompute_inside(task.model, task.blocks)
    with _leaving_no_trace(task.module.train(), runtime):
        # The HPU graphs of each shape keep their own activations.
        keeps_all = runtime.replays_training and runtime.device.type == "hpu"
        groups = [list(survey.samples(0))] if keeps_all else [[batch] for batch in survey.largest()]
        try:
            _run_passes(task, groups, args, runtime)
            fits = True
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            fits = False
        _recover(task, runtime)
    task.module.train(was_training)
    return fits


def _run_passes(task: Task, groups: Sequence[Sequence[Batch]], args: TrainingArguments, runtime: Runtime) -> None:
    """Forward and backward as in an update, beside as much memory as AdamW's moments will take."""
    weights = list(task.trained_weights().values())
    room = 2 * sum(each.nbytes for each in weights)
    room += 0 if runtime.device.type == "cpu" else int(_SPARE_SHARE * runtime.memory().total)
    held = _hold(room // 4, runtime)
    buckets = Buckets(weights, _BLOCK_VALUES, accumulates=args.gradient_accumulation_steps > 1)
    forward = Forward(task.module, runtime, loss_only=True)
    runtime.mark_step()
    for group in groups:
        sent = [runtime.send(with_share(batch, batch.count)) for batch in group]
        losses = [(forward(inputs)["loss"], share) for inputs, share in sent]
        if len(group) > 1:
            runtime.mark_step()
        runtime.before_backward()
        for loss, share in losses:
            buckets.run_backward(loss, share, None)
            runtime.event().synchronize()  # a Gaudi allocates in its own threads, and reports only when it is asked
            buckets.clear()
    del held


def _hold(values: int, runtime: Runtime) -> list[Tensor]:
    """Filled, because a Gaudi gives a tensor its memory only when an op uses it."""
    sizes = [min(_BLOCK_VALUES, values - start) for start in range(0, values, _BLOCK_VALUES)]
    return [torch.zeros(size, dtype=torch.float32, device=runtime.device) for size in sizes]


def _recover(task: Task, runtime: Runtime) -> None:
    task.module.zero_grad(set_to_none=True)
    gc.collect()
    for _ in range(_MOST_LATE_ERRORS):  # work that a Gaudi had queued behind a failure fails too
        with suppress(RuntimeError):
            runtime.event().synchronize()
            break
    if runtime.mode == "compile":  # the run counts its own graphs, and announces their breaks
        torch.compiler.reset()
    if runtime.device.type == "cuda":
        torch.cuda.empty_cache()
