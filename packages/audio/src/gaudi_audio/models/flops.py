"""The matrix work that training an audio model needs."""

import math
from typing import Any

from torch import nn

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


def whisper_flops(model: Any, tokens_per_clip: float, visits_per_encoding: float) -> tuple[float, float, float]:
    """For one token with its share of the clip, for one scored token, and for one score among the tokens.

    The spectrogram and the two convolutions are left out, since they skip the silence that fills most clips up to 30 s.
    """
    config, encoder, decoder = model.config, model.model.encoder.layers, model.model.decoder.layers
    frames, per_score = config.max_source_positions, score_flops(config.decoder_layers * config.d_model)
    products, scores = weight_flops(encoder.parameters()), frames * score_flops(config.encoder_layers * config.d_model)
    is_trained = any(weight.requires_grad for weight in model.model.encoder.parameters())
    per_frame = products + scores if is_trained else (products / 2 + scores / 3) / visits_per_encoding
    per_token = weight_flops(decoder.parameters()) + frames * per_frame / tokens_per_clip
    projections = [each for layer in decoder for each in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)]
    is_random = config.attention_dropout > 0 or set(map(type, projections)) != {nn.Linear}
    if tokens_per_clip < config.d_model / config.decoder_attention_heads and not is_random:  # as `_listen` chooses
        per_token += frames * per_score * config.decoder_attention_heads * (1 if is_trained else 2 / 3)
    else:
        for weight in (weight for each in projections for weight in each.parameters()):  # they run on the frames
            share = 1 if is_trained else 2 / 3 if weight.requires_grad else 1 / 2
            per_token += weight_flops([weight]) * (share * frames / tokens_per_clip - 1)
        per_token += frames * per_score
    return per_token, weight_flops([model.get_output_embeddings().weight]), per_score
