"""Putting a run together: the source of updates, the strategy, the step and the hooks."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from gaudi_core.common.console import notice, say
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.state import Totals, TrainerState
from gaudi_core.training.batching import count_steps
from gaudi_core.training.checkpointer import Checkpointer
from gaudi_core.training.direction import greater_is_better
from gaudi_core.training.doubts import doubt_settings
from gaudi_core.training.flow import count_evaluations, logging_interval
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.best import BestModel
from gaudi_core.training.hooks.compile_watch import CompileWatch
from gaudi_core.training.hooks.evaluating import Evaluate, Evaluating
from gaudi_core.training.hooks.events import EpochEnd, StepEvents
from gaudi_core.training.hooks.logging import Log, Logging
from gaudi_core.training.hooks.profiling import Profiling
from gaudi_core.training.hooks.saving import Saving
from gaudi_core.training.hooks.stopping import Stopping
from gaudi_core.training.loop import run_loop
from gaudi_core.training.meter import Meter
from gaudi_core.training.replayed import create_step
from gaudi_core.training.reporting import Reporter
from gaudi_core.training.schedulers import Schedule, is_from_flags
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Task
from gaudi_core.training.updates import PlannedUpdates, UpdateSource, shapes_for_training


class Trainer:
    """Trains a placed task. Building one checks everything and writes nothing."""

    def __init__(
        self,
        task: Task,
        args: TrainingArguments,
        runtime: Runtime,
        reporter: Reporter,
        checkpoint: Path | None,
        source: UpdateSource | None = None,
    ) -> None:
        assert task.train_data is not None
        self._task, self._args, self._runtime, self._reporter = task, args, runtime, reporter
        self.source = source or PlannedUpdates(task.train_data, args, is_static=runtime.max_shapes is not None)
        total, per_epoch = self.source.total_steps, self.source.steps_per_epoch
        self._best = BestModel(args, task.metric_names)
        reporter.board_folder()
        self.strategy = choose_strategy(runtime)
        self.checkpointer = Checkpointer(task, self.strategy, args, runtime)
        self._step = create_step(task, args, runtime, self.strategy, Schedule(total, *task.own_optimization(total)))
        optimization = self.strategy.optimization
        reporter.handler.optimizer, reporter.handler.lr_scheduler = optimization.optimizer, optimization.scheduler
        doubt_settings(args, total, has_own_rates=not is_from_flags(optimization.scheduler))
        task.companion.start(optimization.optimizer, total)
        self._is_resumed = checkpoint is not None
        if checkpoint:
            task.note_first_weights()
        state, self._totals = self.checkpointer.restore(checkpoint) if checkpoint else (TrainerState(), Totals())
        planned = replace(
            state,
            max_steps=total,
            num_train_epochs=math.ceil(total / per_epoch),
            train_batch_size=args.per_device_train_batch_size,
            logging_steps=logging_interval(args, total),
            eval_steps=count_steps(args.eval_steps or args.logging_steps, total),
            save_steps=count_steps(args.save_steps, total),
        )
        self.state = reporter.adopt(planned)
        if checkpoint:
            self._step.set_counters(self._totals.unlogged)
            self._best.resume(self.state, checkpoint.parent, self.checkpointer.restored.get("best_by"))
            say(f"Resuming from {checkpoint}, after step {state.global_step} of {total}")
            if state.max_steps != total:
                notice(f"The run was to have {state.max_steps} steps, so the learning rate's curve changes from here.")

    @property
    def steps_left(self) -> int:
        return max(0, self.state.max_steps - self.state.global_step - self._totals.skipped_steps)

    def train(self, evaluate: Evaluate, log: Log, save: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Returns the run's metrics. The caller tells the callbacks `on_train_end`, once it has reported all.

        `save` is called when the model has its final weights, and no signal interrupts it.
        """
        args, state, reporter = self._args, self.state, self._reporter
        with ExitStack() as training:
            training.enter_context(reporter.opened())
            training.enter_context(self._with_direction())
            reporter.fire("on_train_begin")
            meter = Meter(state, self._totals, self._task, self.source, self._step, args, self._runtime)
            self.saving = Saving(meter, reporter, self.checkpointer, self._runtime)
            if self.steps_left:
                self._prepare()
            if self.checkpointer.restored.get("owes_evaluation") and args.eval_strategy != "no":
                self._catch_up(meter, evaluate)
            elif self.steps_left and args.eval_on_start:
                with meter.stopwatch.paused(), self._runtime.keeping_generators():
                    evaluate()
            stopping = Stopping(self.saving, self.strategy)
            with stopping.guarding():
                run_loop(self.source, self._step, [*self._hooks(meter, evaluate, log), stopping], meter, reporter)
                stopping.stop_if_asked()
                training.close()
                self.strategy.sync_buffers()
                metrics = meter.summary()
                with reporter.telling():
                    log(metrics)
                stopping.end_training()
                if args.load_best_model_at_end:
                    self._load_best()
                save()
        return metrics

    def _catch_up(self, meter: Meter, evaluate: Evaluate) -> None:
        """Make the evaluation that failed before the checkpoint was saved."""
        self._reporter.control.should_evaluate = True
        with self._runtime.keeping_generators():
            Evaluating(meter, self._reporter, evaluate, self.strategy, self._best).after_update(self.state.global_step)
        self.saving.save(resumable=True)
        meter.go_on()

    def _load_best(self) -> None:
        state = self.state
        self._best.verify(state, has_weights_of=state.global_step)
        if state.best_model_checkpoint:
            say(f"Loading the best model, {state.best_model_checkpoint} ({self._best.metric} {state.best_metric:.4g})")
            self.checkpointer.load_model(Path(state.best_model_checkpoint))

    @contextmanager
    def _with_direction(self) -> Iterator[None]:
        """`EarlyStoppingCallback` would take a `greater_is_better` that is left open for false."""
        given, self._args.greater_is_better = self._args.greater_is_better, greater_is_better(self._args)
        try:
            yield
        finally:
            self._args.greater_is_better = given

    def _hooks(self, meter: Meter, evaluate: Evaluate, log: Log) -> list[Hook]:
        """In the order in which they follow an update, which is that of transformers' events."""
        args, runtime, reporter, saving = self._args, self._runtime, self._reporter, self.saving
        scoring = [
            Logging(meter, reporter, log, self.strategy.optimization.last_rate),
            Evaluating(meter, reporter, evaluate, self.strategy, self._best),
        ]
        return [
            CompileWatch(runtime),
            StepEvents(reporter, self._step, self.strategy),
            *scoring,
            *[saving] * reporter.is_heard_anywhere("on_save"),  # else one checkpoint will do for step and epoch
            EpochEnd(reporter, meter),
            *scoring,
            saving,
            Profiling(args, runtime),
        ]

    def _prepare(self) -> None:
        task, runtime, source = self._task, self._runtime, self.source
        if not self._is_resumed:  # only now, to count as training time
            task.note_first_weights()
        # For the whole run, so that a resumed one prepares the same way.
        task.prepare(source.passes, count_evaluations(self._args, self.state))
        runtime.record.shapes["train"] = source.plan(shapes_for_training(runtime.max_shapes, task))
        self._step.start(source.samples(source.total_steps - self.steps_left))
        runtime.reseed_dropout()
