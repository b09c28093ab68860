"""What the step asks of a strategy, answered for one device."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.nested import load_nested, save_nested
from gaudi_core.training.buckets import Buckets
from gaudi_core.training.clipping import clip_in_optimizer, create_clipper
from gaudi_core.training.optimization import Optimization
from gaudi_core.training.optimizers import create_optimizer, decay_groups
from gaudi_core.training.own_optimization import checked
from gaudi_core.training.placement import Forward
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.task import Task

__all__ = ["Strategy"]

_BUCKET_MB = 230


class Outcome(NamedTuple):
    """Of an update. All are on the device."""

    grad_norm: Tensor
    """Before clipping."""
    is_discarded: Tensor
    is_alarming: Tensor
    """A few such updates in a row stop the run."""


class Strategy:
    """Where weights and gradients live. Making one needs no model, so that loading can ask it."""

    shards_weights = False
    """If so, every forward pass needs all ranks, and `set_up` sees to gradient checkpointing."""
    needs_every_gradient = False
    """If so, no forward pass may skip a layer."""
    needs_fp8_as_bytes = False
    """If so, frozen fp8 weights must be stored as uint8 for the ranks to exchange them."""
    state_name = "optimizer.safetensors"
    """What `save_state` writes."""
    optimization: Optimization
    around_optimizer: Callable[[], AbstractContextManager[None]] | None = None
    """If set, each update enters it once the gradients are clipped, and leaves it before they are cleared."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._world = current_world()

    def shard(self, block: nn.Module, model_config: Any) -> None:
        """Where weights are sharded, keep only this rank's part of a block that was just loaded."""

    def set_up_evaluation(self, task: Task) -> None:
        """Make a placed task ready for evaluation, in a run that does not train."""

    def set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> nn.Module:
        """Make a placed task ready for training. Returns the module that maps a batch's inputs to its loss."""
        self._named = task.trained_weights()  # a callback may freeze some later
        self._parameters = list(self._named.values())
        self._task = task
        schedule = checked(schedule, task.model, args)
        groups = schedule.optimizer.param_groups if schedule.optimizer else []
        self._frozen = [weight for group in groups for weight in group["params"] if not weight.requires_grad]
        return self._set_up(task, args, schedule)

    def _set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> nn.Module:
        runtime, parameters = self._runtime, self._parameters
        optimizer = schedule.optimizer or create_optimizer(
            decay_groups(task.model, parameters, args.weight_decay), args, runtime
        )
        self.optimization = Optimization(optimizer, schedule, args, runtime)
        max_norm = args.max_grad_norm or math.inf
        self._clip = self._clip_unseen = create_clipper(max_norm, runtime)
        if self.optimization.is_fused:
            self._clip_unseen = partial(clip_in_optimizer, optimizer, max_norm)
        self._buckets = None
        if runtime.device.type != "cpu" or self._world.size > 1:  # to a CPU an op costs less than the copy
            most = (args.ddp_bucket_cap_mb or _BUCKET_MB) * 2**20 // 4
            if self._world.size > 1:  # two at the least, so that the backward pass hides one's reduction
                most = min(most, -(-sum(map(torch.numel, parameters)) // 2))
            # CUDA graphs of every shape must leave their gradients in one place.
            in_place = args.gradient_accumulation_steps > 1 or (
                runtime.replays_training and runtime.device.type != "hpu"
            )
            self._buckets = Buckets(parameters, most, in_place)
        self._clear_gradients()
        return Forward(task.module, runtime, loss_only=True)

    def run_backward(self, loss: Tensor, share: Tensor, index: int, batches: int) -> None:
        """Add the gradient of `share * loss`, which is from one of an update's batches."""
        if self._buckets is None:
            loss.backward(share)
        else:
            reduces = self._world.size > 1 and index + 1 == batches
            self._buckets.run_backward(loss, share, self._start_sum if reduces else None)

    def step_optimizer(self, loss: Tensor) -> Outcome:
        """Clip the gradient, and step. `loss` becomes the sum over the ranks."""
        self._sum_over_ranks(loss)
        clip = self._clip_unseen if self.around_optimizer is None else self._clip
        if self._buckets is None:
            for each in self._parameters:  # momentum and decay apply to an unused weight too
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
            norm, is_bad = clip([each.grad for each in self._parameters if each.grad is not None], loss)
        else:
            self._buckets.wait()
            norm, is_bad = clip(self._buckets.sums, loss)
            self._buckets.hand_out()
        for weight in (each for each in self._parameters if not each.requires_grad):
            weight.grad, self.optimization.has_resting_weights = None, True  # or momentum and decay would move it
        self._step(self.optimization.optimizer.step)
        self._clear_gradients()
        if self._buckets is not None:
            self._buckets.clear()
        return Outcome(norm, is_bad, is_bad)

    def _step(self, step: Callable[[], object]) -> None:
        if any(weight.requires_grad for weight in self._frozen):
            raise UserError("A weight that was frozen when training began cannot train. Unfreeze it before train().")
        if self.needs_every_gradient and not all(weight.requires_grad for weight in self._parameters):
            raise UserError("Under DeepSpeed or FSDP a weight cannot be frozen during training. Freeze it before.")
        with nullcontext() if self.around_optimizer is None else self.around_optimizer():
            if self.around_optimizer is not None:  # which may have set another rate
                self.optimization.before_update()
            with self.optimization.stepping():
                step()

    def replay_obstacle(self) -> str | None:
        """Why a CUDA graph cannot hold `step_optimizer`, if it cannot."""
        if self.around_optimizer is not None:
            return "a replay would skip the callbacks around the optimizer's step"
        return self.optimization.replay_obstacle()

    def _start_sum(self, tensor: Tensor) -> Any:
        self._runtime.mark_step()
        return torch.distributed.all_reduce(tensor, async_op=True)

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._world.size > 1:
            self._start_sum(tensor).wait()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def sync_buffers(self) -> None:
        """Give every rank the batch norms' statistics that get saved."""

    def gathered_weights(self, changes: bool = False) -> AbstractContextManager[None]:
        """Within it, the task can save its weights or, with `changes`, load them. All ranks must enter."""
        return nullcontext()

    def resume_settings(self, args: TrainingArguments) -> dict[str, Any]:
        """Values, by their flags, that a resumed run must share with its checkpoint."""
        options = {} if args.uses_adamw else {"--optim_args": args.optimizer_options()}
        return {"--world_size": self._world.size, "--deepspeed": None} | options

    def save_state(self, folder: Path) -> None:
        """Write what a resume needs beside the model. All ranks must call."""
        self._save_optimizer(folder)
        if self._world.is_main:
            self.optimization.save_schedule(folder)

    def load_state(self, folder: Path, steps_done: int, load_model: Callable[[], None]) -> None:
        """Restore the weights, the optimizer and the schedule. `load_model` reads the folder's model into the task."""
        saved = self.optimization.read_schedule(folder)
        self._load_optimizer(folder, steps_done, load_model)
        self.optimization.resume_schedule(saved, steps_done)

    def _save_optimizer(self, folder: Path) -> None:
        if self._world.is_main:
            save_nested(self.optimization.state(self._named), folder / self.state_name)

    def _load_optimizer(self, folder: Path, steps_done: int, load_model: Callable[[], None]) -> None:
        load_model()
        self.optimization.load_state(self._named, load_nested(folder / self.state_name), steps_done)
