"""How much compiling a run repays. That follows from its size and from no clock, so that a resume chooses the same."""

import torch

from gaudi_core.common.console import say
from gaudi_core.common.errors import first_line
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import DEFAULT_MAX_SHAPES, Runtime
from gaudi_core.training.batching import TrainingOrder
from gaudi_core.training.task import Task

_MOST_SHAPES = 16
_FLOPS_TO_REPAY = 6e14  # for each thread. That is about an hour, of which compiling takes minutes and saves a tenth


def choose_compiling(task: Task, args: TrainingArguments, runtime: Runtime) -> None:
    """Changes only what the flags leave open. Call before the task is placed."""
    data, ranks = task.train_data, runtime.planned_world.size
    assert data is not None
    order = TrainingOrder(data.lengths, args, ranks)
    flops = order.total_steps / order.steps_per_epoch * int(data.lengths.sum()) * task.flops_per_token
    is_open = args.torch_compile is None and runtime.shares_host_memory and ranks == 1 and not args.deepspeed
    if is_open and task.gains_from_compiling and flops >= _FLOPS_TO_REPAY * torch.get_num_threads():
        _start_compiling(runtime)
    if runtime.max_shapes is not None and args.max_shapes is None and not runtime.replays_training:
        runtime.max_shapes = shapes_for(order.total_steps)  # not for a replay, whose shapes each take memory


def shapes_for(steps: int) -> int:
    """Each shape is compiled once, and saves padding in every step. One of them is for evaluation."""
    return max(DEFAULT_MAX_SHAPES, 1 + min(_MOST_SHAPES, int((steps + 0.5) ** (1 / 3))))


def _start_compiling(runtime: Runtime) -> None:
    earlier = runtime.mode, runtime.max_shapes
    runtime.set_mode("compile")
    if not runtime.is_dry:
        try:
            torch.compile(torch.neg, backend=runtime.compile_backend())(torch.ones(1))
        except Exception as error:  # most often there is no C++ compiler
            runtime.mode, runtime.max_shapes = earlier
            runtime.record.fall_back("compile mode", "eager mode", first_line(getattr(error, "inner_exception", error)))
            return
    say("This run is long enough to gain from compiling, so its first steps are slow. --torch_compile False skips that")
