"""SpecAugment and LayerDrop, drawn on the host so that the device step never branches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The most of a clip that one span, or all the spans that a minimum forces, may cover.
MOST_FORCED_SHARE = 0.2


def span_mask(
    length: int, probability: float, span: int, min_spans: int, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Mask about `probability` of `length` positions in spans, as transformers does for long clips.

    In a short clip the spans shrink to fit, where transformers' would blank most of it.
    """
    budget = int(length * MOST_FORCED_SHARE)
    span = max(1, min(span, budget // max(min_spans, 1)))
    drawn = int(probability * length / span + rng.random())
    count = min(max(drawn, min(min_spans, budget // span)), length // span)
    starts = rng.choice(length - span + 1, count, replace=False)
    mask = np.zeros(length, bool)
    mask[starts[:, None] + np.arange(span)] = True
    return mask


def augments(config: Any) -> bool:
    """Data2Vec's config has no switch."""
    return bool(getattr(config, "apply_spec_augment", True))


def time_mask(frames: int, config: Any, rng: np.random.Generator) -> NDArray[np.bool_]:
    """SpecAugment: which of a clip's frames are hidden."""
    return span_mask(frames, config.mask_time_prob, config.mask_time_length, config.mask_time_min_masks, rng)


def feature_mask(config: Any, rng: np.random.Generator) -> NDArray[np.bool_]:
    """SpecAugment: which channels are zeroed in all of a clip's frames."""
    probability, span = config.mask_feature_prob, config.mask_feature_length
    least = getattr(config, "mask_feature_min_masks", 0)  # WavLM's config lacks it
    return span_mask(config.hidden_size, probability, span, least, rng)


def layer_gates(config: Any, rng: np.random.Generator) -> NDArray[np.bool_]:
    """True for each layer that runs."""
    gates: NDArray[np.bool_] = rng.random(config.num_hidden_layers) >= config.layerdrop
    return gates
