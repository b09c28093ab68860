"""What the static ViT and Swin share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gaudi_core.kernels.attention import Attention, plain_attention
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.recompute import run_block


@dataclass(frozen=True)
class Kernels:
    """The forms that the forward pass runs with. The defaults are the plain twins."""

    attention: Attention = plain_attention
    dtype: torch.dtype = torch.float32
    linear_dtype: torch.dtype = torch.float32
    """See `Runtime.linear_dtype`."""


def add_feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    return hidden + dropout_like(layer.dropout, layer.mlp(layer.layernorm_after(hidden)))


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class StaticClassifier(nn.Module):
    """Maps `pixel_values` of one size to the logits of a stock model."""

    stock_class: ClassVar[Any]
    name: ClassVar[str]
    fuses_attention: ClassVar[bool]
    blocks: nn.ModuleList
    flops: float
    """For one image, forward and backward."""

    def __init__(self, model: Any, size: tuple[int, int], kernels: Kernels, recompute: bool = False) -> None:
        """`size` is the images' width and height."""
        super().__init__()
        self.model = model
        self.recompute = recompute

    @staticmethod
    def narrow_sizes(config: Any) -> dict[str, int | Sequence[int]]:
        """What to change in `config` for the self-check's small copy."""
        raise NotImplementedError

    def run_blocks(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = run_block(block, hidden, recompute=self.recompute)
        return hidden
