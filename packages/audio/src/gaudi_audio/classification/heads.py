"""The classification head over the static forward pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Wav2Vec2ForSequenceClassification

from gaudi_audio.wav2vec2 import Grid, StaticHead


class StaticLogits(StaticHead):
    """`[examples, classes]`."""

    stock_class = Wav2Vec2ForSequenceClassification

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        grid = Grid.of(inputs)
        if self.model.config.use_weighted_layer_sum:
            states: list[Tensor] = []
            self.backbone(inputs, states)
            hidden = (torch.stack(states) * self.model.layer_weights.softmax(dim=-1).view(-1, 1, 1)).sum(dim=0)
        else:
            hidden = self.backbone(inputs)
        # The projector is linear, so it can follow the mean and run once for a clip, not once for a frame.
        lengths = grid.mask.sum(dim=1, keepdim=True).clamp(min=1)
        pooled = grid.spread_with_zeros(hidden).sum(dim=1, dtype=torch.float32) / lengths
        logits: Tensor = self.model.classifier(self.model.projector(pooled.to(hidden.dtype)))
        return logits
