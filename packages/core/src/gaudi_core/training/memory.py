"""Whether a job can fit its device, judged from the model's config before any weight is downloaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch

from gaudi_core.common.console import say
from gaudi_core.common.errors import refuse
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.pretrained import quiet_transformers

__all__ = ["Estimate", "Setup", "check_fit", "check_full_training", "empty_model"]

_CARDS_IN_A_SERVER = 8


@dataclass(frozen=True)
class Setup:
    """The choices that decide a job's memory."""

    batch_size: int
    value_bytes: int
    ranks: int = 1
    stage: int = 0
    recomputes: bool = False
    fp8: bool = False
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    fsdp: bool = field(default=False, kw_only=True)
    """If so, `stage` is 3, or 2 where the blocks stay whole between their two passes."""
    nf4: bool = field(default=False, kw_only=True)

    def share(self, size: float, from_stage: int) -> float:
        return size / self.ranks if self.stage >= from_stage else size

    def trained_bytes(self, weights: int) -> float:
        """The weights, their gradients and AdamW's moments."""
        if not self.stage:
            return 16.0 * weights
        if self.fsdp:  # all in fp32
            return weights * (16 / self.ranks + 4 * (self.stage < 3))
        state = 0 if self.offloads_optimizer else self.share(12, 1)
        return weights * (self.share(self.value_bytes, 3) + self.share(self.value_bytes, 2) + state)


Estimate = Callable[[Setup], float]
"""The bytes that one rank needs at the least."""


def empty_model(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """Its weights have shapes and no values."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]), quiet_transformers():
        return auto_class.from_config(type(config).from_dict(config.to_dict()), trust_remote_code=trust_remote_code)


def check_fit(estimate: Estimate, args: TrainingArguments, runtime: Runtime, offers_fp8: bool = False) -> None:
    """Refuse a job that cannot fit, and name the fewest flags with which it would."""
    zero, fsdp, world = runtime.record.zero, runtime.record.fsdp, runtime.planned_world
    setup = Setup(
        args.per_device_train_batch_size if args.do_train else args.per_device_eval_batch_size,
        runtime.dtype.itemsize,
        world.size,
        zero.stage if zero else 0,
        args.gradient_checkpointing,
        args.fp8,
        *(bool(zero and zero.offloads(what)) for what in ("optimizer", "param")),
        nf4=getattr(args, "load_in_4bit", False),
    )
    if fsdp:
        ranks = world.local_size if fsdp.is_hybrid else world.size
        setup = replace(setup, fsdp=True, ranks=ranks, stage=3 if fsdp.reshards_after_forward else 2)
    on_host = runtime.shares_host_memory
    needed, available = estimate(setup), runtime.memory().total / (world.local_size if on_host else 1)
    if args.do_train and args.auto_find_batch_size and not args.skip_memory_check:
        choices = (replace(setup, batch_size=size) for size in (setup.batch_size, *args.smaller_batch_sizes()))
        setup = next((each for each in choices if estimate(each) <= available), setup)
        args.split_batches(min(current_world().gather(setup.batch_size)))
        needed = estimate(setup)
    sizes = runtime.record.memory = (
        f"at least {needed / 2**30:.1f} GB for each process, of the {available / 2**30:.1f} GB that it has"
    )
    if needed <= available or args.skip_memory_check:
        if needed > available / 20 and not runtime.is_dry:
            say(f"Memory: {sizes}")
        return
    changes: dict[str, Mapping[str, Any]] = {}
    if runtime.has_bf16():
        changes["--bf16"] = {"value_bytes": 2}
    changes["--gradient_checkpointing"] = {"recomputes": True}
    if not on_host:  # where more ranks would only share the same memory
        more = f" --world_size {_CARDS_IN_A_SERVER}" * (world.size < _CARDS_IN_A_SERVER)
        way = "--fsdp full_shard" if fsdp else "--deepspeed zero3"
        changes[way + more] = {"stage": 3, "ranks": max(world.size, _CARDS_IN_A_SERVER)}
    if offers_fp8:
        changes["--fp8"] = {"fp8": True}
    smaller = "--per_device_eval_batch_size 1"
    if args.do_train:
        steps = setup.batch_size * args.gradient_accumulation_steps
        smaller = f"--per_device_train_batch_size 1 --gradient_accumulation_steps {steps}"
    changes[smaller] = {"batch_size": 1}
    cure = _fewest_changes(estimate, setup, changes, available)
    if cure is None and offers_fp8:  # the last resort, as it changes the model most
        del changes["--fp8"]
        changes["--load_in_4bit" + " in place of --fp8" * args.fp8] = {"nf4": True}
        cure = _fewest_changes(estimate, setup, changes, available)
    if cure and smaller in cure and args.do_train and not (args.auto_find_batch_size or zero):
        cure += ", and --auto_find_batch_size finds the largest batch that fits"
    cure = cure or "No flag makes it fit: it needs more devices"
    refuse(f"This job needs {sizes}. {cure}. --skip_memory_check tries it as it is.")


def _fewest_changes(
    estimate: Estimate, setup: Setup, changes: Mapping[str, Mapping[str, Any]], available: float
) -> str | None:
    for count in range(1, len(changes) + 1):
        for flags in combinations(changes, count):
            needed = estimate(replace(setup, **{key: value for flag in flags for key, value in changes[flag].items()}))
            if needed <= available:
                return f"With {' '.join(flags)} it would need {needed / 2**30:.1f} GB"
    return None


def check_full_training(auto_class: Any, config: Any, args: Any, runtime: Runtime) -> None:
    """For a recipe that trains nearly every weight, or with `--lora_rank` nearly none. Activations are not counted."""
    if args.do_train:
        weights = empty_model(auto_class, config, args.trust_remote_code).num_parameters()
        adapts = getattr(args, "lora_rank", None)
        check_fit(lambda setup: setup.share(4 * weights, 3) if adapts else setup.trained_bytes(weights), args, runtime)
        runtime.record.memory += ". Activations come on top"
