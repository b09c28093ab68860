"""Wav2Vec2's convolutional encoder over clips that lie end to end."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.rows import sum_rows, take_rows

_PROBE = 1024.0


class PackedEncoder(nn.Module):
    """Gives each clip of a packed waveform the features that the stock encoder gives that clip alone."""

    def __init__(self, stock: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = stock.conv_layers
        self.dtype = dtype

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """`features` is `[frames, channels]`, in the cache's dtype whether or not there is a cache."""
        hidden = inputs["waveform"][None, None]
        for layer in self.layers:
            norm = getattr(layer, "layer_norm", None)
            if isinstance(norm, nn.GroupNorm):
                hidden = layer.activation(_group_norm_per_clip(layer.conv(hidden), norm, inputs))
            else:
                hidden = layer(hidden)
        return {"features": hidden[0].t().to(self.dtype).contiguous()}


def _group_norm_per_clip(hidden: Tensor, norm: nn.GroupNorm, inputs: Mapping[str, Tensor]) -> Tensor:
    """Normalise each channel over each clip's own length. Only the first layer has a group norm."""
    inside, owner, counts = inputs["slot_inside"], inputs["slot_owner"], inputs["slot_counts"]

    def mean_per_clip(values: Tensor) -> Tensor:
        totals = sum_rows(values.sum(dim=-1).t(), owner, len(owner))
        return (take_rows(totals, owner).t() / counts).unsqueeze(-1)

    with torch.autocast(hidden.device.type, enabled=False):
        slots = hidden.view(-1, *inside.shape).float()
        centred = torch.where(inside, slots - mean_per_clip(torch.where(inside, slots, 0)), 0)
        weight, bias = _affine_terms(norm, hidden)
        scale = weight * (mean_per_clip(centred * centred) + norm.eps).rsqrt()
        return torch.addcmul(bias, centred, scale).view(hidden.shape).to(hidden.dtype)


def _affine_terms(norm: nn.GroupNorm, like: Tensor) -> tuple[Tensor, Tensor]:
    """The norm's weight and bias as `[channels, 1, 1]`.

    They come from calling it on values that normalise to -1 and 1, as sharded weights exist only during a call.
    """
    probe = torch.arange(-_PROBE, 2 * _PROBE, 2 * _PROBE, device=like.device, dtype=norm.weight.dtype)
    low, high = norm(probe.repeat(1, norm.num_channels, 1)).float().view(-1, 1, 1, 2).unbind(-1)
    return (high - low) / 2, (high + low) / 2
