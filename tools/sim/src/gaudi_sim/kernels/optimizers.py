"""`FusedAdamW` and `FusedClipNorm`. Both end the graph before and after their work."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gaudi_sim.execution import DeviceOp
from gaudi_sim.kernels.define import check, check_on_device
from gaudi_sim.recorder import recorder


def _adamw_on_host(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    step_size: Tensor,
    decay: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
        mean.copy_(mean.float() * beta1 + gradient.float() * (1 - beta1))
        square.copy_(square.float() * beta2 + gradient.float() ** 2 * (1 - beta2))
        weight.copy_(weight.float() * decay.item() - step_size.item() * mean.float() / (square.float().sqrt() + eps))


def _clip_on_host(gradients: list[Tensor], max_norm: float) -> Tensor:
    norm = math.sqrt(sum(float(gradient.double().square().sum()) for gradient in gradients))
    for gradient in gradients:
        gradient.mul_(min(max_norm / (norm + 1e-6), 1.0))  # in this order a NaN spreads, as on a card
    return torch.tensor([norm], dtype=gradients[0].dtype)


_adamw = DeviceOp("hpu::optimizer_adamw", _adamw_on_host)
_clip = DeviceOp("hpu::fused_clip_norm", _clip_on_host)


class FusedAdamW(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        moments_dtype: torch.dtype | tuple[torch.dtype, torch.dtype] | None = None,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"FusedAdamW needs lr and eps of 0 or more, and betas in [0, 1): got {lr}, {eps}, {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})
        self.moments_dtype = moments_dtype if isinstance(moments_dtype, tuple) else (moments_dtype, moments_dtype)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            recorder.mark_step()
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(group, weights)
        recorder.mark_step()
        return loss

    def _update(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        check_on_device("FusedAdamW", *weights)
        check(len({weight.dtype for weight in weights}) == 1, "FusedAdamW needs one dtype in each parameter group")
        for weight in weights:
            if not self.state[weight]:
                mean, square = (torch.zeros(weight.shape, dtype=each or weight.dtype) for each in self.moments_dtype)
                self.state[weight].update(step=0, exp_avg=mean.to("hpu"), exp_avg_sq=square.to("hpu"))
        step = group["step"] = group.get("step", 0) + 1
        (beta1, beta2), rate = group["betas"], group["lr"]
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step) if group.get("bias_correction", True) else 1
        # Tensors, so a new rate is no new graph. In bf16 the decay factor rounds to 1.
        factors = [
            torch.tensor([factor], dtype=weights[0].dtype).to("hpu", non_blocking=True)
            for factor in (rate * correction, 1 - rate * group["weight_decay"])
        ]
        moments = ([self.state[weight][key] for weight in weights] for key in ("exp_avg", "exp_avg_sq"))
        _adamw(weights, [weight.grad for weight in weights], *moments, *factors, beta1, beta2, group["eps"])


class FusedClipNorm:
    def __init__(self, parameters: Iterable[Tensor], max_norm: float) -> None:
        self._dtype = next(iter(parameters)).dtype
        self._max_norm = max_norm

    def clip_norm(self, parameters: Tensor | Iterable[Tensor]) -> Tensor:
        weights = [parameters] if isinstance(parameters, Tensor) else parameters
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if not gradients:
            return torch.tensor(0.0)
        check_on_device("FusedClipNorm", *gradients)
        check(all(each.dtype == self._dtype for each in gradients), "FusedClipNorm needs its first parameter's dtype")
        recorder.mark_step()
        if not recorder.is_lazy:
            torch.zeros(1, dtype=self._dtype).to("hpu")  # the place for the norm, in a copy that blocks
        norm: Tensor = _clip(gradients, self._max_norm)
        recorder.mark_step()
        return norm
