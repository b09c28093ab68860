"""The second half of every recipe: given a task, train it, evaluate it and write the outputs."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from gaudi_core.api.trial import STOCK_TRIAL
from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, listing
from gaudi_core.common.files import checksum, explaining_full_disk, read_json_object, write_json
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.data.provenance import DataRecord
from gaudi_core.data.rows import Fault
from gaudi_core.data.splits import SCORED, Purpose
from gaudi_core.recipes.assessment import Assessment
from gaudi_core.recipes.dry_run import describe_plan
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import World, current_world
from gaudi_core.storage import results
from gaudi_core.storage.advice import way_afresh, way_on
from gaudi_core.storage.card import save_model_card
from gaudi_core.storage.checkpoints import STATE_NAME, list_checkpoints, tensor_checksums
from gaudi_core.storage.evaluations import clear_earlier_run, clear_scores, list_skipped
from gaudi_core.storage.model_files import replacing_model
from gaudi_core.storage.output import SCRATCH_NAME, locked
from gaudi_core.storage.upload import HubRepository
from gaudi_core.training.batch_size import find_batch_size
from gaudi_core.training.checkpointer import shared_staging_folder
from gaudi_core.training.compiling import choose_compiling
from gaudi_core.training.evaluation import Evaluator
from gaudi_core.training.hooks.evaluating import Evaluate
from gaudi_core.training.members import StockMembers
from gaudi_core.training.meter import memory_metrics
from gaudi_core.training.placement import place
from gaudi_core.training.reporting import Reporter
from gaudi_core.training.row_stream import RowUpdates
from gaudi_core.training.stepcheck import Trial, check_step_once
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Task
from gaudi_core.training.trainer import Trainer

__all__ = ["run_task"]

_SHARE_IT = "Put --output_dir on a file system that all machines share."


class _ForCallbacks(StockMembers):
    """A command's arguments, with what transformers' have besides."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args = args

    def __getattr__(self, name: str) -> Any:
        return getattr(self._args, name)


def run_task(
    task: Task,
    args: TrainingArguments,
    runtime: Runtime,
    *,
    checkpoint: Path | None,
    skipped: Sequence[Fault],
    package: str,
    pipeline_tag: str,
    trial: Trial | None = None,
    stream: RowUpdates | None = None,
    records: Mapping[Purpose, DataRecord] | None = None,
) -> dict[str, float]:
    """Returns all metrics. `checkpoint` comes from `check_output`, which a recipe calls before any slow work.

    `trial` is the task in miniature, on which the step is checked. Without one, a stock model stands in.
    `stream` gives the updates under `--streaming`. `records` say what is scored, where the examples have no `rows`.
    """
    assessment = Assessment(task, args, runtime, records or {})
    if args.do_train and stream is None:
        choose_compiling(task, args, runtime)
    if runtime.is_dry:
        describe_plan(task, args, runtime, checkpoint, skipped, stream)
        return {}
    output, world = Path(args.output_dir), current_world()
    if len(set(world.gather(checkpoint and checkpoint.name))) > 1:
        raise UserError(f"The machines see different checkpoints in {output}. {_SHARE_IT}")
    if args.do_train:
        check_step_once(trial or STOCK_TRIAL, package, args, runtime, len(task.blocks))
    started = time.perf_counter()
    place(task, runtime)
    evaluator = Evaluator(task, args, runtime)
    if not args.do_train:
        choose_strategy(runtime).set_up_evaluation(task)
        task.note_first_weights()
    preparation_seconds = round(time.perf_counter() - started, 4)
    if args.do_train:
        find_batch_size(task, args, runtime, checkpoint)
    reporter = Reporter(_ForCallbacks(args))
    reporter.handler.model = task.model
    trainer = Trainer(task, args, runtime, reporter, checkpoint, stream) if args.do_train else None
    destination = HubRepository(args, output) if args.push_to_hub and world.is_main else None

    # Every check has passed on every rank, and only now is anything written.
    world.barrier()
    if world.is_main:
        with explaining_full_disk(output):
            output.mkdir(parents=True, exist_ok=True)
    with locked(output) if world.is_main else nullcontext(), ExitStack() as afterwards:
        _prepare_folder(output, args, world, clears=bool(trainer) and checkpoint is None)
        trains_now = bool(trainer and trainer.steps_left)
        if stream and world.is_main:
            stream.list_skipped(output)
        elif trainer and world.is_main:
            list_skipped(output, skipped)
        metrics = (
            _train(trainer, partial(_score, task, evaluator, reporter, runtime), reporter, output, len(skipped))
            if trainer
            else {}
        )
        if trainer:
            afterwards.enter_context(_with_model_saved(trainer, output))
        extra = {"epoch": trainer.state.epoch} if trainer else {"eval_model_preparation_time": preparation_seconds}
        extra["skipped_samples"] = metrics["skipped_samples"] if stream else len(skipped)
        for purpose in assessment.splits:
            scores = assessment.score(purpose, evaluator, extra)
            reporter.fire("on_log", scores)
            metrics |= scores
        reporter.fire("on_train_end")  # only now, as MLflow ends its run at it
        if trainer and world.local_rank == 0:
            shutil.rmtree(output / SCRATCH_NAME, ignore_errors=True)
        if world.is_main:
            run = results.describe_run(args, runtime, package)
            # An evaluation, or a repeat of a finished run, must not replace the record of how the model was trained.
            keeps_record = not trains_now and _holds_another_record(output / "run.json")
            if trainer and (args.load_best_model_at_end or not keeps_record):
                scored = read_json_object(output / "all_results.json")
                save_model_card(output, args, run, pipeline_tag, scored, task.usage())
            if trainer and not keeps_record:
                for folder in {output, *assessment.folders.values()}:
                    write_json(folder / "run.json", run)
            else:
                _record_scoring(output, assessment.folders, run, () if trainer else skipped)
    world.barrier()
    folders = dict.fromkeys([*[output] * bool(trainer), *assessment.folders.values()]) or [output]
    say(f"{'The model and its results' if trainer else 'The results'} are in {' and '.join(map(str, folders))}")
    if destination:  # last, so that no rank waits for it
        with locked(output):
            destination.upload(output)
    return metrics


