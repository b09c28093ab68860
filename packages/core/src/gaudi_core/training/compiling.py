"""How much compiling a run repays. It follows from the run's size and no clock, so that a resume chooses alike."""

import math

import torch

from gaudi_core.common.console import say
from gaudi_core.common.errors import first_line
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import DEFAULT_MAX_SHAPES, Runtime
from gaudi_core.training.batching import TrainingOrder
from gaudi_core.training.task import Task

# Rough rates in FLOP/s, which need only tell minutes from hours. An accelerator's is an assumption.
_THREAD_RATE, _ACCELERATOR_RATE = 1.6e11, 1e14
_SECONDS_TO_REPAY = 3600  # compiling takes a CPU some minutes, and saves about a tenth
_SECONDS_PER_SHAPE = 60
_PADDING_OF_ONE_SHAPE = 0.5  # and of n shapes, an nth of that
_MOST_SHAPES = 16


def choose_compiling(task: Task, args: TrainingArguments, runtime: Runtime) -> None:
    """Changes only what the flags leave open. Call before the task is placed."""
    data, ranks = task.train_data, runtime.planned_world.size
    assert data is not None
    order = TrainingOrder(data.lengths, args, ranks)
    flops = order.total_steps / order.steps_per_epoch * int(data.lengths.sum()) * task.flops_per_token
    is_lone_cpu = runtime.shares_host_memory and ranks == 1  # ranks must agree, whatever their threads
    seconds = flops / ranks / (_THREAD_RATE * torch.get_num_threads() if is_lone_cpu else _ACCELERATOR_RATE)
    is_open = args.torch_compile is None and is_lone_cpu and not args.deepspeed
    if is_open and task.gains_from_compiling and seconds >= _SECONDS_TO_REPAY:
        _start_compiling(runtime)
    if runtime.max_shapes is not None and args.max_shapes is None and not runtime.replays_training:
        runtime.max_shapes = shapes_for(seconds)  # not for a replay, whose shapes each take memory


def shapes_for(seconds: float) -> int:
    """As many as make padding and compiling together take least time, and one for evaluation."""
    best = math.sqrt(seconds * _PADDING_OF_ONE_SHAPE / _SECONDS_PER_SHAPE)
    return max(DEFAULT_MAX_SHAPES, 1 + min(_MOST_SHAPES, int(best)))


def _start_compiling(runtime: Runtime) -> None:
    runtime.set_mode("compile")
    if not runtime.is_dry:
        try:
            torch.compile(torch.neg, backend=runtime.compile_backend())(torch.ones(1))
        except Exception as error:  # most often there is no C++ compiler
            runtime.set_mode("eager")
            runtime.record.fall_back("compile mode", "eager mode", first_line(getattr(error, "inner_exception", error)))
            return
    say("This run is long enough to gain from compiling, so its first steps are slow. --torch_compile False skips that")
