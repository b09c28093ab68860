"""Putting a run together: the source of updates, the strategy, the step and the hooks."""

import math
from dataclasses import replace
from pathlib import Path

from gaudi_core.common.console import notice, say
from gaudi_core.common.files import explaining_full_disk
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.state import Totals, TrainerState
from gaudi_core.training.checkpointer import Checkpointer
from gaudi_core.training.evaluation import Evaluator
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.best import BestModel
from gaudi_core.training.hooks.compile_watch import CompileWatch
from gaudi_core.training.hooks.evaluating import Evaluating
from gaudi_core.training.hooks.intervals import Intervals
from gaudi_core.training.hooks.logging import Logging, Reporter
from gaudi_core.training.hooks.profiling import Profiling
from gaudi_core.training.hooks.saving import Saving
from gaudi_core.training.hooks.stopping import Stopping
from gaudi_core.training.loop import run_loop
from gaudi_core.training.meter import Meter
from gaudi_core.training.replayed import create_step
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Task
from gaudi_core.training.updates import PlannedUpdates, UpdateSource


class Trainer:
    """Trains a placed task. Building one checks everything and writes nothing."""

    def __init__(
        self, task: Task, args: TrainingArguments, runtime: Runtime, evaluator: Evaluator, checkpoint: Path | None
    ) -> None:
        assert task.train_data is not None
        self._task, self._args, self._runtime, self._evaluator = task, args, runtime, evaluator
        self.source: UpdateSource = PlannedUpdates(task.train_data, args, is_static=runtime.max_shapes is not None)
        total, per_epoch = self.source.total_steps, self.source.steps_per_epoch
        self._intervals = Intervals(args, total, per_epoch)
        self._best = BestModel(args, task.metric_names)
        self._reporter = Reporter(args, runtime)
        self._strategy = choose_strategy(runtime)
        self.checkpointer = Checkpointer(task, self._strategy, args, runtime)
        self._step = create_step(task, args, runtime, self._strategy, Schedule(total, *task.own_optimization(total)))
        optimization = self._strategy.optimization
        self.optimizer, self.lr_scheduler = optimization.optimizer, optimization.scheduler
        self.last_rate, self.observe = optimization.last_rate, optimization.observe
        task.companion.start(self.optimizer, total)
        self._is_resumed = checkpoint is not None
        if checkpoint:
            task.note_first_weights()
        state, self._totals = self.checkpointer.restore(checkpoint) if checkpoint else (TrainerState(), Totals())
        self.state = replace(
            state,
            max_steps=total,
            num_train_epochs=math.ceil(total / per_epoch),
            train_batch_size=args.per_device_train_batch_size,
            logging_steps=self._intervals.logging_steps,
            eval_steps=self._intervals.eval_steps,
            save_steps=self._intervals.save_steps,
        )
        if checkpoint:
            self._step.set_counters(self._totals.unlogged)
            self._best.relocate(self.state, checkpoint.parent)
            say(f"Resuming from {checkpoint}, after step {state.global_step} of {total}")
            if state.max_steps != total:
                notice(f"The run was to have {state.max_steps} steps, so the learning rate's curve changes from here.")

    @property
    def steps_left(self) -> int:
        return max(0, self.state.max_steps - self.state.global_step)

    def train(self) -> dict[str, float]:
        """Returns the run's metrics."""
        args, state = self._args, self.state
        with self._reporter.opened(state.global_step):
            meter = Meter(state, self._totals, self._task, self.source, self._step, args, self._runtime)
            if self.steps_left:
                self._prepare()
            with explaining_full_disk(Path(args.output_dir)):
                run_loop(self.source, self._step, self._hooks(meter), meter)
        self._strategy.sync_buffers()
        metrics = meter.summary()
        state.log_history.append({**metrics, "step": state.global_step})
        if args.load_best_model_at_end and state.best_model_checkpoint:
            say(f"Loading the best model, {state.best_model_checkpoint} ({self._best.metric} {state.best_metric:.4g})")
            self.checkpointer.load_model(Path(state.best_model_checkpoint))
        return metrics

    def _hooks(self, meter: Meter) -> list[Hook]:
        """In the order in which they follow an update."""
        args, runtime, intervals, checkpointer = self._args, self._runtime, self._intervals, self.checkpointer
        hooks = [CompileWatch(runtime), Logging(meter, intervals, self.last_rate, self._reporter)]
        if (data := self._task.eval_data) is not None:
            hooks += [Evaluating(meter, intervals, self._evaluator, data, self._strategy, self._reporter, self._best)]
        hooks += [Saving(meter, intervals, checkpointer, args, runtime), Profiling(args, runtime)]
        return [*hooks, Stopping(meter, checkpointer, args)]

    def _prepare(self) -> None:
        task, runtime, source = self._task, self._runtime, self.source
        steps = range(1, source.total_steps + 1)  # the whole run, so that a resumed one prepares the same way
        if not self._is_resumed:  # only now, to count as training time
            task.note_first_weights()
        task.prepare(len(steps) / source.steps_per_epoch, sum(map(self._intervals.evaluates, steps)))
        most = runtime.max_shapes
        if most is not None and task.eval_data is not None:
            most = max(1, most - 1)  # evaluation takes one
        runtime.record.shapes["train"] = source.plan(most)
        self._step.start(source.samples(self.state.global_step))
        runtime.reseed_dropout()
