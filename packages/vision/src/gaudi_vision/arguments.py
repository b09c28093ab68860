"""The flags of the vision commands."""

from dataclasses import dataclass
from typing import Literal

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import DataArguments, DeviceArguments, ModelArguments, TrainingArguments
from gaudi_core.config.flags import REQUIRED, Arguments, flag, ignored, with_default
from gaudi_core.config.inputs import PredictionArguments
from gaudi_core.config.labels import LabelArguments
from gaudi_core.config.lora import AdaptedModelArguments, LoraArguments


@dataclass(kw_only=True)
class AugmentationArguments(Arguments):
    """Augmentation, in training."""

    augmentation: Literal["crop_flip", "none"] = flag(
        "crop_flip", "how training images are varied; crop_flip is a random resized crop and a flip"
    )
    randaugment_ops: int = flag(0, "RandAugment ops drawn for each image (Swin and DeiT: 2)", minimum=0)
    randaugment_magnitude: float = flag(9.0, "strength of the RandAugment ops", minimum=0, maximum=10)
    mixup_alpha: float = flag(
        0.0, "mixup: blend two images, in shares drawn from Beta(alpha, alpha) (Swin and DeiT: 0.8)", minimum=0
    )
    cutmix_alpha: float = flag(
        0.0,
        "CutMix: paste in a box of another image, its share drawn from Beta(alpha, alpha) (Swin and DeiT: 1)",
        minimum=0,
    )
    mixup_prob: float = flag(1.0, "the share of images that get mixup or CutMix", minimum=0, maximum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.randaugment_magnitude != AugmentationArguments.randaugment_magnitude and not self.randaugment_ops:
            raise UserError("--randaugment_magnitude needs RandAugment. Add --randaugment_ops 2.")
        if self.mixup_prob != 1 and not self.mixes:
            raise UserError("--mixup_prob needs --mixup_alpha or --cutmix_alpha. Add one.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup_alpha or self.cutmix_alpha)


@dataclass(kw_only=True)
class ClassifyArguments(
    AdaptedModelArguments, DataArguments, LabelArguments, AugmentationArguments, LoraArguments, TrainingArguments
):
    """Image classification."""

    model_name_or_path: str = with_default(ModelArguments, "model_name_or_path", "google/vit-base-patch16-224-in21k")
    image_processor_name: str | None = flag(None, "Hub id or folder of a preprocessor to use in place of the model's")
    image_size: int | None = flag(None, "train on squares of this side (default: the preprocessor's size)", minimum=1)
    ignore_mismatched_sizes: bool = flag(
        False, "replace any weights that have another size; a head is replaced even without this"
    )
    image_column_name: str | None = flag(
        None, "the column with the images (default: image, img, file_name, path or the like)"
    )
    label_column_name: str | None = flag(None, "the column with the labels (default: label, class or category)")
    train_val_split: float = flag(
        0.15, "without validation data, evaluate on this share of the training rows", minimum=0, maximum=1
    )
    stratify: bool | None = flag(
        None, "take --train_val_split from each class alike (default: yes, unless an earlier run did not)"
    )
    preprocessing_num_workers: int | None = flag(None, "threads that check the images (default: the cores)", minimum=1)
    dataloader_num_workers: int = flag(0, "threads that decode images (default: up to 8, or 1 on a CPU)", minimum=0)

    model_type: str | None = ignored("the checkpoint's config decides")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mixes and self.per_device_train_batch_size == 1:
            raise UserError("Mixup and CutMix pair the images of a batch. Raise --per_device_train_batch_size above 1.")


@dataclass(kw_only=True)
class PredictArguments(AdaptedModelArguments, PredictionArguments, DeviceArguments):
    """Prediction."""

    files: list[str] = flag(REQUIRED, "image files, folders of them, or tables that list them", positional=True)
    image_column_name: str | None = flag(
        None, "the column with the images (default: image, img, file_name, path or the like)"
    )
    per_device_eval_batch_size: int = flag(8, "files in a batch", minimum=1)
