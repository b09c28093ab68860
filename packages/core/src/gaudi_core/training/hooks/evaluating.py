"""Evaluating during training."""

from dataclasses import dataclass

from gaudi_core.runtime.world import current_world
from gaudi_core.training.evaluation import Evaluator
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.best import BestModel
from gaudi_core.training.hooks.intervals import Intervals
from gaudi_core.training.hooks.logging import Reporter
from gaudi_core.training.meter import Meter
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import Examples


@dataclass
class Evaluating(Hook):
    meter: Meter
    intervals: Intervals
    evaluator: Evaluator
    data: Examples
    strategy: Strategy
    reporter: Reporter
    best: BestModel

    def after_update(self, step: int) -> None:
        if self.intervals.evaluates(step):
            self.meter.pause()
            self.strategy.sync_buffers()
            metrics = self.evaluator.evaluate(self.data, final=False).metrics
            metrics = current_world().gather(metrics)[0]  # a user's metric may be random, and all must agree
            self.reporter.log(metrics, self.meter.state)
            self.best.record(self.meter.state, metrics)
            if self.strategy.optimization.follows_metric:
                self.strategy.optimization.observe(self.best.value(metrics))
