"""DoRA's forward pass in a form that compiles. PEFT's asks what class a weight has, which breaks the graph."""

from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from torch.nn import functional


class _StaticDora(DoraLinearVariant):
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        """`result` is the frozen layer's for `x`."""
        a, b, dropout = (each[active_adapter] for each in (module.lora_A, module.lora_B, module.lora_dropout))
        base, scaling = module.base_layer, module.scaling[active_adapter]
        weight = base.weight.T if module.fan_in_fan_out else base.weight
        with torch.autocast(x.device.type, enabled=False):  # the lengths are constants to the gradient
            lengths = torch.linalg.vector_norm(weight + scaling * (b.weight.detach() @ a.weight.detach()), dim=1)
            stretch = module.lora_magnitude_vector[active_adapter].weight / lengths
        if module.training and not isinstance(dropout, nn.Identity):
            x = dropout(x)
            frozen = functional.linear(x.to(weight.dtype), weight)
        else:
            frozen = result if base.bias is None else result - base.bias
        output: Tensor = result + (stretch - 1) * frozen + stretch * scaling * b(a(x))
        return output


def use_static_dora(model: Any) -> None:
    for layer in model.modules():
        variants: Any = layer.lora_variant if isinstance(layer, lora.Linear) else {}
        for name, variant in variants.items():
            if type(variant) is DoraLinearVariant:
                variants[name] = _StaticDora()
