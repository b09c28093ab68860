"""Saving a checkpoint when one is due, or when an evaluation has just scored best."""

from dataclasses import dataclass

from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.checkpointer import Checkpointer
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.meter import Meter
from gaudi_core.training.reporting import Reporter


@dataclass
class Saving(Hook):
    meter: Meter
    reporter: Reporter
    checkpointer: Checkpointer
    runtime: Runtime
    saved: tuple[int, int] | None = None
    """The last checkpoint's step, and the length of the history that it holds."""

    def after_update(self, step: int) -> None:
        state, reporter = self.meter.state, self.reporter
        is_saved = self.saved is not None and self.saved[0] == step
        is_best = bool(state.best_global_step == step and state.best_model_checkpoint)
        is_last = reporter.args.save_last_ckpt and reporter.control.should_training_stop
        is_due = reporter.control.should_save or ((is_best or is_last) and not is_saved)
        # A checkpoint holds all of its step, also an evaluation that the end of the epoch brought after it.
        if (is_due or is_saved) and self.saved != self._now():
            self.meter.pause()
            self.save(resumable=not reporter.args.save_only_model)
            self.runtime.reseed_dropout()  # as a run that resumes from here will
        if is_due:
            reporter.fire("on_save")
            self.saved = self._now()

    def save(self, resumable: bool) -> None:
        state = self.meter.state
        self.reporter.export_callbacks()
        self.checkpointer.save(state, self.meter.totals, resumable)
        self.saved = self._now()

    def _now(self) -> tuple[int, int]:
        """The main rank's, as a script may log on that one alone."""
        state = self.meter.state
        return state.global_step, current_world().gather(len(state.log_history))[0]
