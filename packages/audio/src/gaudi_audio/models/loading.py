"""The kinds of audio model, and their preprocessor."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.models import ModelKind
from gaudi_core.storage.pretrained import load_pretrained

_EXAMPLE = "a Wav2Vec2 checkpoint, such as facebook/wav2vec2-base"
_MASK_EMBEDDING = "masked_spec_embed"


class _AudioKind(ModelKind):
    def repair(self, model: Any, missing: Sequence[str]) -> Sequence[str]:
        """Some transformers releases leave the mask embedding as raw memory, as wav2vec2-base-960h lacks it."""
        for name, weight in model.named_parameters():
            if name.endswith(_MASK_EMBEDDING) and (name in missing or not weight.isfinite().all()):
                torch.nn.init.uniform_(weight)
        return [name for name in missing if not name.endswith(_MASK_EMBEDDING)]


CLASSIFIER = _AudioKind(
    auto_class=transformers.AutoModelForAudioClassification,
    configs=transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING,
    head=("classifier.", "projector.", "layer_weights"),
    noun="audio classifier",
    example=_EXAMPLE,
    if_untrained="Fine-tune it first, with `gaudi-audio classify --do_train`.",
)
RECOGNIZER = _AudioKind(
    auto_class=transformers.AutoModelForCTC,
    configs=transformers.MODEL_FOR_CTC_MAPPING,
    head=("lm_head.", "ctc_head."),
    noun="CTC speech recogniser",
    example=_EXAMPLE,
    if_untrained="Fine-tune it first, with `gaudi-audio asr --do_train`.",
)


def has_setting(config: Any, name: str) -> bool:
    """Whether this kind of model reads it. Any config holds whatever it is given."""
    return hasattr(type(config), name) or name in inspect.signature(type(config).__init__).parameters


def load_extractor(args: ModelArguments, name: str | None = None) -> Any:
    return load_pretrained(transformers.AutoFeatureExtractor, "preprocessor", name or args.model_name_or_path, args)


def sample_inputs(extractor: Any) -> Callable[[], Any]:
    """Makes a second of silence, as the stock model takes it."""
    rate = extractor.sampling_rate
    return lambda: extractor(np.zeros(rate, np.float32), sampling_rate=rate, return_tensors="pt")
