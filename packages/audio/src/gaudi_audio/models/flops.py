"""The matrix work that training an audio model needs."""

import math
from typing import Any

from gaudi_core.kernels.flops import score_flops, weight_flops


def audio_flops(model: Any, visits_per_encoding: float) -> tuple[float, float]:
    """For one frame, and for one score. The layers count as often as LayerDrop is expected to keep them."""
    config, named = getattr(model.config, "encoder_config", model.config), dict(model.named_parameters())
    kept = 1 - (getattr(config, "layerdrop", None) or 0)
    per_frame = sum(
        weight_flops([weight]) * (kept if "encoder.layers." in name else 1)
        for name, weight in named.items()
        if ".feature_extractor." not in name
    )
    for index in range(len(strides := getattr(config, "conv_stride", ()))):
        for weight in (each for name, each in named.items() if name.endswith(f"conv_layers.{index}.conv.weight")):
            # Nothing before the encoder is trained, so a frozen one has no backward pass.
            share = 1 if weight.requires_grad else 0.5 / visits_per_encoding
            per_frame += share * weight_flops([weight]) * math.prod(strides[index + 1 :])
    return per_frame, kept * score_flops(getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0))
