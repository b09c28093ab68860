"""What AdaLoRA adds to training: a penalty that keeps its factors orthogonal, and the pruning of ranks.

PEFT does both in its own model's forward pass and on the host. Here they are static: a pruned rank keeps its place
and has a singular value of zero, and the schedule reaches the device as a tensor.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft.tuners.adalora import SVDLinear
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Companion

_STATE_NAME = "adalora_state.safetensors"
_Factors = list[tuple[list[Tensor], ...]]
"""For each group of layers of one shape: all its A `[rank, in]`, all its B `[out, rank]`, and all its E `[rank, 1]`."""


class AdaLora(Companion):
    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._config, self._name, self._runtime = model.active_peft_config, model.active_adapter, runtime
        groups = defaultdict(list)
        for layer in model.modules():
            if isinstance(layer, SVDLinear):
                groups[layer.in_features, layer.out_features].append(layer)
        self._groups = list(groups.values())
        self._layers = sum(map(len, self._groups))

    def _factors(self) -> _Factors:
        """Looked up for each use, as a move to the device makes new parameters."""
        parts = ("lora_A", "lora_B", "lora_E")
        return [tuple([getattr(each, part)[self._name] for each in group] for part in parts) for group in self._groups]

    def penalty(self) -> Tensor:
        """The mean distance of the factors' Gram matrices from the identity, times its weight."""
        stacks = [each for a, b, _ in self._factors() for each in (torch.stack(a), torch.stack(b).mT)]
        with torch.autocast(stacks[0].device.type, enabled=False):
            grams = torch.cat([each @ each.mT for each in stacks])
            errors = grams - torch.eye(grams.shape[-1], device=grams.device)
            penalty: Tensor = self._config.orth_reg_weight * torch.linalg.vector_norm(errors, dim=(1, 2)).mean()
        return penalty

    def start(self, optimizer: torch.optim.Optimizer, total_steps: int) -> None:
        """From now on the ranks are allocated after each step of `optimizer`, while it still has its gradients."""
        config, factors = self._config, self._factors()
        with torch.no_grad():
            self._sensitivity = [torch.zeros_like(_side_by_side(*group)) for group in factors]
            self._uncertainty = [torch.zeros_like(each) for each in self._sensitivity]
            kept = [torch.stack(values).cpu() != 0 for _, _, values in factors]
        self._most = config.init_r * self._layers
        self._least = min(self._most, config.target_r * self._layers)
        self._is_settled = 0 < (count := sum(int(each.sum()) for each in kept)) <= self._least
        if self._is_settled:  # scores that are never updated, and that prune what is pruned
            notice("AdaLoRA has allocated this adapter's ranks already, and they stay as they are.")
            self._least = count
            for state, mask in zip(self._sensitivity + self._uncertainty, kept * 2, strict=True):
                state.add_(self._runtime.to_device(mask.float()))
        elif total_steps <= (fixed := max(config.tinit, 1) + config.tfinal):
            raise UserError(
                f"AdaLoRA allocates no ranks in its first {max(config.tinit, 1)} and last {config.tfinal} steps, and "
                f"this run has {total_steps}. Train for over {fixed} steps, or give a new adapter a lower "
                "--adalora_tinit and --adalora_tfinal."
            )
        else:
            config.total_step = total_steps
        self._orders = self._runtime.to_device(torch.zeros(2))
        allocate = self._runtime.as_one_launch(_allocate)

        @torch.no_grad()
        def after_step(*_: object) -> None:
            gradients: Any = [tuple([each.grad for each in part] for part in group) for group in factors]
            allocate(factors, gradients, self._sensitivity, self._uncertainty, self._orders, config.beta1, config.beta2)

        optimizer.register_step_post_hook(after_step)

    def before_update(self, step: int) -> None:
        """Tell the device whether this update counts for the scores, and how many ranks to prune after it."""
        config = self._config
        end = config.total_step - config.tfinal
        if is_over := self._is_settled or step >= end:
            budget = self._least
        elif step > config.tinit and step % config.deltaT == 0:
            left = 1 - (step - config.tinit) / (end - config.tinit)
            budget = int((self._most - self._least) * left**3 + self._least)
        else:
            budget = self._most
        self._orders.copy_(self._runtime.to_device(torch.tensor([float(not is_over), self._most - budget])))

    def _state(self) -> dict[str, Tensor]:
        kinds = {"sensitivity": self._sensitivity, "uncertainty": self._uncertainty}
        return {f"{kind}.{index}": each for kind, tensors in kinds.items() for index, each in enumerate(tensors)}

    def save_state(self, folder: Path) -> None:
        save_file({name: each.cpu().contiguous() for name, each in self._state().items()}, folder / _STATE_NAME)

    def load_state(self, folder: Path) -> None:
        saved = load_file(folder / _STATE_NAME)
        for name, each in self._state().items():
            each.copy_(self._runtime.to_device(saved[name]))
        self._runtime.mark_step()


def _side_by_side(a: list[Tensor], b: list[Tensor], e: list[Tensor]) -> Tensor:
    """`[layers, rank, in + out + 1]`: all that belongs to a rank is in one row."""
    return torch.cat([torch.stack(a), torch.stack(b).mT, torch.stack(e)], dim=-1)


def _allocate(
    factors: _Factors,
    gradients: _Factors,
    sensitivity: list[Tensor],
    uncertainty: list[Tensor],
    orders: Tensor,
    beta1: float,
    beta2: float,
) -> None:
    """Update the running means of each weight's importance, and zero the singular values of the least important."""
    learns, to_prune, parts = orders[0] > 0, orders[1], []
    for weights, slopes, mean, spread in zip(factors, gradients, sensitivity, uncertainty, strict=True):
        now = (_side_by_side(*weights) * _side_by_side(*slopes)).abs()
        mean.copy_(torch.where(learns, beta1 * mean + (1 - beta1) * now, mean))
        spread.copy_(torch.where(learns, beta2 * spread + (1 - beta2) * (now - mean).abs(), spread))
        sizes = [weights[0][0].shape[1], weights[1][0].shape[0], 1]
        parts.append(sum(each.mean(dim=-1) for each in (mean * spread).split(sizes, dim=-1)))
    scores = torch.cat(parts)  # type: ignore[arg-type]
    ordered = scores.flatten().sort().values
    threshold = torch.where(torch.arange(len(ordered), device=orders.device) < to_prune, ordered, -1).amax()
    keeps = (scores > threshold).to(scores.dtype).unsqueeze(-1)
    torch._foreach_mul_([each for _, _, values in factors for each in values], keeps.unbind())


class Penalized(nn.Module):
    """In training each term of the summed loss carries the penalty, so an update's mean has it exactly once."""

    def __init__(self, scores: nn.Module, adalora: AdaLora) -> None:
        super().__init__()
        self.scores = scores
        self._adalora = adalora

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = self.scores(inputs)
        if not self.training:
            return outputs
        is_term = inputs.get("is_pair", inputs["is_scored"])
        with torch.autocast(outputs["loss"].device.type, enabled=False):
            return {**outputs, "loss": outputs["loss"] + self._adalora.penalty() * is_term.float().sum()}
