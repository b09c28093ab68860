"""Where log lines go: the console and TensorBoard."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gaudi_core.arguments import TrainingArguments
from gaudi_core.console import notice, say
from gaudi_core.errors import UserError
from gaudi_core.output import check_writable
from gaudi_core.runtime.base import Runtime

_SHOWN_ELSEWHERE = ("step", "(GB)", "_per_second", "_runtime", "_samples", "_duration")


def memory_metrics(runtime: Runtime) -> dict[str, float]:
    names = ("memory_allocated (GB)", "max_memory_allocated (GB)", "total_memory_available (GB)")
    return {name: round(size / 2**30, 2) for name, size in zip(names, runtime.memory(), strict=True)}


class Reporter:
    def __init__(self, args: TrainingArguments) -> None:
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

    def open(self, steps_done: int) -> None:
        if self._uses_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # Hides what an earlier run logged past this step, which would otherwise fold the curves back.
            self._writer = SummaryWriter(str(self._folder), purge_step=steps_done + 1)

    def log(self, entry: Mapping[str, float], total_steps: int) -> None:
        entry = {name: value for name, value in entry.items() if isinstance(value, int | float)}
        shown = [f"{name} {value:.4g}" for name, value in entry.items() if not name.endswith(_SHOWN_ELSEWHERE)]
        say("  ".join([f"step {entry['step']}/{total_steps}", *shown]))
        if self._writer is not None:
            for name, value in entry.items():
                if name != "step":
                    tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                    self._writer.add_scalar(tag, value, entry["step"])
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
