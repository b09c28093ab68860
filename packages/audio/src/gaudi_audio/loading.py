"""Loading an audio classifier with stock transformers, and saying what did not come from the checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoFeatureExtractor,
    AutoModelForAudioClassification,
)

from gaudi_core.arguments import ModelArguments
from gaudi_core.console import notice
from gaudi_core.errors import UserError, listing
from gaudi_core.pretrained import load_pretrained

_HEAD = ("classifier.", "projector.", "layer_weights")


def load_config(args: ModelArguments) -> Any:
    name = args.config_name or args.model_name_or_path
    config = load_pretrained(AutoConfig, "config", name, args)
    brings_own_code = AutoModelForAudioClassification.__name__ in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING and not brings_own_code:
        raise UserError(
            f"{name} is a {config.model_type} model, which cannot classify audio. "
            "Give --model_name_or_path a Wav2Vec2 checkpoint, such as facebook/wav2vec2-base."
        )
    return config


def load_extractor(args: ModelArguments, name: str | None = None) -> Any:
    return load_pretrained(AutoFeatureExtractor, "preprocessor", name or args.model_name_or_path, args)


def label_names(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def set_labels(config: Any, labels: Sequence[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


def load_classifier(args: ModelArguments, config: Any, *, trains: bool, replaces_mismatched: bool = False) -> Any:
    name = args.model_name_or_path
    model, report = load_pretrained(
        AutoModelForAudioClassification,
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
            f"{name} has weights of another size than this run with {config.num_labels} classes needs: "
            f"{listing(resized, 3)}. To train new ones, add --do_train --ignore_mismatched_sizes."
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
            f"{name} is not a trained classifier: it lacks {listing(new, 3)}. "
            "Fine-tune it first, with `gaudi-audio classify --do_train`."
        )
    if any(key.startswith(_HEAD) for key in new):
        notice(f"The head for {config.num_labels} classes is new.")
    if others := [key for key in new if not key.startswith(_HEAD)]:
        notice(f"Not in the checkpoint, and so starting at random: {listing(others, 5)}.")
    return model


def _initialise_mask_embedding(model: Any, missing: Sequence[str]) -> None:
    """Some transformers releases leave it as raw memory when the checkpoint lacks it, as wav2vec2-base-960h does."""
    for name, weight in model.named_parameters():
        if name.endswith("masked_spec_embed") and (name in missing or not weight.isfinite().all()):
            torch.nn.init.uniform_(weight)
