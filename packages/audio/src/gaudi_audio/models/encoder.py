"""Wav2Vec2's convolutional encoder over clips that lie end to end."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.kernels.rows import sum_rows, take_rows
from gaudi_core.kernels.skipping import passing_over


class PackedEncoder(nn.Module):
    """Gives each clip of a packed waveform the features that the stock encoder gives that clip alone.

    Its states are `[frames, channels]`, which is the layout that matrix units and the norms want.
    """

    def __init__(self, stock: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = stock.conv_layers
        self.dtype = dtype

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """`features` is in the cache's dtype whether or not there is a cache. See `pack_waveforms` for the inputs."""
        hidden = inputs["windows"].to(self.layers[0].conv.weight.dtype)
        for index, layer in enumerate(self.layers):
            conv, norm = layer.conv, getattr(layer, "layer_norm", None)
            # A window's samples are the first layer's channels.
            weight, stride = (conv.weight, conv.stride[0]) if index else (conv.weight.mT, 1)
            if norm is not None and _is_group_norm(norm):  # which takes the bias off again
                centred = passing_over(_convolve(hidden, weight, None, stride), [conv.bias] * (conv.bias is not None))
                hidden = _scale_per_clip(centred, norm, inputs["slot_owner"], inputs["slot_counts"])
            else:
                hidden = _convolve(hidden, weight, conv.bias, stride)
                hidden = hidden if norm is None else norm(hidden)
            hidden = layer.activation(hidden)
        return {"features": hidden.to(self.dtype).contiguous()}


def _is_group_norm(norm: nn.Module) -> bool:
    return isinstance(getattr(norm, "original_module", norm), nn.GroupNorm)  # PEFT may have wrapped it


def _convolve(hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """In two dimensions, as `conv1d` would copy its input to put the channels first."""
    image = hidden[None, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, weight.unsqueeze(2), bias, (1, stride)).permute(0, 2, 3, 1).flatten(0, 2)


def _scale_per_clip(centred: Tensor, norm: nn.GroupNorm, owner: Tensor, counts: Tensor) -> Tensor:
    """The rest of a group norm over each clip's own length, for channels whose means are zero already."""
    with torch.autocast(centred.device.type, enabled=False):
        slots = centred.unflatten(0, (len(owner), -1))
        squares = take_rows(sum_rows((slots * slots).sum(dim=1, dtype=torch.float32), owner, len(owner)), owner)
        scale = norm.weight * (squares / counts.unsqueeze(-1) + norm.eps).rsqrt()
        return torch.addcmul(norm.bias.to(slots.dtype), slots, scale.to(slots.dtype).unsqueeze(1)).flatten(0, 1)
