"""`FusedRMSNorm`."""

from typing import Any

import torch
from torch import Tensor

from gaudi_sim.kernels.define import FLOATS, PositionalOnly, check, check_on_device, define


def _forward(data: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    root = (data.float().norm(dim=-1, keepdim=True) ** 2 / data.shape[-1] + eps).sqrt()
    return (data.float() / root * gamma.float()).to(data.dtype), root


def _backward(upstream: Tensor, data: Tensor, gamma: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    unit, scaled = data.float() / root, upstream.float() * gamma.float()
    d_data = (scaled - unit * (scaled * unit).sum(dim=-1, keepdim=True) / data.shape[-1]) / root
    d_gamma = (upstream.float() * unit).reshape(-1, data.shape[-1]).sum(dim=0)
    return d_data.to(data.dtype), d_gamma.to(gamma.dtype)


define("rms_norm(Tensor data, Tensor gamma, float eps) -> (Tensor, Tensor)", _forward)
define("rms_norm_backward(Tensor upstream, Tensor data, Tensor gamma, Tensor root) -> (Tensor, Tensor)", _backward)


class FusedRMSNorm(PositionalOnly):
    @staticmethod
    def forward(
        ctx: Any,
        data_in: Tensor,
        gamma: Tensor,
        eps: float,
        use_stages: bool = True,
        bwd_mode: int = 0,
        fast_math: bool = False,
    ) -> Any:
        check_on_device("FusedRMSNorm", data_in, gamma)
        check(gamma.shape == data_in.shape[-1:], "FusedRMSNorm needs gamma as long as the input's last dimension")
        check(data_in.dtype == gamma.dtype and gamma.dtype in FLOATS, "FusedRMSNorm needs input and gamma in one dtype")
        output, root = torch.ops.hpu.rms_norm(data_in, gamma, eps)
        ctx.save_for_backward(data_in, gamma, root)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.hpu.rms_norm_backward(upstream, *ctx.saved_tensors), None, None, None, None