@contextmanager
def _with_model_saved(trainer: Trainer, output: Path) -> Iterator[None]:
    """An error from here on must not send the user back to training."""
    try:
        with explaining_full_disk(output):
            yield
    except UserError as error:
        checkpointer = trainer.checkpointer
        is_whole = checkpointer.resumable_step == trainer.state.global_step
        way = f" {way_on(checkpointer.args, checkpointer.resumable)}" * is_whole
        error.args = (f"{error}\nThe trained model is saved in {output}, and only its results are missing.{way}",)
        raise


def _record_scoring(
    output: Path, folders: Mapping[Purpose, Path], run: Mapping[str, Any], skipped: Sequence[Fault]
) -> None:
    """Beside the results of a run that has trained nothing. A `run.json` that other results need stays."""
    for purpose, folder in (folders or {"eval": output}).items():
        own, others = folder / f"{purpose}_run.json", [each for each in SCORED if folders.get(each) != folder]
        is_needed = _holds_another_record(folder / "run.json") or any(
            (folder / f"{each}_results.json").exists() and not (folder / f"{each}_run.json").exists() for each in others
        )
        own.unlink(missing_ok=True)
        write_json(own if is_needed else folder / "run.json", run)
        list_skipped(folder, skipped, keeps_earlier=is_needed)


def _prepare_folder(output: Path, args: TrainingArguments, world: World, clears: bool) -> None:
    replaces_unasked = world.is_main and clears and not args.overwrite_output_dir
    if replaces_unasked and (list_checkpoints(output) or (output / STATE_NAME).exists()):
        raise UserError(f"Another run wrote to {output} while this one was loading. Choose another --output_dir.")
    if args.do_train and world.size > world.local_size and _needs_shared_folder(args):
        _require_shared(output, world)
    if world.is_main and clears:
        clear_earlier_run(output)


def _score(task: Task, evaluator: Evaluator, reporter: Reporter, runtime: Runtime) -> dict[str, float]:
    """An evaluation during training."""
    assert task.eval_data is not None
    scores = evaluator.evaluate(task.eval_data, final=False).metrics
    reporter.log(scores | memory_metrics(runtime))
    reporter.fire("on_evaluate", scores)
    return scores


def _needs_shared_folder(args: TrainingArguments) -> bool:
    saves = args.save_strategy != "no" or args.save_last_ckpt
    return args.load_best_model_at_end or bool(args.deepspeed and saves and not args.save_only_model)


def _require_shared(output: Path, world: World) -> None:
    with shared_staging_folder(output, world) as staging:
        is_seen = world.gather(staging.exists())
    if not all(is_seen):
        raise UserError(f"Rank {is_seen.index(False)} does not see {output}, and checkpoints need it. {_SHARE_IT}")


def _holds_another_record(path: Path) -> bool:
    """Whether the file is there, and is anything but the `run.json` of an evaluation."""
    try:
        return read_json_object(path)["arguments"]["do_train"] is not False
    except (UserError, KeyError, TypeError):
        return path.exists()


def _train(trainer: Trainer, score: Evaluate, reporter: Reporter, output: Path, skipped: int) -> dict[str, float]:
    world, earlier_results = current_world(), output / "train_results.json"
    was_finished = world.gather(not trainer.steps_left and earlier_results.exists())[0]
    if trainer.steps_left:
        rows = f"{trainer.source.rows} rows" if trainer.source.rows else "a stream"
        say(f"Training on {rows} for {trainer.steps_left} steps")
        if world.is_main:
            earlier_results.unlink(missing_ok=True)  # of a shorter run that this one extends
    else:
        afresh = way_afresh(trainer.checkpointer.args)
        notice(f"The checkpoint is at the last step, so nothing is left to train. To start afresh, {afresh}.")

    def save() -> None:
        # Which model is the best may have changed with the flags, also in a run that was finished.
        if not was_finished or world.gather(world.is_main and _may_hold_best(output, reporter.args))[0]:
            _save_model(trainer, output, was_finished)

    metrics = trainer.train(score, reporter.log, save) | {"skipped_samples": skipped} | trainer.source.metrics()
    if world.is_main:
        with _with_model_saved(trainer, output):
            if was_finished:  # a kill may have come between it and all_results.json
                metrics = read_json_object(earlier_results)
            else:
                results.print_metrics("train", metrics)
            results.save_metrics(output, "train", metrics)
    return metrics


def _may_hold_best(output: Path, args: TrainingArguments) -> bool:
    state = output / STATE_NAME
    return (
        args.load_best_model_at_end or not state.exists() or bool(read_json_object(state).get("best_model_checkpoint"))
    )


def _save_model(trainer: Trainer, output: Path, was_finished: bool) -> None:
    if not current_world().is_main:
        trainer.checkpointer.save_model(output)
        return
    with replacing_model(output) as staging:
        trainer.checkpointer.save_model(staging)
        write_json(staging / STATE_NAME, asdict(trainer.state))
        is_same = was_finished and all(
            (output / name).exists() and checksum(output / name) == new
            for name, new in tensor_checksums(staging).items()
        )
    if not is_same and (removed := clear_scores(output)):
        notice(f"Removed from {output}, since they scored the weights that were just replaced: {listing(removed)}.")
