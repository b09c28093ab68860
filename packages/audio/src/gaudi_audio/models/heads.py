"""The heads over the static forward pass, and the CTC loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING, MODEL_FOR_CTC_MAPPING

from gaudi_audio.kernels.ctc import CtcLoss
from gaudi_audio.models.wav2vec2 import StaticHead
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.rows import take_rows


class StaticLogits(StaticHead):
    """`[examples, classes]`."""

    stock_classes = MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        if self.model.config.use_weighted_layer_sum:
            states: list[Tensor] = []
            self.backbone(inputs, states)
            hidden = (torch.stack(states) * self.model.layer_weights.softmax(dim=-1).view(-1, 1, 1)).sum(dim=0)
        else:
            hidden = self.backbone(inputs)
        # The projector is linear, so it can follow the mean and run once for a clip, not once for a frame.
        with torch.autocast(hidden.device.type, enabled=False):
            owned = (inputs["clip_first"].unsqueeze(-1) == inputs["token_first"]).float()
            pooled = owned @ hidden.float() / owned.sum(dim=1, keepdim=True).clamp(min=1)
        logits: Tensor = self.model.classifier(self.model.projector(pooled.to(hidden.dtype)))
        return logits


class StaticFrameLogits(StaticHead):
    """`[examples, width, vocabulary]`. What lies past a clip's frames means nothing."""

    stock_classes = MODEL_FOR_CTC_MAPPING

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        logits = self.model.lm_head(dropout_like(self.model.dropout, self.backbone(inputs)))
        frames = inputs["clip_first"].unsqueeze(-1) + torch.arange(inputs["grids"][0][1], device=logits.device)
        return take_rows(logits, frames.clamp(0, len(logits) - 1).flatten()).view(*frames.shape, -1)


class Recognizer(nn.Module):
    """Frame logits with their CTC loss."""

    def __init__(self, logits: nn.Module, ctc: CtcLoss, config: Any) -> None:
        super().__init__()
        self.logits = logits
        self._ctc = ctc
        self._options = config.pad_token_id, config.ctc_zero_infinity

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        logits = self.logits(inputs).float()
        outputs = {} if self.training else {"ids": logits.argmax(dim=-1)}
        if "targets" in inputs:
            # Gaudi's autocast would lower log_softmax and the product to bf16.
            with torch.autocast(logits.device.type, enabled=False):
                log_probs = logits.transpose(0, 1).log_softmax(dim=-1)
                losses = self._ctc(
                    log_probs, inputs["targets"], inputs["frames"], inputs["target_lengths"], *self._options
                )
                outputs["loss"] = (losses * inputs["weights"]).sum()
        return outputs
