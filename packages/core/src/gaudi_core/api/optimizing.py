"""`GaudiTrainer`'s optimizer and scheduler. Unless a script has a hand in them, the run builds its own."""

import inspect
from collections.abc import Mapping
from typing import Any

from gaudi_core.api.base import TrainerBase
from gaudi_core.api.overrides import overrides


class Optimizing(TrainerBase):
    optimizer: Any = None
    lr_scheduler: Any = None
    optimizer_cls_and_kwargs: tuple[Any, Mapping[str, Any]] | None = None

    def create_optimizer(self, model: Any = None) -> Any:
        """Set `optimizer` if there is none, and return it."""
        from gaudi_core.training.optimization import default_optimizer
        from gaudi_core.training.optimizers import decay_groups

        model = self.model if model is None else model
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            self.optimizer = default_optimizer(model, self.args, self._runtime)
        elif self.optimizer is None and self.optimizer_cls_and_kwargs is not None:
            kind, keywords = self.optimizer_cls_and_kwargs[0], dict(self.optimizer_cls_and_kwargs[1])
            groups = decay_groups(
                model, [each for each in model.parameters() if each.requires_grad], self.args.weight_decay
            )
            self.optimizer = kind(keywords.pop("params", groups), **keywords)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Set `lr_scheduler` if there is none, and return it."""
        from gaudi_core.training.schedulers import default_scheduler

        if self.lr_scheduler is None:
            zero = self._runtime.record.zero
            self.lr_scheduler = default_scheduler(optimizer or self.optimizer, self.args, num_training_steps, zero)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.optimizer = self.create_optimizer() or self.optimizer  # an override may return it, or set it
        made = self.create_scheduler(num_training_steps=num_training_steps, optimizer=self.optimizer)
        self.lr_scheduler = made or self.lr_scheduler

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        from gaudi_core.training.optimizers import decay_groups

        groups = decay_groups(model, list(model.parameters()), 1.0)
        decayed = {weight for group in groups if group["weight_decay"] for weight in group["params"]}
        return [name for name, weight in model.named_parameters() if weight in decayed]

    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        """Those of `args.optim` on this device, for a script that makes its own groups."""
        import torch

        from gaudi_core.training.optimizers import create_optimizer

        weight = torch.nn.Parameter(self._runtime.to_device(torch.zeros(1, 1)))
        sample = create_optimizer([{"params": [weight]}], args, self._runtime)
        known = inspect.signature(type(sample)).parameters
        return type(sample), {name: value for name, value in sample.defaults.items() if name in known}

    def _own_optimization(self, total_steps: int) -> tuple[Any, Any]:
        self.optimizer = self.optimizer or getattr(self.lr_scheduler, "optimizer", None)
        if overrides(self, "create_optimizer_and_scheduler") or overrides(self, "create_scheduler"):
            self.create_optimizer_and_scheduler(num_training_steps=total_steps)
        elif overrides(self, "create_optimizer") or self.optimizer_cls_and_kwargs:
            self.optimizer = self.create_optimizer() or self.optimizer
        return self.optimizer, self.lr_scheduler
