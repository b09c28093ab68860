"""From a script's model and training set to the run that trains them."""

from pathlib import Path
from typing import Any

from gaudi_core.api.examples import CollatedExamples, is_stream
from gaudi_core.api.inputs import unwrapped
from gaudi_core.api.overrides import has_own_loss, overrides
from gaudi_core.api.packing import packed_task
from gaudi_core.api.stream import StreamedUpdates
from gaudi_core.api.task import ModelTask
from gaudi_core.api.trial import STOCK_TRIAL
from gaudi_core.api.unpadded import Unpadded
from gaudi_core.common.console import notice
from gaudi_core.kernels.recompute import recomputes
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.batch_size import find_batch_size
from gaudi_core.training.reporting import Reporter
from gaudi_core.training.stepcheck import check_step_once
from gaudi_core.training.task import Task
from gaudi_core.training.trainer import Trainer


def set_up_run(script: Any, task: ModelTask, runtime: Runtime, reporter: Reporter, checkpoint: Path | None) -> Trainer:
    """`script` is the `GaudiTrainer`. Everything is checked, and nothing written."""
    args, loader = script.args, script.get_train_dataloader()
    reporter.handler.train_dataloader = loader

    def as_examples(rows: Any) -> CollatedExamples:
        data = task.examples(rows, "train_dataset", loader.collate_fn)
        # Such a callback may change the data set, so no batch may be made ahead of it.
        data.has_threads &= not reporter.is_heard_anywhere("on_epoch_begin", "on_epoch_end")
        if args.group_by_length:
            data.measure_main_input()
        return data

    stream = None
    if is_stream(loader.dataset):
        stream = StreamedUpdates(loader.dataset, as_examples, task.inputs.longest, args, runtime.max_shapes is not None)
    task.train_data = data = stream.head if stream else as_examples(loader.dataset)
    task.eval_data = None if args.eval_strategy == "no" else data  # the run asks only whether to keep a shape for it
    _announce_scaling(script, task, data, runtime)

    trained: Task = task
    trial, package = STOCK_TRIAL, "gaudi-core"
    is_plain = not (stream or has_own_loss(script) or runtime.record.zero or runtime.record.fsdp)
    can_pack = args.use_packed_path and is_plain and task.inputs.loss_terms == "shifted labels"
    task.forward.unpadded = (
        Unpadded(task.model, task.forward.quiet_loss, runtime.record.kernels)
        if _can_unpad(task, args, runtime)
        else None
    )
    if can_pack and (packed := packed_task(task, args, runtime)):
        trained, trial, package = packed[0], packed[1].trial, packed[1].package
    check_step_once(trial, package, args, runtime, len(trained.blocks))
    find_batch_size(trained, args, runtime, checkpoint)
    return Trainer(trained, args, runtime, reporter, checkpoint, stream)


def _can_unpad(task: ModelTask, args: Any, runtime: Runtime) -> bool:
    """Elsewhere than on a CPU, the added launches and shapes would cost more than they save."""
    is_free = runtime.device.type == "cpu" and runtime.max_shapes is None and runtime.mode != "compile"
    is_encoder = task.inputs.loss_terms == "labels" and len(task.inputs.sides) == 1
    runs_once = not (args.gradient_checkpointing or recomputes(unwrapped(task.model)))
    is_whole = not (runtime.record.zero or runtime.record.fsdp)  # or the ranks would have to examine it together
    return bool(args.use_packed_path and is_free and runs_once and is_whole and is_encoder)


def _announce_scaling(script: Any, task: ModelTask, data: CollatedExamples, runtime: Runtime) -> None:
    """transformers' rule, which a loss that returns a plain mean falls foul of."""
    is_open = overrides(script, "compute_loss") and script.loss_is_scaled_for_ga is None
    if is_open and script.args.gradient_accumulation_steps > 1:
        with runtime.keeping_generators():
            is_told = task.counts_items(data.collated([0]))
        if is_told:
            notice(
                "As in transformers, compute_loss must divide by num_items_in_batch, since an update's losses are "
                "added up. If it returns a mean, set trainer.loss_is_scaled_for_ga = False; if not, set it to True."
            )
