"""The whole step on the device, checked on a tiny model before a real one trains.

It finds what no check of one kernel can: an op, a cast or a random mask that goes wrong only within a real update.
"""

import hashlib
import io
import json
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.versions import package_versions
from gaudi_core.config.arguments import DeviceArguments, TrainingArguments
from gaudi_core.config.caches import cache_folder
from gaudi_core.config.environment import LIST_VARIABLES
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.runtime.hpu_autocast import keeping_autocast
from gaudi_core.runtime.world import World, alone, current_world
from gaudi_core.storage.state import Counters
from gaudi_core.training.placement import compiles_blocks_apart, place
from gaudi_core.training.replayed import create_step
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import StepSeed, Task
from gaudi_core.training.updates import Update

__all__ = ["ROWS", "Trial", "check_steps"]

SKIP_VARIABLE = "GAUDI_SKIP_STEP_CHECK"
ROWS = 6
_DROPOUT = 0.5
_STEP = 0.01
"""How far an update moves the weights."""
# With these an update is a step along the clipped gradient, so the weights show it however the step was launched.
_DESCENT: dict[str, Any] = {"adam_beta1": 0.0, "adam_beta2": 0.0, "adam_epsilon": 1.0, "max_grad_norm": 0.01}
_TOLERANCES = {"fp32": 0.02, "bf16": 0.25, "fp8": 0.5}
"""Of one weight's gradient. The loss gets a quarter of it."""
_SLOPE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Trial:
    """A recipe in miniature."""

    name: str
    build: Callable[[Runtime, float], Task]
    """Takes a dropout rate. The task has a random model of a few layers, and `ROWS` rows of training data."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """The recipe's own, which `build` finds in `runtime.args`."""


class _Result(NamedTuple):
    loss: float
    norm: float
    change: dict[str, Tensor]


class _Reference(CpuRuntime):
    __init__ = Runtime.__init__  # without tuning the process's allocator for a CPU run


