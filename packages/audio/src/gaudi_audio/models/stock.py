"""The path for architectures that have no static forward pass: padded batches through the stock model."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from gaudi_audio.data.masking import MOST_FORCED_SHARE
from gaudi_audio.data.padded import HostWork
from gaudi_audio.data.padded import PaddedInputs as PaddedInputs
from gaudi_audio.models.fitting import Current, StaticOps, fit_to_padding
from gaudi_core.common.console import notice


class StockLogits(nn.Module):
    """The model's own forward pass. Unless it is `fitted`, it draws for itself and sees the padding."""

    def __init__(self, model: Any, wrap: Callable[[Any], Any] = lambda model: model, fitted: bool = True) -> None:
        """`wrap` makes the module that runs the model, once that is fitted."""
        super().__init__()
        self.current = Current()
        self.work, self.ops = fit_to_padding(model, self.current) if fitted else (HostWork(), StaticOps(False, False))
        self.network = wrap(model)

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        self.current.inputs = inputs
        with self.ops:
            logits: Tensor = self.network(**inputs["stock"]).logits
        return logits


def fit_minimum_masks(config: Any, shortest_frames: int) -> None:
    """The stock model has one minimum for all clips, so the shortest decides it."""
    if getattr(config, "mask_time_prob", 0) > 0:
        fitting = int(MOST_FORCED_SHARE * shortest_frames) // config.mask_time_length
        if fitting < config.mask_time_min_masks:
            notice(f"mask_time_min_masks is lowered to {fitting}, so that SpecAugment does not blank short clips.")
            config.mask_time_min_masks = fitting
