"""Log lines."""

from collections.abc import Callable
from typing import Any

from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.meter import Meter
from gaudi_core.training.reporting import Reporter

Log = Callable[[dict[str, Any]], None]


class Logging(Hook):
    def __init__(self, meter: Meter, reporter: Reporter, log: Log, last_rate: Callable[[], float]) -> None:
        self._meter, self._reporter, self._log, self._last_rate = meter, reporter, log, last_rate
        meter.stopwatch.read()
        self._last = 0, meter.stopwatch.whole.seconds
        """This process's steps at the last line, and the seconds that they took."""

    def after_update(self, step: int) -> None:
        if self._reporter.control.should_log and step > self._meter.totals.logged_step:
            entry, whole = self._meter.take_losses(), self._meter.stopwatch.whole
            entry["learning_rate"] = self._last_rate()
            steps, seconds = whole.work["steps"], whole.seconds - whole.paused_seconds
            entry["step_time"] = round((seconds - self._last[1]) / (steps - self._last[0]), 4)
            self._last = steps, seconds
            with self._reporter.telling():
                self._log(entry | self._meter.memory())
