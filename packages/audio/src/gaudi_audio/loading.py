"""Loading an audio model with stock transformers, and saying what did not come from the checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from gaudi_core.arguments import ModelArguments
from gaudi_core.console import notice
from gaudi_core.errors import UserError, listing
from gaudi_core.pretrained import load_pretrained


@dataclass(frozen=True)
class ModelKind:
    auto_class: Any
    configs: Any
    head: tuple[str, ...]
    """How the names of the head's weights begin."""
    noun: str
    command: str

    def covers(self, config: Any) -> bool:
        return type(config) in self.configs or self.auto_class.__name__ in getattr(config, "auto_map", {})


CLASSIFIER = ModelKind(
    transformers.AutoModelForAudioClassification,
    transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING,
    ("classifier.", "projector.", "layer_weights"),
    "audio classifier",
    "classify",
)
RECOGNIZER = ModelKind(
    transformers.AutoModelForCTC, transformers.MODEL_FOR_CTC_MAPPING, ("lm_head.",), "CTC speech recogniser", "asr"
)


def load_config(args: ModelArguments, *kinds: ModelKind) -> Any:
    name = args.config_name or args.model_name_or_path
    config = load_pretrained(transformers.AutoConfig, "config", name, args)
    if not any(kind.covers(config) for kind in kinds):
        raise UserError(
            f"{name} is a {config.model_type} model, which makes no {' or '.join(kind.noun for kind in kinds)}. "
            "Give --model_name_or_path a Wav2Vec2 checkpoint, such as facebook/wav2vec2-base."
        )
    return config


def has_ctc_head(config: Any) -> bool:
    return any(name.endswith("ForCTC") for name in config.architectures or ())


def load_extractor(args: ModelArguments, name: str | None = None) -> Any:
    return load_pretrained(transformers.AutoFeatureExtractor, "preprocessor", name or args.model_name_or_path, args)


def load_model(
    args: ModelArguments, config: Any, kind: ModelKind, *, trains: bool, replaces_mismatched: bool = False
) -> Any:
    name = args.model_name_or_path
    model, report = load_pretrained(
        kind.auto_class,
        "weights",
        name,
        args,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,  # judged below, where the message can name the cure
        output_loading_info=True,
        use_kernels=False,  # by default transformers swaps in code from the Hub
    )
    resized = sorted(entry[0] for entry in report["mismatched_keys"])
    if resized and not replaces_mismatched:
        raise UserError(
            f"{name} has weights of another size than this run needs: {listing(resized, 3)}. "
            "To train new ones, add --do_train --ignore_mismatched_sizes."
        )
    missing = sorted(report["missing_keys"])
    _initialise_mask_embedding(model, missing)
    new = [key for key in (*missing, *resized) if not key.endswith("masked_spec_embed")]
    if len(new) > len(model.state_dict()) / 2:
        raise UserError(
            f"{name} lacks most weights of a {config.model_type} model, such as {new[-1]}. "
            "Check that --model_name_or_path and --config_name belong together."
        )
    if new and not trains:
        raise UserError(
            f"{name} is not a trained {kind.noun}: it lacks {listing(new, 3)}. "
            f"Fine-tune it first, with `gaudi-audio {kind.command} --do_train`."
        )
    if any(key.startswith(kind.head) for key in new):
        notice("The model's head is new, and starts at random.")
    if others := [key for key in new if not key.startswith(kind.head)]:
        notice(f"Not in the checkpoint, and so starting at random: {listing(others, 5)}.")
    return model


def _initialise_mask_embedding(model: Any, missing: Sequence[str]) -> None:
    """Some transformers releases leave it as raw memory when the checkpoint lacks it, as wav2vec2-base-960h does."""
    for name, weight in model.named_parameters():
        if name.endswith("masked_spec_embed") and (name in missing or not weight.isfinite().all()):
            torch.nn.init.uniform_(weight)
