"""Training under DeepSpeed's ZeRO."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param, safe_set_local_fp32_param
from torch import Tensor, nn
from torch.optim import Optimizer

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.zero_config import ZERO, ZeroConfig
from gaudi_core.kernels.recompute import recompute_inside_hooks
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.hpu_kernels import is_fused_adamw
from gaudi_core.runtime.zero_library import hidden_size, take_norms_in_fp32
from gaudi_core.training.optimization import Optimization
from gaudi_core.training.optimizers import ADAMW_FLAGS, create_optimizer, decay_groups
from gaudi_core.training.own_optimization import require_elementwise
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Outcome
from gaudi_core.training.strategies.replicated import Replicated
from gaudi_core.training.strategies.zero_engine import initialize
from gaudi_core.training.strategies.zero_files import load_shards, save_shards
from gaudi_core.training.task import Task


class Zero(Replicated):
    """DeepSpeed reduces, clips and steps. The ranks share out the optimizer, and in stage 3 the weights too."""

    needs_every_gradient = True
    state_name = "deepspeed"

    def __init__(self, runtime: Runtime, config: ZeroConfig) -> None:
        super().__init__(runtime)
        self._config = config
        self.shards_weights = config.stage == 3
        self.needs_fp8_as_bytes = runtime.backend != "hccl"

    def shard(self, block: nn.Module, model_config: Any) -> None:
        if self.shards_weights:
            settings = self._config.resolved(self._runtime.precision, hidden_size(model_config))
            deepspeed.zero.Init(module=block, config_dict_or_path=settings)

    def set_up_evaluation(self, task: Task) -> None:
        if self.shards_weights:
            initialize(task, self._runtime, self._config)

    def _set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> Any:
        runtime = self._runtime
        exact = [weight.detach().cpu() for weight in self._parameters] if runtime.dtype != torch.float32 else []
        for block in task.sharded_blocks() if args.gradient_checkpointing and self.shards_weights else ():
            recompute_inside_hooks(block)
        optimizer = self._create_optimizer(task, args, schedule)
        if optimizer is not None:  # while it has the script's groups, and no state
            self.optimization = Optimization(optimizer, schedule, args, runtime)
        self._engine = initialize(task, runtime, self._config, optimizer=optimizer, model_parameters=self._parameters)
        if runtime.device.type == "hpu":
            take_norms_in_fp32(self._engine.optimizer)
        if optimizer is None:
            theirs = self._engine.basic_optimizer
            for values in (theirs.defaults, *theirs.param_groups):
                values["lr"] = args.learning_rate
            self.optimization = Optimization(theirs, schedule, args, runtime)
            runtime.record.kernels["optimizer"] = f"DeepSpeed's {self._config.get('optimizer.type')}"
        self.optimization.optimizer.register_step_pre_hook(self._before_part)
        for weight, value in zip(self._parameters, exact, strict=False):  # its fp32 copy is of the rounded weights
            _set_exact(weight, runtime.to_device(value))
        return self._engine

    def _create_optimizer(self, task: Task, args: TrainingArguments, schedule: Schedule) -> Optimizer | None:
        """None where the file names a kind other than AdamW, which DeepSpeed builds."""
        config, optimizer = self._config, schedule.optimizer
        kind = config.get("optimizer.type")
        if kind and (optimizer is not None or not args.uses_adamw):
            other = f"--optim {args.optim}" if optimizer is None else f"the script's {type(optimizer).__name__}"
            raise UserError(f"{config.name} has an optimizer, and {other} is another. Remove one.")
        if not config.uses_our_adamw:
            return None
        if optimizer is None:
            groups = decay_groups(task.model, self._parameters, args.weight_decay)
            if kind or not args.weight_decay:  # a file's optimizer decays every weight
                groups = [{"params": self._parameters, "weight_decay": args.weight_decay}]
            optimizer = create_optimizer(groups, args, self._runtime, self._steps_in_parts(len(groups)))
        self._fit(optimizer, is_scheduled=schedule.scheduler is not None)
        return optimizer

    def _steps_in_parts(self, groups: int) -> bool:
        """ZeRO-3 steps one part at a time, with the other groups empty."""
        part_size = float(self._config.get(f"{ZERO}.sub_group_size") or 1e9)
        return self.shards_weights and (groups > 1 or sum(map(torch.numel, self._parameters)) > part_size)

    def _fit(self, optimizer: Optimizer, is_scheduled: bool) -> None:
        """Leave it the trained weights alone, or refuse it."""
        require_elementwise(optimizer, "DeepSpeed")
        groups, name = optimizer.param_groups, type(optimizer).__name__
        for group in groups:
            group["params"] = [weight for weight in group["params"] if weight.requires_grad]
        used = [group for group in groups if group["params"]]
        is_split = self._config.offloads("optimizer") or self._steps_in_parts(len(used))
        obstacles = {
            "DeepSpeed would build it anew, without its schedule. Use another": isinstance(
                optimizer, torch.optim.Adagrad
            ),
            "it has stepped before. Build a new one": bool(optimizer.state),
            "it cannot step in parts or on the host. Use torch's AdamW": is_fused_adamw(optimizer) and is_split,
            "one of its groups has no trained weight. Leave that out": is_scheduled and len(used) < len(groups),
            "it lacks some trained weights. Freeze them": sum(len(each["params"]) for each in used)
            < len(self._parameters),
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise UserError(f"{name} is not supported under DeepSpeed: {obstacle}.")
        groups[:] = used

    def run_backward(self, loss: Tensor, share: Tensor, index: int, batches: int) -> None:
        self._engine.backward(loss * share * (batches * self._world.size))  # it averages over both
        if index + 1 < batches:
            self._runtime.mark_step()
            self._engine.step()  # which only counts the batch

    def step_optimizer(self, loss: Tensor) -> Outcome:
        engine = self._engine
        try:
            self._step(engine.step)
        except Exception as error:  # DeepSpeed raises the bare kind
            if "loss scale already at minimum" not in str(error):
                raise
            raise UserError(
                "The gradient overflows fp16 at the smallest loss scale. Use --bf16, or lower --learning_rate."
            ) from error
        self._sum_over_ranks(loss)
        norm = torch.as_tensor(torch.inf if engine.optimizer.overflow else engine.get_global_grad_norm())
        norm = self._runtime.to_device(norm.float().reshape(()))
        is_bad = ~(norm + loss).isfinite() | (norm < 0)
        # Skipping is how a dynamic loss scale is found, and is a sign of trouble only if the loss is not finite.
        return Outcome(norm, is_bad, ~loss.isfinite() if engine.optimizer.dynamic_loss_scale else is_bad)

    def _before_part(self, optimizer: Optimizer, *_: object) -> None:
        """DeepSpeed steps each group on its own, and in bf16 does so whatever the gradient is."""
        self._runtime.mark_step()
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad.nan_to_num_(0, 0, 0)  # a norm that is not finite has clipped the other values to zero

    @contextmanager
    def gathered_weights(self, changes: bool = False) -> Iterator[None]:
        whole = list(map(_get_exact, self._parameters))
        frozen = {}
        for weight in self._saved_frozen():
            with deepspeed.zero.GatheredParameters([weight]):
                frozen[weight] = weight.detach().to("cpu", copy=True)
        with self._standing_in(dict(zip(self._parameters, whole, strict=True)) | frozen):
            yield
        for weight, on_host in zip(self._parameters, whole if changes else (), strict=False):
            _set_exact(weight, value := self._runtime.to_device(on_host))
            with deepspeed.zero.GatheredParameters([weight], modifier_rank=0), torch.no_grad():
                weight.copy_(value)

    def _saved_frozen(self) -> list[Any]:
        """Those that are sharded, and that the model's file holds."""
        weights = () if hasattr(self._task.model, "peft_config") else self._task.model.parameters()
        return [each for each in weights if hasattr(each, "ds_id") and not each.requires_grad]

    @contextmanager
    def _standing_in(self, values: Mapping[Any, Tensor]) -> Iterator[None]:
        """Within it, the model holds `values` in place of these weights."""
        others = {id(weight): nn.Parameter(value, weight.requires_grad) for weight, value in values.items()}
        places = [
            (owner, name, weight)
            for owner in self._task.model.modules()
            for name, weight in owner.named_parameters(recurse=False)
            if id(weight) in others
        ]
        for owner, name, weight in places:
            setattr(owner, name, others[id(weight)])
        try:
            yield
        finally:
            for owner, name, weight in places:
                setattr(owner, name, weight)

    def resume_settings(self, args: TrainingArguments) -> dict[str, Any]:
        own = {"--deepspeed": f"ZeRO-{self._config.stage} in {self._runtime.precision}"}
        # The shards bring their own values of the optimizer's flags.
        return super().resume_settings(args) | own | {f"--{name}": getattr(args, name) for name in ADAMW_FLAGS}

    def _save_optimizer(self, folder: Path) -> None:
        save_shards(self._engine, folder, self.state_name)

    def _load_optimizer(self, folder: Path, steps_done: int, load_model: Callable[[], None]) -> None:
        if len(list((folder / self.state_name).glob("*optim_states.pt"))) < self._world.size:
            raise OSError(f"{self.state_name}/ lacks the shard of some rank")
        # The trained weights are in the shards, so the model's file is read for buffers and frozen weights alone.
        sharded = [*self._parameters, *self._saved_frozen()]
        empty = {each: torch.empty(getattr(each, "ds_shape", each.shape), device="meta") for each in sharded}
        with self._standing_in(empty), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            load_model()
        load_shards(self._engine, folder, self.state_name)
        # Its own copy of the weights goes by the blocks' inner names, which differ between our releases.
        for weight in self._parameters if not self.shards_weights else ():
            weight.detach().copy_(safe_get_full_fp32_param(weight))


def _get_exact(weight: Any) -> Tensor:
    """The optimizer's fp32 copy, on the host. ZeRO-3 gives none for a weight that a callback has just frozen."""
    trains = weight.requires_grad
    exact: Tensor = safe_get_full_fp32_param(weight.requires_grad_()).cpu()
    weight.requires_grad_(trains)
    return exact


def _set_exact(weight: Any, value: Tensor) -> None:
    """Set the optimizer's fp32 copy. ZeRO-3's own setter fails on a size that the ranks do not divide."""
    if not hasattr(weight, "ds_id"):
        safe_set_full_fp32_param(weight, value)
        return
    size, rank, ranks = weight.ds_tensor.ds_numel, torch.distributed.get_rank(), torch.distributed.get_world_size()
    padded = nn.functional.pad(value.flatten(), (0, size * ranks - value.numel()))
    safe_set_local_fp32_param(weight, padded[rank * size : (rank + 1) * size])
