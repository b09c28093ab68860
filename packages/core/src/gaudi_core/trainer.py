"""The one training loop."""

import math
import signal
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from gaudi_core.arguments import ModelArguments, TrainingArguments
from gaudi_core.batching import TrainingOrder, Update
from gaudi_core.best import BestModel
from gaudi_core.checkpoints import Checkpoints
from gaudi_core.console import notice, say
from gaudi_core.distributed.world import World
from gaudi_core.engine import create_engine
from gaudi_core.errors import UserError
from gaudi_core.evaluation import Evaluator
from gaudi_core.files import explaining_full_disk
from gaudi_core.prefetch import prefetch
from gaudi_core.profiling import profiled
from gaudi_core.progress import track
from gaudi_core.recompute import move_recompute_inside
from gaudi_core.reporting import Reporter, memory_metrics
from gaudi_core.runtime.base import Runtime
from gaudi_core.schedule import Schedule
from gaudi_core.shapes import ShapePlan, plan_shapes
from gaudi_core.state import Counters, Totals, TrainerState
from gaudi_core.stopping import Stopped, stop_requests
from gaudi_core.task import Batch, Shape, Task
from gaudi_core.throughput import Stopwatch
from gaudi_core.warmup import Warmup

_MOST_DISCARDED_IN_A_ROW = 5


class _Work(NamedTuple):
    """What an update holds."""

    rows: int
    terms: int
    tokens: int
    shared_tokens: int
    positions: int

    @classmethod
    def of_all_ranks(cls, batches: list[Batch], world: World) -> "_Work":
        own = [(len(each.rows), each.count, each.tokens, each.shared_tokens, each.positions) for each in batches]
        return cls(*world.add_up([sum(column) for column in zip(*own, strict=True)]))


