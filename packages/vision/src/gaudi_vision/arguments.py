"""The flags of the vision commands."""

from dataclasses import dataclass
from typing import Literal

from gaudi_core.config.arguments import DataArguments, DeviceArguments, ModelArguments, TrainingArguments
from gaudi_core.config.flags import REQUIRED, flag, ignored, with_default


@dataclass(kw_only=True)
class ClassifyArguments(ModelArguments, DataArguments, TrainingArguments):
    """Image classification."""

    model_name_or_path: str = with_default(ModelArguments, "model_name_or_path", "google/vit-base-patch16-224-in21k")
    image_processor_name: str | None = flag(None, "another preprocessor than the model's own")
    ignore_mismatched_sizes: bool = flag(False, "replace any weights of another size; a head always is")
    image_column_name: str | None = flag(None, "default: image, img, file_name, path or the like")
    label_column_name: str | None = flag(None, "default: label, class or category")
    train_val_split: float = flag(
        0.15, "without validation data, evaluate on this random share of the training rows", minimum=0, maximum=1
    )
    augmentation: Literal["crop_flip", "none"] = flag("crop_flip", "a random resized crop and a flip, in training")
    preprocessing_num_workers: int | None = flag(None, "threads that check the images (default: the cores)", minimum=1)
    dataloader_num_workers: int = flag(0, "threads that decode images (default: up to 8, or 1 on a CPU)", minimum=0)

    model_type: str | None = ignored("the checkpoint's config decides")


@dataclass(kw_only=True)
class PredictArguments(ModelArguments, DeviceArguments):
    """Prediction."""

    files: list[str] = flag(REQUIRED, "image files", positional=True)
    per_device_eval_batch_size: int = flag(8, "files in a batch", minimum=1)
