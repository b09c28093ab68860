"""Learning-rate schedules. Each is a function of the step, so a resume has no scheduler state to restore."""

import math
from collections.abc import Callable

from gaudi_core.common.console import notice
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.zero_library import scheduled_rate
from gaudi_core.training.batching import ceil, count_steps

Schedule = Callable[[int], float]
"""From the number of updates that are done to the rate of the next."""


def create_schedule(args: TrainingArguments, total_steps: int, zero: ZeroConfig | None = None) -> Schedule:
    """That of `--lr_scheduler_type`, whose curves are transformers', unless the DeepSpeed file has its own."""
    peak, kind = args.learning_rate, args.lr_scheduler_type
    warmup_steps = count_steps(args.warmup_steps, total_steps) or ceil(args.warmup_ratio * total_steps)
    if zero is not None and (from_file := scheduled_rate(zero, peak, warmup_steps, total_steps)):
        if any(entry.name == "lr_scheduler_type" for entry in args.changed_flags()):
            notice(f"--lr_scheduler_type has no effect, since {zero.name} has a scheduler.")
        return from_file

    def rate(steps_done: int) -> float:
        if steps_done < warmup_steps:
            return peak * steps_done / warmup_steps
        progress = (steps_done - warmup_steps) / max(1, total_steps - warmup_steps)
        if kind == "linear":
            return peak * (1 - progress)
        if kind == "polynomial":
            floor = min(1e-7, peak)
            return floor + (peak - floor) * (1 - progress)
        if kind in ("cosine", "cosine_with_restarts"):
            return peak * (1 + math.cos(math.pi * progress)) / 2
        if kind == "inverse_sqrt":
            timescale = warmup_steps or 10_000
            return peak / math.sqrt((steps_done - warmup_steps + timescale) / timescale)
        return peak

    return rate
