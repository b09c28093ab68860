"""Saving a checkpoint when one is due, or when an evaluation has just scored best."""

from dataclasses import dataclass

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.checkpointer import Checkpointer
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.intervals import Intervals
from gaudi_core.training.meter import Meter


@dataclass
class Saving(Hook):
    meter: Meter
    intervals: Intervals
    checkpointer: Checkpointer
    args: TrainingArguments
    runtime: Runtime

    def after_update(self, step: int) -> None:
        state = self.meter.state
        if self.intervals.saves(step) or (state.best_global_step == step and state.best_model_checkpoint):
            self.meter.pause()
            self.checkpointer.save(state, self.meter.totals, resumable=not self.args.save_only_model)
            self.runtime.reseed_dropout()  # as a run that resumes from here will
