"""Building the optimizer that the flags name, in the form that suits the device."""

import inspect
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime import hpu_kernels
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept

Groups = list[dict[str, Any]]
ADAMW_FLAGS = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_from_flags: WeakSet[Optimizer] = WeakSet()


def is_from_flags(optimizer: Optimizer) -> bool:
    return optimizer in _from_flags


def create_optimizer(
    groups: Groups, args: TrainingArguments, runtime: Runtime, steps_in_parts: bool = False
) -> Optimizer:
    """With `steps_in_parts`, an update calls `step` several times, each for some weights."""
    optimizer = _adamw(groups, args, runtime, steps_in_parts) if args.uses_adamw else _stock_optimizer(groups, args)
    _from_flags.add(optimizer)
    return optimizer


def steps_on_host(runtime: Runtime) -> bool:
    return bool(runtime.record.zero and runtime.record.zero.offloads("optimizer"))


def _adamw(groups: Groups, args: TrainingArguments, runtime: Runtime, steps_in_parts: bool) -> Optimizer:
    """The device's fastest."""
    record = runtime.record
    options: Any = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if steps_on_host(runtime):
        optimizer = torch.optim.AdamW(groups, **options)
        for group in optimizer.param_groups:  # only now, as the weights that it was given are on the device
            group["fused"] = True
        return optimizer
    if runtime.device.type != "hpu":
        capturable = runtime.replays_training and runtime.device.type == "cuda"
        return torch.optim.AdamW(groups, fused=True, capturable=capturable, **options)
    if runtime.config.use_fused_adam:
        if steps_in_parts:
            record.fall_back("FusedAdamW", "torch.optim.AdamW", "it would count each of ZeRO-3's parts as a step")
        elif accept(runtime, "FusedAdamW", hpu_kernels.check_fused_adamw(runtime.device), fallback="torch.optim.AdamW"):
            # It takes one dtype in a group. DeepSpeed hands it fp32 copies.
            return hpu_kernels.fused_adamw(groups if record.zero else _by_dtype(groups), **options)
    return torch.optim.AdamW(groups, **options)


def _by_dtype(groups: Groups) -> Groups:
    return [
        group | {"params": [weight for weight in group["params"] if weight.dtype == dtype]}
        for group in groups
        for dtype in dict.fromkeys(weight.dtype for weight in group["params"])
    ]


def _stock_optimizer(groups: Groups, args: TrainingArguments) -> Optimizer:
    """With the settings that transformers' `Trainer` gives it."""
    from transformers import Trainer

    given = args.optimizer_options()
    flags: Any = SimpleNamespace(**args.to_dict())
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(flags)
        optimizer: Optimizer = kind(groups, **options)
    except (ImportError, ValueError, TypeError) as error:
        settings = f" with --optim_args {args.optim_args}" * bool(given)
        raise UserError(f"--optim {args.optim} cannot run{settings}: {first_line(error)}") from error
    flags.optim_args = None
    always = Trainer.get_optimizer_cls_and_kwargs(flags)[1]
    for name, text in given.items():
        if name in ("lr", "weight_decay"):  # each group has its own
            raise UserError(f"--optim_args cannot set {name}. Use --{'learning_rate' if name == 'lr' else name}.")
        if name not in options or (name in always and options[name] == always[name]):
            if name not in inspect.signature(kind).parameters:
                raise UserError(f"--optim_args has {name}, which {args.optim} lacks. Remove it.")
            notice(f"{name}={text} in --optim_args has no effect: transformers does not hand it to {args.optim}.")
        elif isinstance(options[name], bool) and text.lower() not in ("true", "1", "yes", "false", "0", "no"):
            raise UserError(f"{name} in --optim_args must be true or false, got {text}.")
    if "betas" not in options:
        for entry in args.changed_flags():
            if entry.name.startswith("adam_"):
                notice(f"--{entry.name} has no effect on --optim {args.optim}.")
    return optimizer


def decay_groups(model: nn.Module, parameters: list[nn.Parameter], weight_decay: float) -> Groups:
    """Biases and norms do not decay."""
    exempt = {
        id(weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if "bias" in name or "Norm" in type(module).__name__
    }
    groups = [
        {"params": [weight for weight in parameters if id(weight) not in exempt], "weight_decay": weight_decay},
        {"params": [weight for weight in parameters if id(weight) in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]  # FusedAdamW crashes on an empty group