class _Run:
    """A trial's task with a real step."""

    def __init__(self, trial: Trial, runtime: Runtime, dropout: float) -> None:
        assert isinstance(runtime.args, TrainingArguments)
        torch.manual_seed(0)
        self.task, self._runtime, self._visit = trial.build(runtime, dropout), runtime, StepSeed(0, 0, 0)
        place(self.task, runtime)
        self.trained = self.task.trained_weights()
        # Some start at zero, which would hide the gradient of others.
        generator = torch.Generator().manual_seed(0)
        noise = {name: torch.randn(each.shape, generator=generator) for name, each in self.trained.items()}
        self.move(noise, 0.05)

        data = self.task.train_data
        assert data is not None
        halves = [range(ROWS // 2), range(ROWS // 2, ROWS)]
        shapes = [data.needs(rows) for rows in halves]
        if runtime.max_shapes is not None:  # one for both, with room to spare in every size
            shapes = [tuple(int(max(sizes)) + 2 for sizes in zip(*shapes, strict=True))] * 2
        batches = [data.collate(rows, shape, self._visit) for rows, shape in zip(halves, shapes, strict=True)]
        accumulates = runtime.args.gradient_accumulation_steps > 1
        self._updates = [batches, batches[::-1]] if accumulates else [[batch] for batch in batches]
        self._strategy = Strategy(runtime)
        self._step = create_step(self.task, runtime.args, runtime, self._strategy, Schedule(1))
        self._step.start(batches)

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.trained.items()}

    @torch.no_grad()
    def move(self, change: Mapping[str, Tensor], factor: float) -> None:
        for name, weight in self.trained.items():
            weight.add_(self._runtime.to_device(change[name] * factor))
        self._runtime.mark_step()

    def update(self, index: int = 0, step: float = _STEP, seed: int | None = 0) -> _Result:
        if seed is not None:
            torch.manual_seed(seed)
        before = self.weights()
        for group in self._strategy.optimization.optimizer.param_groups:
            group["lr"] = step / _DESCENT["max_grad_norm"]
        self._step.set_counters(Counters())
        self._step.update(Update.start(1, self._updates[index], World())())
        change = {name: weight - before[name] for name, weight in self.weights().items()}
        return _Result(self._step.read_counters().loss_sum, self._step.grad_norm.item(), change)


def _own_runtime(kind: type[Runtime], runtime: Runtime, settings: Mapping[str, Any]) -> Runtime:
    """A runtime of the trial's own, so that the run's record knows nothing of it."""
    args = TrainingArguments(do_train=True, **_DESCENT)
    vars(args).update(settings)
    return kind(args, replace(runtime.config, use_torch_autocast=False))


def _settings(trial: Trial, runtime: Runtime, is_regional: bool) -> dict[str, Any]:
    args = runtime.args
    settings = {entry.name: getattr(args, entry.name) for entry in fields(DeviceArguments)}
    # fp16 needs DeepSpeed's loss scale, and a user's op lists need not suit the trial's model. Both run in fp32.
    has_lists = runtime.device.type == "hpu" and any(map(os.environ.get, LIST_VARIABLES))
    settings |= {"bf16": runtime.dtype == torch.bfloat16 and not has_lists, "fp16": False, "cache_size_limit": None}
    settings["gradient_accumulation_steps"] = min(getattr(args, "gradient_accumulation_steps", 1), 2)
    if isinstance(args, TrainingArguments):
        settings["gradient_checkpointing"] = args.gradient_checkpointing
        settings["use_hpu_graphs_for_training"] &= runtime.record.zero is None
        settings["cuda_graphs"] = args.cuda_graphs and runtime.replays_training
    else:  # HPU graphs would give way to it
        settings["gradient_checkpointing"] = not args.use_hpu_graphs_for_training
    return settings | {"use_regional_compilation": is_regional} | dict(trial.flags)


def _compare(trial: Trial, runtime: Runtime, settings: Mapping[str, Any], checks_sharing: bool) -> str | None:
    """Two updates without dropout, against the CPU's in fp32, op by op and on exact shapes."""
    on_device = _Run(trial, _own_runtime(type(runtime), runtime, settings), 0)
    same_batches = {"gradient_accumulation_steps": settings["gradient_accumulation_steps"]}
    on_cpu = _Run(trial, _own_runtime(_Reference, runtime, {**trial.flags, **same_batches}), 0)
    offsets: dict[type, set[object]] = {}
    for block in on_device.task.blocks if checks_sharing else ():
        block.register_forward_pre_hook(
            lambda each, inputs: offsets.setdefault(type(each), set()).add(_offsets(inputs))
        )
    precision = "fp8" if settings.get("fp8") else "bf16" if settings["bf16"] else "fp32"
    tolerance, allowed = _TOLERANCES[precision], f"more than rounding to {precision} explains"
    for index in range(2):
        found, wanted, where = on_device.update(index), on_cpu.update(index), f"in update {index + 1}"
        if not abs(found.loss - wanted.loss) <= tolerance / 4 * wanted.loss:  # also true of NaN
            return f"{where} the loss is {found.loss:.4g} and the CPU's {wanted.loss:.4g}, {allowed}"
        if not abs(found.norm - wanted.norm) <= tolerance * wanted.norm:
            return f"{where} the gradient's norm is {found.norm:.4g} and the CPU's {wanted.norm:.4g}, {allowed}"
        least = _STEP / len(wanted.change) ** 0.5 / 4  # some gradients are zero but for rounding
        errors = {
            name: float((found.change[name] - change).norm().nan_to_num(torch.inf) / change.norm().clamp(min=least))
            for name, change in wanted.change.items()
        }
        if errors[worst := max(errors, key=errors.__getitem__)] > tolerance:
            return f"{where} the gradient of {worst} is {errors[worst]:.0%} off the CPU's, {allowed}"
    if checks_sharing and not offsets:
        return "no block is compiled"
    if apart := [kind.__name__ for kind, seen in offsets.items() if len(seen) > 1]:
        return f"each {apart[0]} gets its inputs at other offsets in memory, and so is compiled apart"
    return None


def _offsets(inputs: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(int(each.storage_offset()) for each in inputs if isinstance(each, Tensor))


def _check_masks(trial: Trial, runtime: Runtime, settings: Mapping[str, Any]) -> str | None:
    """With dropout no other device or graph draws the same masks, but the same graph with the same seed does.

    So the loss must fall along the gradient as steeply as its norm says. In fp32, where so small a fall shows.
    """
    run = _Run(trial, _own_runtime(type(runtime), runtime, {**settings, "bf16": False, "fp8": False}), _DROPOUT)
    first = run.update()
    run.move(first.change, -1)
    # Only the blocks are recomputed, and the head's gradient would drown theirs.
    inside = {id(weight) for block in run.task.blocks for weight in block.parameters()}
    direction = {name: each * (id(run.trained[name]) in inside) for name, each in first.change.items()}
    length = _norm(direction)
    promised, losses = first.norm * length / _norm(first.change) * _STEP, []
    for factor in (1, -2, 1):
        run.move(direction, factor * _STEP / length)
        losses.append(run.update(step=0).loss)
    after, before, again = losses
    later = run.update(step=0, seed=None).loss
    if later == again:
        return "with dropout, two updates in a row drew the same masks"
    if abs(again - first.loss) > _SLOPE_TOLERANCE * promised:
        raise _Unrepeatable
    if not abs((share := (before - after) / 2 / promised) - 1) <= _SLOPE_TOLERANCE:
        return (
            f"with dropout the loss falls along the gradient by {share:.0%} of what its norm promises, "
            "so the backward pass is wrong, or did not see the forward pass's masks"
        )
    return None


def _norm(tensors: Mapping[str, Tensor]) -> float:
    return float(torch.cat([each.flatten() for each in tensors.values()]).norm())


class _Unrepeatable(Exception):
    """The device draws other masks for the same seed. That is no fault, but leaves nothing to compare."""


@contextmanager
def _leaving_no_trace(runtime: Runtime) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(runtime.keeping_generators())
        undo.enter_context(keeping_autocast())
        undo.enter_context(alone())
        undo.enter_context(redirect_stderr(io.StringIO()))  # the run makes its own announcements
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if runtime.mode == "compile":
            from torch._dynamo import config

            undo.callback(setattr, config, "cache_size_limit", config.cache_size_limit)
            undo.callback(torch.compiler.reset)  # the trial's graphs would count against that limit
        yield


def _find_fault(trial: Trial, runtime: Runtime, is_regional: bool, checks_sharing: bool = False) -> str | None:
    settings = _settings(trial, runtime, is_regional)
    try:
        with _leaving_no_trace(runtime):
            return _compare(trial, runtime, settings, checks_sharing) or _check_masks(trial, runtime, settings)
    except _Unrepeatable:
        notice(f"The same seed gave other dropout masks, so those of {trial.name} could not be checked.")
        return None
    except Exception as error:  # a card's software raises any kind
        return f"it raised {type(error).__name__}: {first_line(error)}"


def check_steps(runtime: Runtime, *trials: Trial) -> dict[str, str | None]:
    """For `doctor`: what is wrong with each trial's step, or None. It tries both ways to compile a model."""
    compiles = runtime.mode == "compile"

    def check(trial: Trial) -> str | None:
        fault = _find_fault(trial, runtime, is_regional=True, checks_sharing=compiles)
        return fault or (_find_fault(trial, runtime, is_regional=False) if compiles and runtime.compiles_all else None)

    return {f"the step of {trial.name}": check(trial) for trial in trials}


def check_step_once(trial: Trial, package: str, args: TrainingArguments, runtime: Runtime, blocks: int) -> None:
    """Stop a run whose step is wrong on this device. A pass is remembered. All ranks must call.

    The trial is compiled as the real model with its number of `blocks` will be.
    """
    if runtime.device.type == "cpu" or args.skip_step_check or os.environ.get(SKIP_VARIABLE, "0") not in ("", "0"):
        return
    is_regional = compiles_blocks_apart(blocks, runtime)
    receipt = _receipt(trial, package, runtime, is_regional)
    if all(current_world().gather(receipt.exists())):
        return
    say("Checking the step on a tiny model, once for this machine, these versions and these settings")
    for rank, fault in enumerate(current_world().gather(_find_fault(trial, runtime, is_regional))):
        if fault:
            raise UserError(
                f"The step of {trial.name} fails its check{f' on rank {rank}' * bool(rank)}: {fault}. "
                "Try another mode, and report the output of `gaudi-core doctor` with the same device flags. "
                "--skip_step_check trains regardless."
            )
    try:
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    except OSError as error:
        notice(f"Cannot write to {receipt.parent} ({error.strerror}), so each run will check its step.")


def _receipt(trial: Trial, package: str, runtime: Runtime, is_regional: bool) -> Path:
    variables = {
        name: value for name, value in os.environ.items() if name.startswith("PT_") and name not in LIST_VARIABLES
    }
    machine = platform.node(), runtime.device_name(), package_versions(package), variables
    run = (
        trial.name,
        runtime.mode,
        current_world().local_size,
        _settings(trial, runtime, is_regional),
        runtime.config.to_dict(),
    )
    key = hashlib.sha256(json.dumps([machine, run], sort_keys=True).encode()).hexdigest()
    return cache_folder("step-checks", key)
