"""The kind of model that this package trains, and its preprocessor."""

import transformers

# From its module, because in some releases the top-level name demands torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.models import ModelKind
from gaudi_core.storage.pretrained import load_pretrained
from gaudi_vision.data.framing import Framing

CLASSIFIER = ModelKind(
    auto_class=transformers.AutoModelForImageClassification,
    configs=transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    head=("classifier.",),
    noun="image classifier",
    example="a ViT or Swin checkpoint, such as google/vit-base-patch16-224",
    if_untrained="Fine-tune it first, with `gaudi-vision classify --do_train`.",
)


def load_framing(args: ModelArguments, name: str | None = None) -> Framing:
    """On Pillow, so that results do not depend on whether torchvision is installed."""
    name = name or args.model_name_or_path
    return Framing(load_pretrained(AutoImageProcessor, "preprocessor", name, args, backend="pil"))
