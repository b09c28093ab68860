"""The profiler window of `--profiling_steps`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gaudi_core.common.console import say
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world


@contextmanager
def profiled(args: TrainingArguments, runtime: Runtime, warmup: int, steps: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    if steps == 0 or not current_world().is_main:
        yield lambda: None
        return
    folder = Path(args.output_dir, "profile")
    with torch.profiler.profile(
        activities=runtime.profiler_activities(),
        schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=steps, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder)),
        record_shapes=args.profiling_record_shapes,
        with_stack=args.profiling_with_stack,
    ) as profiler:
        yield profiler.step
    say(f"Profiler traces are in {folder}")
