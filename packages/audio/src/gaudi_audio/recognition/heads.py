"""The CTC head over the static forward pass, and its loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Wav2Vec2ForCTC

from gaudi_audio.recognition.kernels import CtcLoss
from gaudi_audio.wav2vec2 import Grid, StaticHead
from gaudi_core.kernels.dropout import dropout_like


class StaticFrameLogits(StaticHead):
    """`[examples, width, vocabulary]`. What lies past a clip's frames means nothing."""

    stock_class = Wav2Vec2ForCTC

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        return Grid.of(inputs).spread(self.model.lm_head(dropout_like(self.model.dropout, self.backbone(inputs))))


class Recognizer(nn.Module):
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
