"""A cheaper forward pass for PEFT's LoRA layers. PEFT itself need not be installed."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.dropout import dropout_like

__all__ = ["merged_weight", "swap_lora"]


def swap_lora(model: nn.Module, dtype: torch.dtype, adapter_dtype: torch.dtype) -> None:
    """Any layer with more than two plain products keeps PEFT's forward pass. See `Runtime.linear_dtype`."""
    from peft.tuners import lora

    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values()):
            vars(layer).update(forward=MethodType(_adapt, layer), _dtype=dtype, _adapter_dtype=adapter_dtype)


def _adapt(layer: Any, hidden: Tensor) -> Tensor:
    """PEFT's own would widen the input, and scale the wide output."""
    output: Tensor = layer.base_layer(hidden)
    for name in layer.active_adapters if not layer.disable_adapters else ():
        dropped = dropout_like(layer.lora_dropout[name], hidden.to(layer._adapter_dtype))
        narrow = layer.lora_A[name](dropped) * layer.scaling[name]
        output = output + layer.lora_B[name](narrow.to(layer._adapter_dtype))
    return output.to(layer._dtype)


def merged_weight(layer: Any) -> Tensor:
    """The matrix of a linear layer, with its plain LoRA adapter if it has one."""
    weight: Tensor = layer.weight
    for name in getattr(layer, "lora_A", ()):
        weight = weight + layer.lora_B[name].weight @ (layer.lora_A[name].weight * layer.scaling[name])
    return weight
