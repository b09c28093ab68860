"""Training under DeepSpeed's ZeRO."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_set_full_fp32_param,
    safe_set_local_fp32_param,
    set_z3_leaf_modules,
)
from torch import Tensor, nn
from torch.optim import Optimizer

from gaudi_core.arguments import TrainingArguments
from gaudi_core.console import notice
from gaudi_core.distributed.zero_config import ZERO
from gaudi_core.distributed.zero_library import hidden_size, take_norms_in_fp32
from gaudi_core.engine import Engine, adamw_options, decay_groups
from gaudi_core.errors import UserError, first_line
from gaudi_core.recompute import recompute_inside_hooks
from gaudi_core.runtime.base import Runtime
from gaudi_core.task import Batch, Task

_SHARDS = "deepspeed"
_KEPT_WHOLE = "stage3_param_persistence_threshold"


class _Shell(nn.Module):
    """What DeepSpeed sees of a task: its blocks, each gathered as one, and the other trained weights.

    So a forward pass may read any weight directly, and call a layer as often as its own batch needs. Frozen weights
    outside the blocks would be gathered for the whole pass, and so stay whole and as they are.
    """

    def __init__(self, task: Task, runtime: Runtime) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(task.sharded_blocks())
        inside = set(map(id, self.blocks.parameters()))
        others = [weight for weight in task.model.parameters() if weight.requires_grad and id(weight) not in inside]
        for index, weight in enumerate(others):
            self.register_parameter(f"weight{index}", weight)
        self._hidden_from_deepspeed = (task.module,)
        self._autocast = runtime.autocast

    def train(self, mode: bool = True) -> "_Shell":
        self._hidden_from_deepspeed[0].train(mode)
        return super().train(mode)

    def bfloat16(self) -> "_Shell":
        """`hand_over` has cast the weights. Intel's fork would go on to widen those in fp8, and round the buffers."""
        return self

    half = bfloat16

    def forward(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        with self._autocast():
            outputs: dict[str, Tensor] = self._hidden_from_deepspeed[0](inputs)
        return {"loss": outputs["loss"]} if self.training else outputs


def hand_over(task: Task, runtime: Runtime, **options: Any) -> Any:
    """Make `task.module` run through DeepSpeed. Returns its engine. `options` are for `deepspeed.initialize`."""
    assert runtime.zero is not None
    shell = _Shell(task, runtime)
    for weight in shell.parameters():  # DeepSpeed casts none if some are sharded already
        if weight.is_floating_point() and weight.itemsize > 1 and not hasattr(weight, "ds_id"):
            weight.data = weight.data.to(runtime.dtype)
    for norm in task.model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):  # its statistics must be of its weights' dtype
            for statistic in (norm.running_mean, norm.running_var):
                if statistic is not None and norm.affine:
                    statistic.data = statistic.data.to(norm.weight.dtype)
    if runtime.shards_weights and shell.blocks:
        set_z3_leaf_modules(shell, list({type(block) for block in shell.blocks}))
        shell.blocks[0].register_forward_pre_hook(_ask_for_input_gradient)
    settings = runtime.zero.resolved(runtime.precision, hidden_size(task.model.config))
    if runtime.shards_weights and len({weight.dtype for weight in shell.parameters()}) > 1:
        # After each step, Intel's fork gathers all small weights into buffers of the first one's dtype.
        if settings[ZERO].pop(_KEPT_WHOLE.removeprefix("stage3_"), None) or settings[ZERO].get(_KEPT_WHOLE):
            notice(f"{runtime.zero.name}: {_KEPT_WHOLE} is 0 for the trained weights, as the model has several dtypes.")
        settings[ZERO][_KEPT_WHOLE] = 0
    if options.get("optimizer") or not options:
        settings.pop("optimizer", None)
    # It formats every weight for a message that it never prints, which takes a hundred reads from the device each.
    with redirect_stdout(sys.stderr), mock.patch("torch._tensor_str._str", return_value="tensor"):
        try:
            engine = deepspeed.initialize(model=shell, config=settings, dist_init_required=False, **options)[0]
        except (ValueError, TypeError, AssertionError, ImportError, NotImplementedError) as error:
            raise UserError(f"DeepSpeed cannot run {runtime.zero.name} here: {first_line(error)}.") from error
    for block in task.blocks if runtime.shards_weights and runtime.mode == "compile" else ():
        _hide_getters(block)
    task.module = shell
    runtime.mark_step()
    return engine


