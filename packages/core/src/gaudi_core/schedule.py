"""What happens at each step: its learning rate, and whether it logs, evaluates or saves."""

import math

from gaudi_core.arguments import TrainingArguments
from gaudi_core.batching import ceil
from gaudi_core.console import notice
from gaudi_core.distributed.zero_config import ZeroConfig


class Schedule:
    """Pure functions of the step, so a resume has no scheduler state to restore."""

    def __init__(
        self, args: TrainingArguments, total_steps: int, steps_per_epoch: int, zero: ZeroConfig | None = None
    ) -> None:
        self._args = args
        self._total = total_steps
        self._per_epoch = steps_per_epoch
        self.warmup_steps = self._steps(args.warmup_steps) or ceil(args.warmup_ratio * total_steps)
        self.logging_steps = self._steps(args.logging_steps)
        self.eval_steps = self._steps(args.eval_steps or args.logging_steps)
        self.save_steps = self._steps(args.save_steps)
        self._files_rate = None
        if zero is not None:
            from gaudi_core.distributed.zero_library import scheduled_rate

            self._files_rate = scheduled_rate(zero, args.learning_rate, self.warmup_steps, total_steps)
            if self._files_rate and any(entry.name == "lr_scheduler_type" for entry in args.changed_flags()):
                notice(f"--lr_scheduler_type has no effect, since {zero.name} has a scheduler.")

    def _steps(self, count_or_share: float) -> int:
        return ceil(count_or_share * self._total if count_or_share < 1 else count_or_share)

    def learning_rate(self, steps_done: int) -> float:
        """The rate of the next update. The curves are those of transformers' schedulers of the same names."""
        if self._files_rate:
            return self._files_rate(steps_done)
        peak, kind = self._args.learning_rate, self._args.lr_scheduler_type
        if steps_done < self.warmup_steps:
            return peak * steps_done / self.warmup_steps
        progress = (steps_done - self.warmup_steps) / max(1, self._total - self.warmup_steps)
        if kind == "linear":
            return peak * (1 - progress)
        if kind == "polynomial":
            floor = min(1e-7, peak)
            return floor + (peak - floor) * (1 - progress)
        if kind in ("cosine", "cosine_with_restarts"):
            return peak * (1 + math.cos(math.pi * progress)) / 2
        if kind == "inverse_sqrt":
            timescale = self.warmup_steps or 10_000
            return peak / math.sqrt((steps_done - self.warmup_steps + timescale) / timescale)
        return peak

    def logs(self, step: int) -> bool:
        first = step == 1 and self._args.logging_first_step
        return first or self._due(self._args.logging_strategy, self.logging_steps, step)

    def evaluates(self, step: int) -> bool:
        strategy = self._args.eval_strategy
        if strategy == "no" or (step / self._per_epoch if strategy == "epoch" else step) < self._args.eval_delay:
            return False
        return step == self._total or self._due(strategy, self.eval_steps, step)

    def saves(self, step: int) -> bool:
        strategy = self._args.save_strategy
        if step == self._total:
            return strategy in ("steps", "epoch") or self._args.save_last_ckpt
        return self._due(strategy, self.save_steps, step)

    def _due(self, strategy: str, interval: int, step: int) -> bool:
        if strategy == "epoch":
            return step % self._per_epoch == 0 or step == self._total
        return strategy == "steps" and interval > 0 and step % interval == 0
