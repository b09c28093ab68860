"""Learning-rate schedules: transformers' own, or that of a DeepSpeed file."""

import inspect
from typing import Any, NamedTuple
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import SchedulerType
from transformers import optimization as stock

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, suggestion
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.optimizers import FOLLOW_A_METRIC
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.zero_library import scheduled_rate
from gaudi_core.training.batching import ceil, count_steps
from gaudi_core.training.direction import greater_is_better

SCHEDULE_FLAGS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_SET_BY_THE_RUN = ("optimizer", "num_warmup_steps", "num_training_steps", "last_epoch")
_POLYNOMIAL_END = 1e-7
_from_flags: WeakSet[Any] = WeakSet()


class Schedule(NamedTuple):
    """How many updates a run has, and what a script brings in place of the flags' optimizer and scheduler."""

    total_steps: int
    optimizer: Optimizer | None = None
    scheduler: LRScheduler | None = None


class _FromFile(LambdaLR):
    """Its function gives the rate itself, and not a factor."""

    def get_lr(self) -> list[Any]:
        return [rate(self.last_epoch) for rate in self.lr_lambdas]


def follows_metric(scheduler: object) -> bool:
    """If so, it steps after each evaluation, and not after each update."""
    return isinstance(scheduler, ReduceLROnPlateau | stock.GreedyLR)


def is_from_flags(scheduler: object) -> bool:
    return scheduler in _from_flags


def count_warmup(args: TrainingArguments, total_steps: int) -> int:
    return count_steps(args.warmup_steps, total_steps) or ceil(args.warmup_ratio * total_steps)


def default_scheduler(
    optimizer: Optimizer, args: TrainingArguments, total_steps: int, zero: ZeroConfig | None = None
) -> LRScheduler:
    """That of `--lr_scheduler_type`, with each group's rate as its peak, unless the DeepSpeed file has its own."""
    if any(group["lr"] is None for group in optimizer.param_groups):
        raise UserError(
            f"{type(optimizer).__name__} has no rate for a schedule. Give it one, or a scheduler of its own."
        )
    warmup_steps = count_warmup(args, total_steps)
    if zero is not None and (from_file := scheduled_rate(zero, args.learning_rate, warmup_steps, total_steps)):
        for entry in args.changed_flags():
            if entry.name.startswith("lr_scheduler_"):
                notice(f"--{entry.name} has no effect, since {zero.name} has a scheduler.")
        scheduler: LRScheduler = _FromFile(optimizer, from_file)
    else:
        scheduler = _stock_scheduler(optimizer, args, warmup_steps, total_steps)
    _from_flags.add(scheduler)
    return scheduler


def _stock_scheduler(optimizer: Optimizer, args: TrainingArguments, warmup_steps: int, total_steps: int) -> LRScheduler:
    kind, options = args.lr_scheduler_type, _checked_options(args)
    is_flat = kind == "polynomial" and "lr_end" not in options and optimizer.defaults["lr"] <= _POLYNOMIAL_END
    if kind == "constant" or is_flat:  # transformers would drop the first one's warm-up, and refuse the second
        kind = "constant_with_warmup"
    if kind in FOLLOW_A_METRIC and warmup_steps:
        notice(f"--lr_scheduler_type {kind} has no warm-up, so --warmup_steps and --warmup_ratio have no effect.")
    # One curve divides by the steps after warm-up, and another warns if it is told its length twice.
    length = None if "num_stable_steps" in options else max(total_steps, warmup_steps + 1)
    try:
        scheduler: Any = stock.get_scheduler(kind, optimizer, warmup_steps, length, options)
        for curve in getattr(scheduler, "lr_lambdas", ())[:1]:  # some values are first used after warm-up
            for step in (warmup_steps, total_steps):
                float(curve(step))
    except (ValueError, TypeError, ArithmeticError) as error:
        raise UserError(
            f"--lr_scheduler_type {kind} cannot run with --lr_scheduler_kwargs {args.lr_scheduler_kwargs or {}}: "
            f"{first_line(error)}."
        ) from error
    if kind == "greedy" and scheduler.min_lrs[0] > optimizer.param_groups[0]["lr"]:
        notice(f"greedy lowers no rate that is under its min_lr, {scheduler.min_lrs[0]}. See --lr_scheduler_kwargs.")
    return scheduler  # type: ignore[no-any-return]


def _checked_options(args: TrainingArguments) -> dict[str, Any]:
    kind, options = args.lr_scheduler_type, args.scheduler_options()
    by_metric = {"reduce_lr_on_plateau": ReduceLROnPlateau, "greedy": stock.GreedyLR}
    maker: Any = by_metric.get(kind) or stock.TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(kind)]
    known = {name: each for name, each in inspect.signature(maker).parameters.items() if name not in _SET_BY_THE_RUN}
    idle = list(options) if kind.startswith("constant") else []
    for name, value in options.items() if not idle else ():
        if name not in known:
            takes = f" It takes {', '.join(known) or 'none'}."
            raise UserError(f"--lr_scheduler_kwargs has {name}, which {kind} lacks.{suggestion(name, known) or takes}")
        is_text = isinstance(known[name].default, str)
        if isinstance(value, str) != is_text or (value is None and known[name].default is not None):
            raise UserError(f"{name} in --lr_scheduler_kwargs must be {'text' if is_text else 'a number'}: {value!r}.")
    idle += ["num_cycles"] * ("num_cycles" in options and options.get("decay_type", "cosine") != "cosine")
    idle += ["window_size"] * ("window_size" in options and not options.get("smooth"))
    if idle:
        notice(f"{', '.join(idle)} in --lr_scheduler_kwargs has no effect on this {kind} schedule.")
    if kind in FOLLOW_A_METRIC:
        mode = "max" if greater_is_better(args) else "min"
        if options.setdefault("mode", mode) != mode:
            raise UserError(
                f"--lr_scheduler_kwargs has the mode {options['mode']}, but the best {args.metric_for_best_model} is "
                f"the {mode}. Remove the mode, or set --metric_for_best_model or --greater_is_better."
            )
    return options
