"""An optimizer with its scheduler: how they step on each device, and their state in a checkpoint."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime import hpu_kernels
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.nested import load_nested, save_nested
from gaudi_core.training import optimizers, schedulers
from gaudi_core.training.schedulers import Schedule

States = dict[str, dict[str, Any]]
"""What an optimizer keeps for each weight, by the weight's name."""
SCHEDULE_NAME = "schedule.safetensors"
_CAPTURABLE = (optim.AdamW, optim.Adam, optim.RMSprop)
COUNTS = ("step", "mu_product")
_NOT_STATE = ("params", "param_names", "step", "fused", "foreach", "capturable")


def default_optimizer(model: nn.Module, args: TrainingArguments, runtime: Runtime) -> Optimizer:
    """That of `--optim`, for a placed model. A script may change its groups and hand it back."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    in_parts = runtime.record.zero is not None and runtime.record.zero.stage == 3
    return optimizers.create_optimizer(
        optimizers.decay_groups(model, trained, args.weight_decay), args, runtime, in_parts
    )


class Optimization:
    """Between steps each group's rate is a plain number, which any scheduler or callback may set with no device."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule, args: TrainingArguments, runtime: Runtime) -> None:
        self.optimizer, self._runtime = optimizer, runtime
        self.scheduler: LRScheduler = schedule.scheduler or schedulers.default_scheduler(
            optimizer, args, schedule.total_steps, runtime.record.zero
        )
        self.follows_metric = schedulers.follows_metric(self.scheduler)
        if self.follows_metric and args.eval_strategy == "no":
            name = type(self.scheduler).__name__ if schedule.scheduler else args.lr_scheduler_type
            raise UserError(f"The schedule {name} follows a metric. Add --eval_strategy epoch or steps.")
        self._has_own_optimizer = schedule.optimizer is not None and not optimizers.is_from_flags(optimizer)
        self._has_own_scheduler = not schedulers.is_from_flags(self.scheduler)
        self._is_gaudis = hpu_kernels.is_fused_adamw(optimizer)
        self._is_adamw = self._is_gaudis or type(optimizer) is optim.AdamW
        self._first_rates = [group["lr"] for group in optimizer.param_groups]
        self._last_rate = self._first_rates[0]
        self._steps_done = 0
        self.has_resting_weights = False
        """Whether some have missed a step, and so have a count of their own."""
        self._metrics: list[float] = []
        self._places: list[Tensor] = []
        """Where a CUDA graph reads each group's rate."""
        self._sends_rates = False
        self._fit_to_device()

    @property
    def is_fused(self) -> bool:
        """Whether it is torch's fused AdamW, which can scale the gradient as it reads it, and can idle."""
        return type(self.optimizer) is optim.AdamW and all(group["fused"] for group in self.optimizer.param_groups)

    def _fit_to_device(self) -> None:
        optimizer, runtime = self.optimizer, self._runtime
        on_host, kind = optimizers.steps_on_host(runtime), type(optimizer)
        name = f"torch.optim.{kind.__name__}" if kind is getattr(optim, kind.__name__, None) else kind.__name__
        runtime.record.kernels["optimizer"] = name + f" (fused{', on the host' * on_host})" * self.is_fused
        if runtime.device.type != "hpu":
            if runtime.replays_training and not self.replay_obstacle():
                self._places = [runtime.to_device(torch.zeros(())) for _ in optimizer.param_groups]
        elif not on_host:
            if kind in _CAPTURABLE:  # with its rate and count on the device, no changing number is baked into a graph
                self._sends_rates = True
                for group in optimizer.param_groups:
                    group.update(capturable=True, foreach=True, fused=None)
                for state in optimizer.state.values():
                    state["step"] = runtime.to_device(state["step"])
            elif kind is optim.SGD:  # only its loop over the weights can leave the rate on the device
                self._sends_rates = True
                for group in optimizer.param_groups:
                    group.update(foreach=False, fused=False)
            if not (self._sends_rates or self._is_gaudis) or getattr(self.scheduler, "cycle_momentum", False):
                reason = "it gets changing numbers from the host, for which a Gaudi may compile anew in each update"
                runtime.record.fall_back("a static optimizer step", name, reason)

    def replay_obstacle(self) -> str | None:
        """Why a CUDA graph cannot hold the optimizer's step, if it cannot."""
        groups = self.optimizer.param_groups
        if not self.is_fused or (
            self._runtime.device.type == "cuda" and not all(each["capturable"] for each in groups)
        ):
            return f"a replay needs the fused AdamW of --optim adamw_torch, and this is {type(self.optimizer).__name__}"
        if self._has_own_scheduler and not (self.follows_metric or type(self.scheduler) is LambdaLR):
            return f"a replay would miss what the script's {type(self.scheduler).__name__} changes beside the rate"
        return None

    def before_update(self) -> None:
        for place, group in zip(self._places, self.optimizer.param_groups, strict=False):
            place.fill_(group["lr"])

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Call `optimizer.step()` within it."""
        groups = self.optimizer.param_groups
        rates = given = [group["lr"] for group in groups]
        if self._places:
            given = self._places
        elif self._sends_rates:
            sent = {rate: self._runtime.to_device(torch.as_tensor(rate, dtype=torch.float32)) for rate in {*rates}}
            # SGD would read the value of a rate that wants no gradient.
            given = [sent[rate].requires_grad_(type(self.optimizer) is optim.SGD) for rate in rates]
        for group, rate in zip(groups, given, strict=True):
            group["lr"] = rate
        if hides := self._is_gaudis and not self._runtime.record.zero:  # it crashes on a group without gradients
            self.optimizer.param_groups = [
                group for group in groups if any(weight.grad is not None for weight in group["params"])
            ]
        try:
            yield
        finally:
            if hides:
                self.optimizer.param_groups = groups
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            vars(self.optimizer).pop("grad_scale", None)

    def after_update(self) -> None:
        rate = self.optimizer.param_groups[0]["lr"]
        self._last_rate = rate.clone() if isinstance(rate, Tensor) else rate
        self._steps_done += 1
        if not self.follows_metric:
            vars(self.optimizer)["_opt_called"] = True  # a replay or DeepSpeed may pass it over, and torch would warn
            self.scheduler.step()

    def observe(self, metric: float) -> None:
        """After an evaluation."""
        if self.follows_metric:
            self._metrics.append(float(metric))
            self.scheduler.step(metric)  # type: ignore[arg-type]

    def last_rate(self) -> float:
        """The first group's, in the last update."""
        return float(self._last_rate or 0)

    @contextmanager
    def idling(self) -> Iterator[None]:
        """Within it, torch's fused AdamW creates its state and changes nothing, as it does for a loss scaler."""
        vars(self.optimizer)["found_inf"] = torch.ones((), device=self._runtime.device)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")  # that this step is not being captured
                yield
        finally:
            del vars(self.optimizer)["found_inf"]

    def state(self, named: Mapping[str, Tensor]) -> States:
        """Alike on every device. AdamW's count is left out where it is the run's."""
        states = {name: dict(self.optimizer.state.get(weight, {})) for name, weight in named.items()}
        groups = self._groups_by_weight()
        for name, state in states.items() if self._is_adamw else ():
            count = state.pop("step", None)
            if state and (self._has_own_optimizer or self.has_resting_weights):
                count = float(groups[named[name]]["step"] if self._is_gaudis else count)
                state |= {"step": torch.tensor(count)} if count != self._steps_done else {}
        return states

    def load_state(self, named: Mapping[str, Tensor], states: States, steps_done: int) -> None:
        groups = self._groups_by_weight()
        for name, weight in named.items():
            if not (state := states[name]) or (group := groups.get(weight)) is None:
                continue
            if self._is_adamw:
                self.has_resting_weights |= "step" in state
                state = {"step": torch.tensor(float(steps_done))} | state
            if self._is_gaudis:  # it counts in its groups
                group["step"], state["step"] = int(state["step"]), 0
            on_host = () if group.get("capturable") or group.get("fused") else COUNTS
            self.optimizer.state[weight] = {
                key: torch.utils._pytree.tree_map_only(Tensor, _placer(weight, key in on_host), value)
                for key, value in state.items()
            }

    def _groups_by_weight(self) -> dict[Tensor, dict[str, Any]]:
        return {weight: group for group in self.optimizer.param_groups for weight in group["params"]}

    def _kinds(self) -> dict[str, str]:
        """What a resume must not change. The flags' schedules have no state but the step and the metrics."""
        return {
            "optimizer": "AdamW" if self._is_adamw else type(self.optimizer).__name__,
            "scheduler": type(self.scheduler).__name__ if self._has_own_scheduler else "that of the flags",
        }

    def save_schedule(self, folder: Path) -> None:
        """All that belongs to no weight. AdamW on one of the flags' curves has nothing of the kind."""
        saved: dict[str, Any] = {"metrics": self._metrics} if self._metrics else {}
        if self._has_own_optimizer or self._has_own_scheduler:
            groups = self.optimizer.param_groups
            saved["groups"] = [{key: each for key, each in group.items() if key not in _NOT_STATE} for group in groups]
            saved["shared"] = {key: each for key, each in self.optimizer.state.items() if isinstance(key, str)}
        if self._has_own_scheduler and hasattr(self.scheduler, "state_dict"):
            saved["scheduler"] = self.scheduler.state_dict()
        if saved or not self._is_adamw:
            save_nested({"kinds": self._kinds(), **saved}, folder / SCHEDULE_NAME)

    def read_schedule(self, folder: Path) -> dict[str, Any]:
        """What `save_schedule` wrote, if it suits this run."""
        saved = load_nested(folder / SCHEDULE_NAME) if (folder / SCHEDULE_NAME).exists() else {}
        zero, now = self._runtime.record.zero, self._kinds()
        unsaid = now["optimizer"] if zero and not zero.uses_our_adamw else "AdamW"
        before = saved.get("kinds", {"optimizer": unsaid, "scheduler": "that of the flags"})
        changes = [
            f"the {part} has changed from {before[part]} to {now[part]}" for part in now if before[part] != now[part]
        ]
        if len(saved.get("groups", self._first_rates)) != len(self._first_rates):
            changes.append("the optimizer's groups have changed")
        if changes:
            raise UserError(f"Cannot resume from {folder}: {'; '.join(changes)}. Undo that, or start afresh.")
        return saved

    def resume_schedule(self, saved: Mapping[str, Any], steps_done: int) -> None:
        """The flags' schedule runs again up to here, so that a flag which has changed takes effect."""
        self._steps_done, self._metrics, scheduler = steps_done, [], self.scheduler
        for group, values in zip(self.optimizer.param_groups, saved.get("groups", ()), strict=False):
            group.update(values)
        self.optimizer.state.update(saved.get("shared", {}))
        vars(self.optimizer)["_opt_called"] = True
        if "scheduler" in saved:
            scheduler.load_state_dict(saved["scheduler"])
            return
        for group, rate in zip(self.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = rate
        for metric in saved.get("metrics", ()):
            self.observe(metric)
        if isinstance(scheduler, LambdaLR):
            scheduler.last_epoch = steps_done - 1
            scheduler.step()
        elif not self.follows_metric:
            for _ in range(steps_done):
                scheduler.step()


def _placer(weight: Tensor, on_host: bool) -> Callable[[Tensor], Tensor]:
    def place(value: Tensor) -> Tensor:
        if value.shape == weight.shape and not weight.is_contiguous():  # a fused kernel wants the weight's layout
            return torch.empty_like(weight, dtype=value.dtype).copy_(value)
        return value.to("cpu" if on_host else weight.device, copy=True)

    return place
