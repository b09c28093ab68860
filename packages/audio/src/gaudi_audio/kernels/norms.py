"""Group and batch norms whose statistics leave out padding. Their twins are the stock modules, on the frames alone."""

from typing import Any

import torch
from torch import Tensor


def norm_inside(norm: Any, hidden: Tensor, inside: Tensor) -> Tensor:
    """On `[clips, channels, frames]`, for a batch norm in training or a group norm with a group for each channel."""
    is_batch = hasattr(norm, "running_mean")
    dims, kept = (0, 2) if is_batch else (2,), inside.unsqueeze(1)
    with torch.autocast(hidden.device.type, enabled=False):
        count = kept.float().sum(dims, keepdim=True).clamp(min=1)
        mean = torch.where(kept, hidden.float(), 0).sum(dims, keepdim=True) / count
        centred = torch.where(kept, hidden.float() - mean, 0)
        variance = (centred * centred).sum(dims, keepdim=True) / count
        if is_batch:
            _track(norm, mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        scale = norm.weight.float().unsqueeze(-1) * (variance + norm.eps).rsqrt()
        return torch.addcmul(norm.bias.float().unsqueeze(-1), centred, scale).to(hidden.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.add_(((value.flatten() - running) * norm.momentum).to(running.dtype))
    norm.num_batches_tracked.add_(1)
