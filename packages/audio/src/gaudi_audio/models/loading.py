"""The kinds of audio model, and their preprocessor."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from gaudi_audio.arguments import RecipeArguments
from gaudi_core.common.console import notice
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.adapters import add_lora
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


def adapt(model: Any, kind: ModelKind, extractor: Any, args: RecipeArguments, runtime: Runtime) -> None:
    """Add the adapters that `--lora_rank` asks for."""
    if not (args.do_train and args.lora_rank):
        return
    if args.freeze_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    elif not (args.freeze_feature_encoder or args.modules_to_save):
        notice("With --lora_rank, --no_freeze_feature_encoder needs --modules_to_save feature_extractor to train it.")
    rate = extractor.sampling_rate
    add_lora(
        model, kind.head, args, runtime, extractor(np.zeros(rate, np.float32), sampling_rate=rate, return_tensors="pt")
    )
