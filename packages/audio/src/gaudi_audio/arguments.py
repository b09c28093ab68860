"""The flags of the audio commands."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import DataArguments, DeviceArguments, ModelArguments, TrainingArguments
from gaudi_core.config.flags import REQUIRED, Arguments, flag, ignored, refused, with_default
from gaudi_core.config.inputs import PredictionArguments
from gaudi_core.config.labels import LabelArguments
from gaudi_core.config.lora import AdaptedModelArguments, LoraArguments

DEFAULT_MAX_SECONDS = 20.0
_MASK_FLAGS = ["mask_time_prob", "mask_time_length", "mask_feature_prob", "mask_feature_length"]
_CTC_ONLY = """target_language new_vocabulary unk_token pad_token word_delimiter_token ctc_loss_reduction add_adapter
ctc_zero_infinity final_dropout feat_proj_dropout ignore_mismatched_sizes""".split()  # noqa: SIM905


@dataclass(kw_only=True)
class RegularizationArguments(Arguments):
    """Regularisation (without a default: the checkpoint's value)."""

    attention_dropout: float | None = flag(None, "dropout rate of the attention weights", minimum=0, maximum=1)
    activation_dropout: float | None = flag(None, "dropout rate inside the feed-forward layers", minimum=0, maximum=1)
    feat_proj_dropout: float | None = flag(None, "dropout rate after the feature projection", minimum=0, maximum=1)
    hidden_dropout: float | None = flag(None, "dropout rate of each sublayer's output", minimum=0, maximum=1)
    layerdrop: float | None = flag(None, "chance that an update skips a layer", minimum=0, maximum=1)
    mask_time_prob: float | None = flag(None, "share of frames that SpecAugment masks", minimum=0, maximum=1)
    mask_time_length: int | None = flag(
        None, "frames in each span that SpecAugment masks; fewer in short clips", minimum=1
    )
    mask_feature_prob: float | None = flag(None, "share of channels that SpecAugment masks", minimum=0, maximum=1)
    mask_feature_length: int | None = flag(None, "channels in each span that SpecAugment masks", minimum=1)

    def config_overrides(self) -> dict[str, Any]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(RegularizationArguments)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(kw_only=True)
class RecipeArguments(AdaptedModelArguments, DataArguments, RegularizationArguments, LoraArguments, TrainingArguments):
    """Audio."""

    feature_extractor_name: str | None = flag(None, "Hub id or folder of a preprocessor to use in place of the model's")
    ignore_mismatched_sizes: bool = flag(False, "replace the checkpoint's head if it has another size")
    audio_column_name: str | None = flag(
        None,
        "the column with the audio (default: audio, file_name, file, path or the like)",
        aliases=("speech_file_column",),
    )
    segments: bool = flag(True, "let columns such as start and end select part of a recording")
    freeze_feature_encoder: bool = flag(
        True, "do not train the convolutional encoder", aliases=("freeze_feature_extractor",)
    )
    encoder_cache: bool = flag(True, "run the frozen encoder once for each clip, and keep its output on disk")
    max_encoder_cache_gb: float = flag(
        200.0, "largest size of the encoder's cache, in GB; a run that needs more does without it", minimum=0
    )
    preprocessing_num_workers: int | None = flag(None, "threads that check the clips (default: the cores)", minimum=1)


@dataclass(kw_only=True)
class ClassifyArguments(LabelArguments, RecipeArguments):
    """Audio classification."""

    model_name_or_path: str = with_default(ModelArguments, "model_name_or_path", "facebook/wav2vec2-base")
    label_column_name: str | None = flag(None, "the column with the labels (default: label, class or category)")
    max_length_seconds: float = flag(
        DEFAULT_MAX_SECONDS,
        "cut longer clips to this length: at a random place in training, else from the start",
        minimum=0,
    )

    attention_mask: bool | None = ignored("each clip's true length is always used")


@dataclass(kw_only=True)
class PromptArguments(Arguments):
    """Whisper."""

    language: str | None = flag(
        None, "the spoken language, as a name or a code (default: the checkpoint's, or detected)"
    )
    task: Literal["transcribe", "translate"] | None = flag(
        None, "whether Whisper transcribes, or translates into English (default: the checkpoint's)"
    )

    def announce_idle(self, names: Iterable[str], model: str) -> None:
        if idle := sorted(self.given_names().intersection(names)):
            notice(f"No effect on {model}: {', '.join(f'--{name}' for name in idle)}.")


@dataclass(kw_only=True)
class WhisperArguments(PromptArguments):
    """Whisper."""

    freeze_encoder: bool = flag(False, "train the decoder alone, and run the encoder once for each clip")
    do_lower_case: bool = flag(True, "put the transcripts in lower case")
    predict_with_generate: bool = flag(True, "decode in evaluation, for WER and CER; if false, only the loss")
    generation_max_length: int | None = flag(None, "most tokens to decode (default: the checkpoint's)", minimum=1)

    label_features_max_length: int | None = ignored("transcripts are packed, and never cut")
    use_fast_tokenizer: bool | None = ignored("there is one tokenizer")
    sortish_sampler: bool | None = ignored("--group_by_length does that")
    generation_config: str | None = refused(None, "the model's own generation_config.json is used")
    generation_num_beams: int = refused(1, "decoding is greedy")
    forced_decoder_ids: list[str] | None = refused(None, "--language and --task make the prompt")
    suppress_tokens: list[str] | None = refused(None, "those of the model's generation_config.json are used")


@dataclass(kw_only=True)
class AsrArguments(WhisperArguments, RecipeArguments):
    """Speech recognition."""

    do_train: bool = flag(None, "train the model; this is implied if training data is named and no --do_ flag is given")
    do_eval: bool = with_default(TrainingArguments, "do_eval", None)
    train_split_name: str = flag(
        "train+validation", "split to train on, such as train+validation or train[:100]. Whisper's default is train"
    )
    eval_split_name: str = with_default(DataArguments, "eval_split_name", "test")
    max_train_samples: int | None = flag(None, "train on only this many rows, taken from the start", minimum=1)
    text_column_name: str | None = flag(
        None,
        "the column with the transcripts (default: text, sentence or transcription)",
        aliases=("target_text_column",),
    )
    chars_to_ignore: list[str] | None = flag(
        None, "characters to delete from the transcripts; they are not read as a regular expression"
    )
    orthography: Literal["librispeech", "timit", "buckwalter"] | None = flag(
        None, "rewrite the transcripts by the spelling rules of this corpus"
    )
    min_duration_in_seconds: float = flag(
        0.0, "leave out clips shorter than this, and list them in skipped.csv", minimum=0
    )
    max_duration_in_seconds: float = flag(
        DEFAULT_MAX_SECONDS,
        "leave out clips longer than this, and list them in skipped.csv. Whisper's default is 30",
        minimum=0,
    )
    preprocessing_only: bool = flag(False, "check the data and stop")
    verbose_logging: bool = flag(False, "print each transcript that is changed")
    eval_metrics: list[str] | None = flag(
        None, "more metrics, as names or paths for the evaluate library; wer and cer are always reported"
    )

    tokenizer_name_or_path: str | None = flag(
        None, "Hub id or folder of a vocabulary to use in place of the checkpoint's"
    )
    target_language: str | None = flag(None, "the language whose adapter and vocabulary an MMS checkpoint uses")
    new_vocabulary: bool = flag(False, "build the vocabulary from the training text, even if the checkpoint has one")
    unk_token: str = flag("[UNK]", "the token for unknown characters in a new vocabulary")
    pad_token: str = flag("[PAD]", "the padding token in a new vocabulary, which is also the CTC blank")
    word_delimiter_token: str = flag("|", "the token between words in a new vocabulary")

    ctc_loss_reduction: Literal["mean", "sum"] = flag(
        "mean", "how the CTC loss is reduced; mean divides each clip's loss by its transcript's length"
    )
    ctc_zero_infinity: bool = flag(
        False, "give no loss to a clip whose transcript is too long for it, and do not count it as faulty"
    )
    add_adapter: bool | None = flag(None, "add convolutional adapter layers; the stock forward pass then runs")
    apply_spec_augment: bool | None = flag(
        None, "mask parts of each training clip with SpecAugment (default: off for Whisper, else the checkpoint's)"
    )
    final_dropout: float = flag(0.0, "dropout rate before the CTC head", minimum=0, maximum=1)
    attention_dropout: float = with_default(RegularizationArguments, "attention_dropout", 0.0)
    activation_dropout: float = with_default(RegularizationArguments, "activation_dropout", 0.0)
    feat_proj_dropout: float = with_default(RegularizationArguments, "feat_proj_dropout", 0.0)
    hidden_dropout: float = with_default(RegularizationArguments, "hidden_dropout", 0.0)
    layerdrop: float = with_default(RegularizationArguments, "layerdrop", 0.0)
    mask_time_prob: float = with_default(RegularizationArguments, "mask_time_prob", 0.05)
    mask_time_length: int = with_default(RegularizationArguments, "mask_time_length", 10)
    mask_feature_prob: float = with_default(RegularizationArguments, "mask_feature_prob", 0.0)
    mask_feature_length: int = with_default(RegularizationArguments, "mask_feature_length", 10)

    target_feature_extractor_sampling_rate: bool | None = ignored("audio is always resampled")
    overwrite_cache: bool | None = ignored("no preprocessed data is kept between runs")
    phoneme_language: str | None = refused(None, "vocabularies are of characters")

    def __post_init__(self) -> None:
        names_data = bool(self.train_dir or self.train_file or self.dataset_name)
        if names_data and not {"do_train", "do_eval", "do_predict"} & {each.name for each in self.changed_flags()}:
            notice("Neither --do_train nor --do_eval is given, and training data is, so this run trains.")
            self.do_train = True
        self.do_train, self.do_eval = bool(self.do_train), bool(self.do_eval)
        super().__post_init__()
        if self.streaming and self.preprocessing_only:
            raise UserError("--preprocessing_only checks all rows, and --streaming reads only the first. Keep one.")
        if self.new_vocabulary and (self.tokenizer_name_or_path or self.orthography == "buckwalter"):
            raise UserError("--new_vocabulary contradicts --tokenizer_name_or_path and buckwalter's own. Keep one.")
        if (
            len({self.unk_token, self.pad_token, self.word_delimiter_token} - {""}) < 3
            or len(self.word_delimiter_token) > 1
        ):
            raise UserError("--unk_token, --pad_token and --word_delimiter_token must differ, the last one character.")

    def settle_for_ctc(self) -> None:
        active = [entry.name for entry in WhisperArguments.flags() if entry.info.kind == "active"]
        if self.freeze_encoder or self.task == "translate":
            raise UserError("--freeze_encoder and --task translate are for Whisper, and this is a CTC model.")
        self.announce_idle(active, "a CTC model")

    def settle_for_whisper(self) -> None:
        """Some defaults are those of the CTC recipe, and some flags mean nothing here."""
        given = self.given_names()
        self.announce_idle(_CTC_ONLY + ["freeze_feature_encoder"] * self.freeze_feature_encoder, "Whisper")
        if not self.apply_spec_augment:
            self.announce_idle(_MASK_FLAGS, "Whisper without --apply_spec_augment")
        if not self.predict_with_generate:
            self.announce_idle(["generation_max_length", "eval_metrics"], "an evaluation that does not decode")
        for name, default in {"train_split_name": "train", "max_duration_in_seconds": 30.0}.items():
            setattr(self, name, getattr(self, name) if name in given else default)

    def whisper_overrides(self) -> dict[str, Any]:
        names = {name: [name] for name in ("attention_dropout", "activation_dropout", *_MASK_FLAGS)}
        names |= {"hidden_dropout": ["dropout"], "layerdrop": ["encoder_layerdrop", "decoder_layerdrop"]}
        given = {key: getattr(self, name) for name in self.given_names() & names.keys() for key in names[name]}
        return given | {"apply_spec_augment": bool(self.apply_spec_augment)}

    def config_overrides(self) -> dict[str, Any]:
        names = "final_dropout", "ctc_loss_reduction", "ctc_zero_infinity", "add_adapter", "apply_spec_augment"
        own = {name: getattr(self, name) for name in names}
        return super().config_overrides() | {name: value for name, value in own.items() if value is not None}


@dataclass(kw_only=True)
class PredictArguments(AdaptedModelArguments, PredictionArguments, PromptArguments, DeviceArguments):
    """Prediction."""

    files: list[str] = flag(REQUIRED, "audio files, folders of them, or tables that list them", positional=True)
    audio_column_name: str | None = flag(
        None, "the column with the audio (default: audio, file_name, file, path or the like)"
    )
    segments: bool = with_default(RecipeArguments, "segments", True)
    max_length_seconds: float | None = flag(
        None,
        "seconds that a classifier scores (default: as in training), or of a recogniser's window (20, Whisper 30)",
        minimum=0,
    )
    target_language: str | None = flag(None, "the language whose adapter and vocabulary an MMS checkpoint uses")
    per_device_eval_batch_size: int = flag(8, "files or windows in a batch", minimum=1)
