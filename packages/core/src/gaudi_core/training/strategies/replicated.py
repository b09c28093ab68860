"""Data parallelism: each rank has the whole model, and they sum their gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import Task


class Replicated(Strategy):
    def set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> nn.Module:
        saved = task.model.state_dict(keep_vars=True)
        self._buffers = [each for name, each in task.model.named_buffers() if name in saved]
        self._copy_from_main_rank(task.trained_weights().values())
        forward = super().set_up(task, args, schedule)
        if not self._world.is_main:  # dropout masks of its own
            torch.manual_seed((args.seed + 1_000_003 * self._world.rank) % 2**32)
        return forward

    def sync_buffers(self) -> None:
        self._copy_from_main_rank(each for each in self._buffers if each.is_floating_point())

    def _copy_from_main_rank(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._world.size > 1 else ():
            torch.distributed.broadcast(tensor.detach(), 0)
