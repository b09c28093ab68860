"""Profiling the steps that `--profiling_steps` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.profiler import profiled


@dataclass
class Profiling(Hook):
    args: TrainingArguments
    runtime: Runtime

    @contextmanager
    def active(self) -> Iterator[None]:
        with profiled(self.args, self.runtime, self.args.profiling_warmup_steps, self.args.profiling_steps) as advance:
            self._advance = advance
            yield

    def after_update(self, step: int) -> None:
        self._advance()