class ZeroEngine(Engine):
    state_name = _SHARDS

    def _set_up(self, task: Task, args: TrainingArguments) -> None:
        runtime = self._runtime
        self._model = task.model
        exact = [weight.detach().cpu() for weight in self._parameters] if runtime.dtype != torch.float32 else []
        for block in task.sharded_blocks() if args.gradient_checkpointing and runtime.shards_weights else ():
            recompute_inside_hooks(block)
        optimizer = self._create_optimizer(task, args)
        if optimizer is not None:  # DeepSpeed prints the rate, and would read one that is on the device
            Runtime.set_learning_rate(runtime, optimizer, args.learning_rate)
        self._zero = hand_over(task, runtime, optimizer=optimizer, model_parameters=self._parameters)
        if runtime.device.type == "hpu":
            take_norms_in_fp32(self._zero.optimizer)
        self._module, self._optimizer = task.module, self._zero.basic_optimizer
        self._is_ours = optimizer is not None and not self._offloads
        self._optimizer.register_step_pre_hook(self._before_part)
        for weight, value in zip(self._parameters, exact, strict=False):  # its fp32 copy is of the rounded weights
            _set_exact(weight, runtime.to_device(value))

    def _create_optimizer(self, task: Task, args: TrainingArguments) -> Optimizer | None:
        """None for a kind other than AdamW, which DeepSpeed builds."""
        runtime, config = self._runtime, self._runtime.zero
        assert config is not None
        self._offloads = config.offloads("optimizer")
        kind = config.get("optimizer.type")
        if not config.uses_our_adamw:
            runtime.kernels["optimizer"] = f"DeepSpeed's {kind}"
            return None
        groups = decay_groups(task.model, self._parameters, args.weight_decay)
        if kind or not args.weight_decay:  # a file's optimizer decays every weight
            groups = [{"params": self._parameters, "weight_decay": args.weight_decay}]
        options = adamw_options(args)
        if self._offloads:
            runtime.kernels["optimizer"] = "torch.optim.AdamW (fused, on the host)"
            optimizer = torch.optim.AdamW(groups, **options)
            for group in optimizer.param_groups:  # only now, as the weights that it was given are on the device
                group["fused"] = True
            return optimizer
        # ZeRO-3 steps one part at a time, with the other groups empty.
        parts = len(groups) > 1 or sum(map(torch.numel, self._parameters)) > _part_size(config)
        return runtime.create_optimizer(groups, steps_in_parts=runtime.shards_weights and parts, **options)

    def start(self, batch_of_each_shape: Iterable[Batch]) -> None:
        self._module.train()

    def update(self, batches: Sequence[Batch], learning_rate: float, count: int) -> None:
        runtime, zero = self._runtime, self._zero
        if not self._module.training:
            self._module.train()
        if self._is_ours:
            runtime.set_learning_rate(self._optimizer, learning_rate)
        else:
            Runtime.set_learning_rate(runtime, self._optimizer, learning_rate)
        total = runtime.to_device(torch.zeros(()))
        for index, (batch, divisor) in enumerate(zip(batches, self._divisors(batches, count), strict=True), 1):
            loss = zero(runtime.to_device(batch.inputs))["loss"] / divisor
            runtime.before_backward()
            zero.backward(loss * (len(batches) * runtime.world.size))  # it averages over both
            total += loss.detach()
            runtime.mark_step()
            self._step()
            if index < len(batches):
                runtime.mark_step()
        runtime.sum_over_ranks(total)
        skipped = bool(zero.optimizer.overflow)
        norm = torch.as_tensor(torch.inf if skipped else zero.get_global_grad_norm())
        self.grad_norm = runtime.to_device(norm.float().reshape(()))
        is_bad = ~(self.grad_norm + total).isfinite() | (self.grad_norm < 0)
        # Skipping is how a dynamic loss scale is found, and is a sign of trouble only if the loss is not finite.
        self._count(total, is_bad, ~total.isfinite() if zero.optimizer.dynamic_loss_scale else is_bad)
        runtime.mark_step()

    def _before_part(self, optimizer: Optimizer, *_: object) -> None:
        """DeepSpeed steps each group on its own, and in bf16 does so whatever the gradient is."""
        self._runtime.mark_step()
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad.nan_to_num_(0, 0, 0)  # a norm that is not finite has clipped the other values to zero

    def _step(self) -> None:
        try:
            self._zero.step()
        except Exception as error:  # DeepSpeed raises the bare kind
            if "loss scale already at minimum" not in str(error):
                raise
            raise UserError(
                "The gradient overflows fp16 at the smallest loss scale. Use --bf16, or lower --learning_rate."
            ) from error

    @contextmanager
    def whole_weights(self, changes: bool = False) -> Iterator[None]:
        whole = {id(weight): nn.Parameter(safe_get_full_fp32_param(weight).cpu()) for weight in self._parameters}
        places = [
            (owner, name, weight)
            for owner in self._model.modules()
            for name, weight in owner.named_parameters(recurse=False)
            if id(weight) in whole
        ]
        for owner, name, weight in places:
            setattr(owner, name, whole[id(weight)])
        try:
            yield
        finally:
            for owner, name, weight in places:
                setattr(owner, name, weight)
        for weight in self._parameters if changes else ():
            value = self._runtime.to_device(whole[id(weight)].detach())
            _set_exact(weight, value)
            with deepspeed.zero.GatheredParameters([weight], modifier_rank=0), torch.no_grad():
                weight.copy_(value)

    def save_state(self, folder: Path) -> None:
        self._zero.save_checkpoint(str(folder), _SHARDS, save_latest=False, exclude_frozen_parameters=True)

    def load_state(self, folder: Path, step: int) -> None:
        if not (shards := list((folder / _SHARDS).glob("*optim_states.pt"))) or len(shards) < self._runtime.world.size:
            raise OSError(f"{_SHARDS}/ lacks the shard of some rank")
        self._zero.load_checkpoint(str(folder), _SHARDS, load_module_strict=False)


