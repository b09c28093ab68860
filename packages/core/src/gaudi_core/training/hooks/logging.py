"""Log lines, and where they go: the run's history, the console and TensorBoard."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.output import check_writable
from gaudi_core.storage.state import TrainerState
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.intervals import Intervals
from gaudi_core.training.meter import Meter, memory_metrics

_SHOWN_ELSEWHERE = ("step", "(GB)", "_per_second", "_runtime", "_samples", "_duration")


class Reporter:
    """Sends log entries to the console and to TensorBoard."""

    def __init__(self, args: TrainingArguments, runtime: Runtime) -> None:
        self._runtime = runtime
        wanted = set(["all"] if args.report_to is None else args.report_to)
        installed = importlib.util.find_spec("tensorboard") is not None
        if "tensorboard" in wanted and not installed:
            raise UserError("--report_to tensorboard needs TensorBoard. Run `pip install tensorboard`.")
        if others := wanted - {"all", "none", "tensorboard"}:
            notice(f"--report_to {' '.join(sorted(others))} has no effect: TensorBoard is the only target.")
        self._uses_tensorboard = installed and bool(wanted & {"all", "tensorboard"})
        self._folder = Path(args.logging_dir or Path(args.output_dir, "runs"))
        if self._uses_tensorboard:
            check_writable(self._folder, "--logging_dir")
        self._writer: Any = None

    @contextmanager
    def opened(self, steps_done: int) -> Iterator[None]:
        if self._uses_tensorboard and current_world().is_main:
            from torch.utils.tensorboard import SummaryWriter

            # Hides what an earlier run logged past this step, which would otherwise fold the curves back.
            self._writer = SummaryWriter(str(self._folder), purge_step=steps_done + 1)
        try:
            yield
        finally:
            if self._writer is not None:
                self._writer.close()

    def log(self, values: Mapping[str, float], state: TrainerState) -> None:
        entry = {"step": state.global_step, "epoch": state.epoch, **values, **memory_metrics(self._runtime)}
        state.log_history.append(entry)
        entry = {name: value for name, value in entry.items() if isinstance(value, int | float)}
        shown = [f"{name} {value:.4g}" for name, value in entry.items() if not name.endswith(_SHOWN_ELSEWHERE)]
        say("  ".join([f"step {entry['step']}/{state.max_steps}", *shown]))
        if self._writer is not None:
            for name, value in entry.items():
                if name != "step":
                    tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                    self._writer.add_scalar(tag, value, entry["step"])
            self._writer.flush()


class Logging(Hook):
    def __init__(self, meter: Meter, intervals: Intervals, last_rate: Callable[[], float], reporter: Reporter) -> None:
        self._meter, self._intervals, self._last_rate, self._reporter = meter, intervals, last_rate, reporter
        meter.stopwatch.read()
        self._last = 0, meter.stopwatch.whole.seconds
        """This process's steps at the last line, and the seconds that they took."""

    def after_update(self, step: int) -> None:
        if self._intervals.logs(step):
            entry, whole = self._meter.take_losses(), self._meter.stopwatch.whole
            entry["learning_rate"] = self._last_rate()
            steps, seconds = whole.work["steps"], whole.seconds - whole.paused_seconds
            entry["step_time"] = round((seconds - self._last[1]) / (steps - self._last[0]), 4)
            self._last = steps, seconds
            self._reporter.log(entry, self._meter.state)
