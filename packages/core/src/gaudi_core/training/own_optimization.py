"""Checking a script's own optimizer and scheduler against the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime import hpu_kernels
from gaudi_core.training import optimizers, schedulers
from gaudi_core.training.optimization import COUNTS
from gaudi_core.training.schedulers import Schedule

_OPTIMIZER_FLAGS = ("optim", "optim_args", "learning_rate", *optimizers.ADAMW_FLAGS)
_ELEMENTWISE = ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")


@contextmanager
def following_the_move(optimizer: Optimizer | None, model: nn.Module) -> Iterator[None]:
    """Place the model within it. That makes new parameters on a Gaudi, which an earlier optimizer must be handed."""
    names = {weight: name for name, weight in model.named_parameters()}
    yield
    now = dict(model.named_parameters(remove_duplicate=False))
    for group in optimizer.param_groups if optimizer else ():
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = now.get(names.get(old, ""), old)
            if optimizer and (state := optimizer.state.pop(old, None)):
                optimizer.state[new] = {
                    key: each.to(new.device) if isinstance(each, Tensor) and key not in COUNTS else each
                    for key, each in state.items()
                }


def checked(schedule: Schedule, model: nn.Module, args: TrainingArguments) -> Schedule:
    """A scheduler that comes alone brings its optimizer."""
    scheduler = schedule.scheduler
    driven = getattr(scheduler, "optimizer", schedule.optimizer)
    optimizer = driven if schedule.optimizer is None else schedule.optimizer
    if optimizer is None and scheduler is None:
        return schedule
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"The script's optimizer must be a torch.optim.Optimizer, and is a {name}.")
    if driven is not optimizer:
        raise UserError(
            f"The script's {type(scheduler).__name__} sets the rate of another optimizer. Build it on this."
        )
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam) or "train_mode" in optimizer.param_groups[0]:
        raise UserError(
            f"{name} is not supported: an update is one step on dense gradients, of the weights that are evaluated. "
            "Choose another optimizer."
        )
    known = set(model.parameters())
    if strangers := sum(each not in known for group in optimizer.param_groups for each in group["params"]):
        raise UserError(
            f"{strangers} of the weights in the script's {name} are not the model's. Make each a parameter of the "
            "model, and build the optimizer once the model is on its device, as create_optimizer does."
        )
    if not optimizers.is_from_flags(optimizer):
        _announce(args, _OPTIMIZER_FLAGS, name)
    if scheduler is not None and not schedulers.is_from_flags(scheduler):
        _announce(args, schedulers.SCHEDULE_FLAGS, type(scheduler).__name__)
    return schedule._replace(optimizer=optimizer)


def _announce(args: TrainingArguments, names: tuple[str, ...], own: str) -> None:
    if given := [f"--{entry.name}" for entry in args.changed_flags() if entry.name in names]:
        notice(f"The script's own {own} runs, so only the script can give effect to {', '.join(given)}.")


def require_elementwise(optimizer: Optimizer, sharder: str) -> None:
    """A rank's piece of the weights is flat, so an optimizer that looks at a weight's shape or norm would go wrong."""
    is_known = any(type(optimizer) is getattr(optim, name) for name in _ELEMENTWISE)
    if not is_known and not hpu_kernels.is_fused_adamw(optimizer):
        raise UserError(
            f"{type(optimizer).__name__} is not supported under {sharder}, which hands it flat pieces of the weights. "
            "Use AdamW, SGD or RMSprop, or train without sharding."
        )
