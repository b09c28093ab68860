"""The optimizer with its schedule, in the form that suits the device."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime import hpu_kernels
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept
from gaudi_core.training.schedulers import Schedule

Groups = list[dict[str, Any]]
ADAMW_FLAGS = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimization:
    """A torch optimizer that follows a schedule. Its state goes by parameter name, alike on every device."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule, runtime: Runtime) -> None:
        self.optimizer = optimizer
        self._schedule = schedule
        self._runtime = runtime

    def follow_schedule(self, steps_done: int) -> None:
        """Set the rate of the next `optimizer.step()`."""
        rate = self._as_rate(self._schedule(steps_done))
        for group in self.optimizer.param_groups:
            group["lr"] = rate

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

    def state(self, named: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """AdamW's moments, on the host."""
        state = self.optimizer.state
        return {f"{name}.{key}": state[each][key].cpu().contiguous() for name, each in named.items() for key in MOMENTS}

    def load_state(self, named: Mapping[str, nn.Parameter], state: Mapping[str, Tensor], steps_done: int) -> None:
        for name, weight in named.items():
            moments = {key: state[f"{name}.{key}"].to(weight.device, copy=True) for key in MOMENTS}
            self.optimizer.state[weight] = moments
        self._set_count(steps_done)

    def _as_rate(self, rate: float) -> float | Tensor:
        return rate

    def _set_count(self, steps_done: int) -> None:
        """The count behind AdamW's bias correction."""
        for state in self.optimizer.state.values():
            state["step"] = torch.tensor(float(steps_done)).to(self._runtime.device)


class _Capturable(Optimization):
    """With its rate and step count on the device, no changing Python number is baked into a graph."""

    def _as_rate(self, rate: float) -> Any:
        return self._runtime.to_device(torch.tensor(rate))


class _Replayed(Optimization):
    """A CUDA graph reads the rate from one place."""

    def _as_rate(self, rate: float) -> Any:
        return self.optimizer.param_groups[0]["lr"].fill_(rate)


class _GaudiFused(Optimization):
    def _set_count(self, steps_done: int) -> None:
        hpu_kernels.set_fused_step(self.optimizer, steps_done)


def create_adamw(
    groups: Groups, args: TrainingArguments, schedule: Schedule, runtime: Runtime, steps_in_parts: bool = False
) -> Optimization:
    """The device's fastest. With `steps_in_parts`, an update calls `step` several times, each for some weights."""
    options, record = adamw_options(args), runtime.record
    if runtime.device.type != "hpu":
        record.kernels["optimizer"] = "torch.optim.AdamW (fused)"
        if runtime.replays_training:
            options |= {
                "lr": runtime.to_device(torch.tensor(options["lr"])),
                "capturable": runtime.device.type == "cuda",
            }
        kind = _Replayed if runtime.replays_training else Optimization
        return kind(torch.optim.AdamW(groups, fused=True, **options), schedule, runtime)
    if runtime.config.use_fused_adam:
        if steps_in_parts:
            record.fall_back("FusedAdamW", "torch.optim.AdamW", "it would count each of ZeRO-3's parts as a step")
        elif accept(runtime, "FusedAdamW", hpu_kernels.check_fused_adamw(runtime.device), fallback="torch.optim.AdamW"):
            record.kernels["optimizer"] = "FusedAdamW"
            return _GaudiFused(hpu_kernels.fused_adamw(groups, **options), schedule, runtime)
    record.kernels["optimizer"] = "torch.optim.AdamW"
    options["lr"] = runtime.to_device(torch.tensor(options["lr"]))
    return _Capturable(torch.optim.AdamW(groups, capturable=True, foreach=True, **options), schedule, runtime)


def adamw_options(args: TrainingArguments) -> dict[str, Any]:
    return {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}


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
