"""Telling callbacks of steps and epochs. What they answer decides what the hooks after these do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.meter import Meter
from gaudi_core.training.reporting import Reporter
from gaudi_core.training.step import Step
from gaudi_core.training.strategies.base import Strategy

OPTIMIZER_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


@dataclass
class StepEvents(Hook):
    reporter: Reporter
    step: Step
    strategy: Strategy

    def __post_init__(self) -> None:
        self.strategy.is_stepping = False  # a capture's trial step has changed nothing
        self.step.between_batches = partial(self.reporter.fire, "on_substep_end")

    def before_update(self, step: int) -> None:
        self.reporter.fire("on_step_begin")
        self.strategy.around_optimizer = self._around_optimizer if self.reporter.is_heard(*OPTIMIZER_EVENTS) else None

    @contextmanager
    def _around_optimizer(self) -> Iterator[None]:
        self.reporter.fire(OPTIMIZER_EVENTS[0])
        yield
        self.reporter.fire(OPTIMIZER_EVENTS[1])

    def after_update(self, step: int) -> None:
        self.strategy.is_stepping = False
        self.reporter.fire("on_step_end")


@dataclass
class EpochEnd(Hook):
    reporter: Reporter
    meter: Meter

    def after_update(self, step: int) -> None:
        control = self.reporter.control
        if self.meter.ends_epoch or control.should_epoch_stop or control.should_training_stop:
            self.reporter.fire("on_epoch_end")
