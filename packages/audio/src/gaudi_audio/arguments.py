"""The flags of the audio commands."""

from dataclasses import dataclass, fields

from gaudi_core.arguments import DataArguments, DeviceArguments, ModelArguments, TrainingArguments
from gaudi_core.flags import REQUIRED, Arguments, flag, ignored

DEFAULT_MAX_SECONDS = 20.0


@dataclass(kw_only=True)
class RegularizationArguments(Arguments):
    """Regularisation (default: the checkpoint's values)."""

    attention_dropout: float | None = flag(None, "on attention weights", minimum=0, maximum=1)
    activation_dropout: float | None = flag(None, "inside the feed-forward layers", minimum=0, maximum=1)
    feat_proj_dropout: float | None = flag(None, "after the feature projection", minimum=0, maximum=1)
    hidden_dropout: float | None = flag(None, "on each sublayer's output", minimum=0, maximum=1)
    layerdrop: float | None = flag(None, "chance that an update skips a layer", minimum=0, maximum=1)
    mask_time_prob: float | None = flag(None, "share of frames that SpecAugment masks", minimum=0, maximum=1)
    mask_time_length: int | None = flag(None, "frames in a masked span; fewer in short clips", minimum=1)
    mask_feature_prob: float | None = flag(None, "share of channels that SpecAugment masks", minimum=0, maximum=1)
    mask_feature_length: int | None = flag(None, "channels in a masked span", minimum=1)

    def config_overrides(self) -> dict[str, float]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(RegularizationArguments)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(kw_only=True)
class ClassifyArguments(ModelArguments, DataArguments, RegularizationArguments, TrainingArguments):
    """Audio classification."""

    model_name_or_path: str = flag("facebook/wav2vec2-base", "Hub id or folder")
    feature_extractor_name: str | None = flag(None, "another preprocessor than the model's own")
    ignore_mismatched_sizes: bool = flag(False, "replace a head that has another number of classes")
    audio_column_name: str | None = flag(None, "default: audio, file_name, file, path or the like")
    label_column_name: str | None = flag(None, "default: label, class or category")
    max_length_seconds: float = flag(
        DEFAULT_MAX_SECONDS, "longer clips are cut: at random in training, else from the start", minimum=0
    )
    freeze_feature_encoder: bool = flag(
        True, "do not train the convolutional encoder", aliases=("freeze_feature_extractor",)
    )
    encoder_cache: bool = flag(True, "run the frozen encoder once for each clip, and keep its output on disk")

    attention_mask: bool | None = ignored("each clip's true length is always used")


@dataclass(kw_only=True)
class PredictArguments(ModelArguments, DeviceArguments):
    """Prediction."""

    files: list[str] = flag(REQUIRED, "audio files", positional=True)
    max_length_seconds: float | None = flag(None, "score this much of each file (default: as in training)", minimum=0)
    per_device_eval_batch_size: int = flag(8, "files in a batch", minimum=1)


@dataclass(kw_only=True)
class DemoArguments(DeviceArguments):
    """Demo."""

    output_dir: str = flag("demo-output", "where the sounds and the models go")
