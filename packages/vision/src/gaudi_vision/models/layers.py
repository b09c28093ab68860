"""What the static forward passes share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gaudi_core.kernels.attention import Attention, plain_attention
from gaudi_core.kernels.flops import weight_flops
from gaudi_core.kernels.recompute import run_block


@dataclass(frozen=True)
class Kernels:
    """The forms that the forward pass runs with. The defaults are the plain twins."""

    attention: Attention = plain_attention
    dtype: torch.dtype = torch.float32
    linear_dtype: torch.dtype = torch.float32
    """See `Runtime.linear_dtype`."""


def drop_rate_of(layer: Any) -> Tensor | None:
    """Of stochastic depth. A tensor, so that blocks with different rates share their compiled code."""
    rate = getattr(getattr(layer, "drop_path", None), "drop_prob", 0.0)
    return torch.tensor(rate) if rate else None


def drop_path(update: Tensor, rate: Tensor | None) -> Tensor:
    """Stochastic depth, drawn in fp32 whatever the precision of `update`."""
    if rate is None:
        return update
    kept = torch.rand(len(update), 1, 1, device=update.device) >= rate
    return update * torch.where(kept, 1 / (1 - rate), 0).to(update.dtype)


def patch_flops(embeddings: Any) -> float:
    """For one patch. Pixels need no gradient, and so a frozen projection has no backward pass."""
    weight: Tensor = embeddings.patch_embeddings.projection.weight
    return weight_flops([weight]) - 2.0 * weight.numel()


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