class Trainer:
    """Trains a placed task. Building one checks everything and writes nothing."""

    def __init__(
        self,
        task: Task,
        args: TrainingArguments,
        runtime: Runtime,
        evaluator: Evaluator,
        checkpoint: Path | None = None,
    ) -> None:
        assert task.train_data is not None
        self.task, self.args, self.runtime, self.evaluator = task, args, runtime, evaluator
        self.data = task.train_data
        self.order = TrainingOrder(self.data.lengths, args, runtime.world.size)
        self.schedule = Schedule(args, self.order.total_steps, self.order.steps_per_epoch, runtime.zero)
        self.best = BestModel(args, task.metric_names)
        self.reporter = Reporter(args)
        self.engine = create_engine(task, args, runtime)
        self.checkpoints = Checkpoints(task, self.engine, args, runtime)
        self.plan = ShapePlan()
        state, self.totals = self.checkpoints.restore(checkpoint) if checkpoint else (TrainerState(), Totals())
        self.state = replace(
            state,
            max_steps=self.order.total_steps,
            num_train_epochs=math.ceil(self.order.total_steps / self.order.steps_per_epoch),
            train_batch_size=args.per_device_train_batch_size,
            logging_steps=self.schedule.logging_steps,
            eval_steps=self.schedule.eval_steps,
            save_steps=self.schedule.save_steps,
        )
        if checkpoint:
            self.best.relocate(self.state, checkpoint.parent)
            say(f"Resuming from {checkpoint}, after step {state.global_step} of {self.order.total_steps}")
            if state.max_steps != self.order.total_steps:
                notice(f"The run was to have {state.max_steps} steps, so the learning rate's curve changes from here.")
        self._last_log = (0, 0.0)  # this process's steps, and the seconds that they took

    @property
    def steps_left(self) -> int:
        return max(0, self.state.max_steps - self.state.global_step)

    def train(self) -> dict[str, float]:
        args, state = self.args, self.state
        if self.runtime.world.is_main:
            self.reporter.open(state.global_step)
        stopwatch = Stopwatch(self.runtime.event, args.throughput_warmup_steps)
        self._prepare()
        stopwatch.read()
        self._last_log = 0, stopwatch.whole.seconds
        warmup = Warmup(self.runtime)
        threads = self.data.loader_threads(args.dataloader_num_workers)
        updates = prefetch(self._collate, self.order.updates(state.global_step), threads)
        steps = track(updates, "Training", state.max_steps, state.global_step, args.disable_tqdm)
        with (
            stop_requests(has_peers=self.runtime.world.size > 1) as request,
            explaining_full_disk(Path(args.output_dir)),
            closing(self.reporter),
            closing(steps),
            profiled(args, self.runtime, args.profiling_warmup_steps, args.profiling_steps) as profiler_step,
        ):
            for batches in steps:
                work = _Work.of_all_ranks(batches, self.runtime.world)
                with warmup.step(state.global_step + 1):
                    self.engine.update(batches, self.schedule.learning_rate(state.global_step), work.terms)
                self._count(work, stopwatch)
                is_saved = self._after_step(stopwatch)
                profiler_step()
                if self.runtime.world.add_up([request.number])[0]:  # one rank's request stops all
                    self._stop(request.number or signal.SIGTERM, is_saved and not args.save_only_model)
        self.engine.agree_on_statistics()
        metrics = self._summary(stopwatch)
        state.log_history.append({**metrics, "step": state.global_step})
        if args.load_best_model_at_end and state.best_model_checkpoint:
            say(f"Loading the best model, {state.best_model_checkpoint} ({self.best.metric} {state.best_metric:.4g})")
            self.checkpoints.load_weights(Path(state.best_model_checkpoint))
        return metrics

    def _prepare(self) -> None:
        if not self.steps_left:
            return
        steps = range(1, self.state.max_steps + 1)  # the whole run, so that a resumed one prepares the same way
        self.task.prepare(len(steps) / self.order.steps_per_epoch, sum(map(self.schedule.evaluates, steps)))
        most = self.runtime.max_shapes
        if most is not None and self.task.eval_data is not None:
            most = max(1, most - 1)  # evaluation takes one
        needs = (need for update in self.order.updates() for _, need in self._own_batches(update))
        self.plan = plan_shapes(needs, most, self.data.cheap_sizes)
        move_recompute_inside(self.task.model, self.task.blocks)
        self.engine.start(self._batch_of_each_shape())
        self.runtime.restart_masks()

    def _batch_of_each_shape(self) -> Iterator[Batch]:
        seen = set()
        for update in self.order.updates(self.state.global_step):
            for rows, need in self._own_batches(update):
                shape = self.plan.fit(need)
                if (shape, len(rows)) not in seen:
                    seen.add((shape, len(rows)))
                    yield self.data.collate(rows or update.batches[0], shape, update.visit)

    def _own_batches(self, update: Update) -> Iterator[tuple[list[int], Shape]]:
        """Where shapes are planned, all ranks take the same one. They then compile together, and not in turn."""
        world = self.runtime.world
        for start in range(0, len(update.batches), world.size):
            side_by_side = update.batches[start : start + world.size]
            own = side_by_side[world.rank]
            together = [own] if self.runtime.max_shapes is None else side_by_side
            needs = [self.data.needs(rows or update.batches[0]) for rows in together]
            yield own, tuple(max(sizes) for sizes in zip(*needs, strict=True))

    def _collate(self, update: Update) -> list[Batch]:
        batches = []
        for rows, need in self._own_batches(update):
            batch = self.data.collate(rows or update.batches[0], self.plan.fit(need), update.visit)
            batches.append(batch if rows else batch.as_filler())
        return batches

    def _count(self, work: _Work, stopwatch: Stopwatch) -> None:
        stopwatch.count_step(work.rows, work.tokens)
        self.state.global_step += 1
        self.state.epoch = self.state.global_step / self.order.steps_per_epoch
        self.state.num_input_tokens_seen += work.tokens
        self.state.total_flos += (work.tokens - work.shared_tokens) * self.task.flops_per_token
        self.state.total_flos += work.terms * self.task.flops_per_term
        self.totals.shared_tokens += work.shared_tokens
        self.totals.positions += work.positions

    def _after_step(self, stopwatch: Stopwatch) -> bool:
        """Log, evaluate and save, if any is due. Only then is the device read. Returns whether it saved."""
        step = self.state.global_step
        logs, evaluates, saves = self.schedule.logs(step), self.schedule.evaluates(step), self.schedule.saves(step)
        if not (logs or evaluates or saves):
            return False
        with stopwatch.paused():
            self._read_counters()
            if logs:
                self._log_loss(stopwatch)
            if evaluates and self.task.eval_data is not None:
                self.engine.agree_on_statistics()
                metrics = self.evaluator.evaluate(self.task.eval_data, final=False).metrics
                metrics = self.runtime.world.gather(metrics)[0]  # a user's metric may be random, and all must agree
                self._log(metrics)
                saves |= self.best.record(self.state, metrics, self.checkpoints.folder(step))
            if saves:
                self.checkpoints.save(self.state, self.totals, resumable=not self.args.save_only_model)
                self.runtime.restart_masks()  # as a run that resumes from here will
        return saves

    def _stop(self, signal_number: int, is_saved: bool) -> NoReturn:
        args, state, folder = self.args, self.state, self.checkpoints.folder(self.state.global_step)
        if not is_saved:
            self._read_counters()
            self.checkpoints.save(state, self.totals, resumable=True)
        if not isinstance(args, ModelArguments):
            way = "call train(resume_from_checkpoint=True)"
        elif args.overwrite_output_dir or args.resume_from_checkpoint:
            way = f"run the same command with --resume_from_checkpoint {folder}"
        else:
            way = "run the same command again"
        say(f"Stopped after step {state.global_step} of {state.max_steps}, and saved {folder}. To go on, {way}.")
        self.runtime.world.barrier()  # the launcher ends the rest when the first rank exits
        raise Stopped(signal_number)

    def _read_counters(self) -> None:
        earlier, counters = self.totals.unlogged, self.engine.read_counters()
        self.totals.unlogged, step = counters, self.state.global_step
        if counters.discarded_in_a_row >= min(_MOST_DISCARDED_IN_A_ROW, self.state.max_steps):
            raise UserError(
                f"The gradient was not finite in the last {counters.discarded_in_a_row} updates up to step {step}, so "
                "the run stops and these weights are not saved. Lower --learning_rate, or add --warmup_ratio 0.1."
            )
        if new := counters.discarded - earlier.discarded:
            fate = "counted as zero" if self.runtime.precision != "fp16" else "those were skipped"
            notice(f"The gradient was not finite in {new} of the latest updates up to step {step}, and {fate}.")

    def _log_loss(self, stopwatch: Stopwatch) -> None:
        step, totals, whole = self.state.global_step, self.totals, stopwatch.whole
        loss_sum, discarded, in_a_row = totals.unlogged
        entry = {"loss": loss_sum / kept} if (kept := step - totals.logged_step - discarded) else {}
        if not in_a_row and math.isfinite(norm := self.engine.grad_norm.item()):
            entry["grad_norm"] = norm
        if discarded:
            entry["discarded_steps"] = discarded
        entry["learning_rate"] = self.schedule.learning_rate(step - 1)
        steps, seconds = whole.work["steps"], whole.seconds - whole.paused_seconds
        entry["step_time"] = round((seconds - self._last_log[1]) / (steps - self._last_log[0]), 4)
        self._last_log = steps, seconds
        totals.logged_step, totals.unlogged = step, Counters(discarded_in_a_row=in_a_row)
        totals.logged_loss += loss_sum
        totals.logged_discarded += discarded
        self.engine.set_counters(totals.unlogged)
        self._log(entry)

    def _log(self, values: dict[str, float]) -> None:
        entry = {"step": self.state.global_step, "epoch": self.state.epoch, **values, **memory_metrics(self.runtime)}
        self.state.log_history.append(entry)
        self.reporter.log(entry, self.state.max_steps)

    def _summary(self, stopwatch: Stopwatch) -> dict[str, float]:
        args, state = self.args, self.state
        rates = stopwatch.metrics("train", without_pauses=args.adjust_throughput, tokens=args.include_tokens_per_second)
        if stopwatch.warmup_covers_run:
            notice("--throughput_warmup_steps covers every step, so the rates are those of the whole run.")
        self._read_counters()
        totals = self.totals
        kept_steps = state.global_step - totals.logged_discarded - totals.unlogged.discarded
        if not kept_steps:
            raise UserError("Every update overflowed, so nothing was learnt. Lower the loss scale, or use --bf16.")
        computed_tokens = state.num_input_tokens_seen - totals.shared_tokens
        return {
            "epoch": state.epoch,
            "train_loss": (totals.logged_loss + totals.unlogged.loss_sum) / kept_steps,
            "train_samples": len(self.data),
            "train_padding_fraction": round(1 - computed_tokens / totals.positions, 4),
            "total_flos": state.total_flos,
            **rates,
            **memory_metrics(self.runtime),
        }
