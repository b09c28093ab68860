"""MMS: one model for many languages, each of which has a file with its adapter layers and its head."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from gaudi_audio.data.vocabulary import default_language, find_file
from gaudi_audio.models.loading import RECOGNIZER
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.models import load_model
from gaudi_core.storage.pretrained import hub_options

_FILE = "adapter.{language}.{extension}"


def require_adapters(config: Any, language: str, args: ModelArguments) -> None:
    has_layers = getattr(config, "adapter_attn_dim", None) and getattr(config, "do_stable_layer_norm", False)
    if not (has_layers and config.model_type == "wav2vec2"):
        raise UserError(
            f"--target_language {language} needs a model with an adapter for each language, and "
            f"{args.model_name_or_path} has none. Give one such as facebook/mms-1b-all, or remove the flag."
        )


def load_for_language(
    args: ModelArguments, config: Any, language: str, tokenizer: Any, *, trains: bool, is_other: bool = False
) -> Any:
    """With `is_other`, the language's head was trained for another vocabulary. Only the language's weights train."""
    name = args.model_name_or_path
    has_file = any(
        find_file(name, _FILE.format(language=language, extension=each), args) for each in ("safetensors", "bin")
    )
    is_known = has_file or language == default_language(name, args)
    if not (is_known or trains):
        raise UserError(
            f"{name} has no {_FILE.format(language=language, extension='safetensors')}. "
            f"Put it there, or train it with `gaudi-audio asr --do_train --target_language {language}`."
        )
    model = load_model(args, config, RECOGNIZER, trains=trains)
    if has_file and not getattr(args, "dry_run", False):
        _load_adapter(model, language, args)
    if is_other or not is_known or model.config.vocab_size < tokenizer.vocab_size:
        if not trains:
            raise UserError(f"The {language} head of {name} is for another vocabulary. Add --do_train, or use its own.")
        start = "its own" if is_known else "those in the checkpoint's weights"
        notice(f"The head for {language} is new, and starts at random. Its adapter layers start from {start}.")
        _replace_head(model, len(tokenizer))
    model.config.pad_token_id = tokenizer.pad_token_id
    model.requires_grad_(False)
    for weight in model._get_adapters().values():
        weight.requires_grad_()
    return model


def _load_adapter(model: Any, language: str, args: ModelArguments) -> None:
    name = args.model_name_or_path
    model.config.name_or_path = name  # where it looks, and --config_name may have named another place
    try:
        model.load_adapter(language, **hub_options(name, args))
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load the {language} adapter of {name}: {first_line(error)}.") from error


def _replace_head(model: Any, tokens: int) -> None:
    model.lm_head, model.config.vocab_size = nn.Linear(model.lm_head.in_features, tokens), tokens
    nn.init.normal_(model.lm_head.weight, std=model.config.initializer_range)
    nn.init.zeros_(model.lm_head.bias)


def save_adapter(model: Any, language: str, folder: Path) -> None:
    """What stock `load_adapter` reads."""
    weights = {name: weight.detach().cpu().contiguous() for name, weight in model._get_adapters().items()}
    save_file(weights, folder / _FILE.format(language=language, extension="safetensors"), {"format": "pt"})
