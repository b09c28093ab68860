"""The kind of model that this package trains, and its preprocessor."""

import copy
from dataclasses import replace
from typing import Any

import transformers

# From its module, because in some releases the top-level name demands torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_core.common.errors import UserError, first_line
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.models import ModelKind, load_config
from gaudi_core.storage.pretrained import load_pretrained
from gaudi_core.training.memory import empty_model
from gaudi_vision.data.framing import Framing

CLASSIFIER = ModelKind(
    auto_class=transformers.AutoModelForImageClassification,
    configs=transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    head=("classifier.",),
    noun="image classifier",
    example="a checkpoint for image classification, such as google/vit-base-patch16-224",
    if_untrained="Fine-tune it first, with `gaudi-vision classify --do_train`.",
)
_NOT_ON_PIXELS = {"imagegpt": "tokens of a palette", "shieldgemma2": "a prompt", "siglip2": "patches of any aspect"}


def load_classifier_config(args: ModelArguments) -> Any:
    config = load_config(args, CLASSIFIER)
    if config.model_type in _NOT_ON_PIXELS:
        raise UserError(
            f"A {config.model_type} model takes {_NOT_ON_PIXELS[config.model_type]}, and not images of one size. "
            f"Give --model_name_or_path {CLASSIFIER.example}."
        )
    # Without these, transformers cannot choose between DeiT's or LeViT's classes, and PVT's config names no labels.
    config.architectures = config.architectures or []
    config.id2label = config.id2label or {index: f"LABEL_{index}" for index in range(config.num_labels)}
    config.num_labels = len(config.id2label)
    return config


def kind_of(config: Any, args: ModelArguments) -> ModelKind:
    """`CLASSIFIER` with this architecture's head: the layers whose size follows the number of labels."""
    weights = []
    for labels in (2, 3):
        (other := copy.deepcopy(config)).num_labels = labels
        try:
            weights.append(empty_model(CLASSIFIER.auto_class, other, args.trust_remote_code).state_dict())
        except ImportError as error:
            raise UserError(f"A {config.model_type} model needs another library: {first_line(error)}.") from error
    sized = {name.rpartition(".")[0] + "." for name, each in weights[0].items() if each.shape != weights[1][name].shape}
    return replace(CLASSIFIER, head=tuple(sorted({*CLASSIFIER.head, *sized})))


def load_framing(args: ModelArguments, name: str | None = None, side: int | None = None) -> Framing:
    """On Pillow, so that results do not depend on whether torchvision is installed."""
    name = name or args.model_name_or_path
    return Framing(load_pretrained(AutoImageProcessor, "preprocessor", name, args, backend="pil"), side)
