"""What the step asks of a strategy, answered for one device."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.optimization import create_adamw, create_clipper, decay_groups
from gaudi_core.training.placement import Forward
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.task import Task

__all__ = ["Strategy"]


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

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._world = current_world()

    def shard(self, block: nn.Module, model_config: Any) -> None:
        """Where weights are sharded, keep only this rank's part of a block that was just loaded."""

    def set_up_evaluation(self, task: Task) -> None:
        """Make a placed task ready for evaluation, in a run that does not train."""

    def set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> nn.Module:
        """Make a placed task ready for training. Returns the module that maps a batch's inputs to its loss."""
        self._parameters = list(task.trained_weights().values())
        self._task = task
        return self._set_up(task, args, schedule)

    def _set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> nn.Module:
        runtime, parameters = self._runtime, self._parameters
        self._optimization = create_adamw(
            decay_groups(task.model, parameters, args.weight_decay), args, schedule, runtime
        )
        self._clip = create_clipper(self._optimization.optimizer, parameters, args.max_grad_norm or math.inf, runtime)
        self._clear_gradients()
        return Forward(task.module, runtime, loss_only=True)

    def run_backward(self, loss: Tensor, index: int, batches: int) -> None:
        """Add the gradient of one of an update's batches."""
        loss.backward()

    def step_optimizer(self, loss: Tensor, steps_done: int) -> Outcome:
        """Reduce and clip the gradient, and step. `loss` becomes the sum over the ranks."""
        for parameter in self._parameters:
            if parameter.grad is None:  # a dropped layer: momentum and decay apply on every device alike
                parameter.grad = torch.zeros_like(parameter)
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        self._reduce([loss, *gradients])
        norm = self._clip()
        # An update that is not finite gets a zero gradient. The device decides, so that the host need not ask.
        is_bad = ~(norm.reshape(()) + loss).isfinite()
        if self._runtime.device.type != "cpu" or is_bad.numpy():  # on the host, looking saves a pass
            for gradient in gradients:
                gradient.masked_fill_(is_bad, 0)
        self._optimization.follow_schedule(steps_done)
        self._optimization.optimizer.step()
        self._clear_gradients()
        return Outcome(norm, is_bad, is_bad)

    def _reduce(self, tensors: list[Tensor]) -> None:
        """Sum each over the ranks, in place."""

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            # On a Gaudi, gradients that always exist give every batch the same graph, and HPU graphs need them.
            if self._runtime.device.type != "hpu":
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad.zero_()

    def sync_buffers(self) -> None:
        """Give every rank the batch norms' statistics that get saved."""

    def gathered_weights(self, changes: bool = False) -> AbstractContextManager[None]:
        """Within it, the task can save its weights or, with `changes`, load them. All ranks must enter."""
        return nullcontext()

    def resume_settings(self, args: TrainingArguments) -> dict[str, Any]:
        """Values, by their flags, that a resumed run must share with its checkpoint."""
        return {"--world_size": self._world.size, "--deepspeed": None}

    def save_state(self, folder: Path) -> None:
        """Write what a resume needs beside the model. All ranks must call."""
        if self._world.is_main:
            save_file(self._optimization.state(self._task.trained_weights()), folder / self.state_name)

    def load_state(self, folder: Path, steps_done: int, load_model: Callable[[], None]) -> None:
        """Restore the weights and the optimizer. `load_model` reads the folder's model into the task."""
        load_model()
        self._optimization.load_state(self._task.trained_weights(), load_file(folder / self.state_name), steps_done)