def _set_exact(weight: Any, value: Tensor) -> None:
    """Set the optimizer's fp32 copy. ZeRO-3's own setter fails on a size that the ranks do not divide."""
    if not hasattr(weight, "ds_id"):
        safe_set_full_fp32_param(weight, value)
        return
    size, rank, ranks = weight.ds_tensor.ds_numel, torch.distributed.get_rank(), torch.distributed.get_world_size()
    padded = nn.functional.pad(value.flatten(), (0, size * ranks - value.numel()))
    safe_set_local_fp32_param(weight, padded[rank * size : (rank + 1) * size])


def _ask_for_input_gradient(block: nn.Module, arguments: tuple[Any, ...]) -> None:
    """ZeRO-3 releases a block when its input's gradient is ready: at once, if a frozen layer came before."""
    if torch.is_grad_enabled():
        arguments[0].requires_grad_()


def _hide_getters(block: nn.Module) -> None:
    """ZeRO-3 keeps weights in dicts that gather on access, which Dynamo would trace. A running block is gathered."""
    theirs = {owner: owner._parameters for owner in block.modules()}
    plain = {owner: dict(weights.items()) for owner, weights in theirs.items()}

    def use(dicts: dict[nn.Module, Any], *_: object) -> None:
        for owner, weights in dicts.items():
            vars(owner)["_parameters"] = weights

    block.register_forward_pre_hook(partial(use, plain))
    block.register_forward_hook(partial(use, theirs), always_call=True)


def _part_size(config: Any) -> float:
    return float(config.get("zero_optimization.sub_group_size") or 1e9)
