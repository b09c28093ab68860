"""Evaluating during training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gaudi_core.runtime.failures import failing_together
from gaudi_core.runtime.world import current_world
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.best import BestModel
from gaudi_core.training.meter import Meter
from gaudi_core.training.reporting import Reporter
from gaudi_core.training.strategies.base import Strategy

Evaluate = Callable[[], dict[str, Any]]
"""Scores the model, logs the metrics and tells the callbacks."""


@dataclass
class Evaluating(Hook):
    meter: Meter
    reporter: Reporter
    evaluate: Evaluate
    strategy: Strategy
    best: BestModel

    def after_update(self, step: int) -> None:
        if self.reporter.control.should_evaluate:
            self.meter.pause()
            self.strategy.sync_buffers()
            with failing_together(Exception):
                metrics = self.evaluate()
            self.reporter.control.should_evaluate = False  # a script's own `evaluate` may not have said so
            # A user's metric may be random, or known to the main rank alone, and all must go on alike.
            metrics, self.reporter.control = current_world().gather((metrics, self.reporter.control))[0]
            self.best.record(self.meter.state, metrics)
            if self.strategy.optimization.follows_metric:
                self.strategy.optimization.observe(self.best.value(metrics))
