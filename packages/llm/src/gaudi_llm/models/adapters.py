"""Adding, loading and saving a LoRA adapter through stock PEFT."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, listing, suggestion
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.data.encoding import Example
from gaudi_llm.models.loading import Source

_WEIGHTS_NAME = "adapter_model.safetensors"
_CARRIED = "_carried_weights"
"""Those of the base model that an adapter came with, and that it must keep."""
_ALL_LINEAR = "all-linear"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_CONFIG_KEYS = {
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
}


def add_adapter(stock: Any, source: Source, args: LoraArguments) -> Any:
    """A `PeftModel` to train: with the source's adapter if it has one, else with a new one."""
    if source.adapter:
        if idle := [f"--{entry.name}" for entry in args.changed_flags() if entry.name in _CONFIG_KEYS]:
            notice(f"The adapter in {source.adapter} keeps its own settings, so these have no effect: {listing(idle)}.")
        return load_adapter(stock, source, trains=True)
    targets = [name for item in args.lora_target_modules or () for name in item.replace(",", " ").split()]
    if targets != [_ALL_LINEAR]:
        _check_targets(stock, targets)
    options = {key: getattr(args, name) for name, key in _CONFIG_KEYS.items()}
    options["target_modules"] = _ALL_LINEAR if targets == [_ALL_LINEAR] else targets or None
    try:
        return _wrap(stock, peft.LoraConfig(task_type="CAUSAL_LM", **options), source)
    except ValueError as error:
        raise UserError(f"PEFT cannot adapt this model: {first_line(error)}. Check --lora_target_modules.") from error


def load_adapter(stock: Any, source: Source, trains: bool = False) -> Any:
    assert source.adapter is not None
    try:
        config = peft.LoraConfig.from_pretrained(str(source.adapter))
        config.inference_mode = not trains
        if str(config.init_lora_weights).lower().startswith(_CHANGE_THE_BASE):
            raise ValueError(f"its initialisation, {config.init_lora_weights}, changes the base weights")
        config.init_lora_weights, config.eva_config = True, None  # the saved weights replace the first ones
        if config.use_dora and any(each.itemsize == 1 or hasattr(each, "ds_id") for each in stock.parameters()):
            raise UserError(f"{source.adapter} holds a DoRA adapter, which works with neither --fp8 nor ZeRO-3.")
        model = _wrap(stock, config, source)
        read_weights(model, source.adapter)
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise UserError(
            f"Cannot load the adapter in {source.adapter}: {first_line(error)}.\n"
            f"It needs a whole {_WEIGHTS_NAME}, and the base model that it was trained on."
        ) from error
    return model


@torch.no_grad()
def warn_of_untrained_tokens(model: Any, tokenizer: Any, examples: Sequence[Example]) -> None:
    """A base model's spare tokens often have the same row in the head, so that no hidden state tells them apart."""
    head = model.get_base_model().get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        return
    size = len(head.weight)
    is_scored = np.zeros(size, bool)
    for example in examples:
        is_scored[example.ids[example.scored]] = True
    spare = [each for each in {*tokenizer.added_tokens_decoder, *range(len(tokenizer), size)} if each < size]
    rows = head.weight[spare].float()
    alike = [
        tokenizer.convert_ids_to_tokens(token)
        for token, row in zip(spare, rows, strict=True)
        if is_scored[token] and ((rows - row).norm(dim=1) <= 0.01 * row.norm()).sum() > 1
    ]
    if alike:
        notice(
            f"The model cannot learn to write {listing(alike)}: its frozen head has the same row for other tokens. "
            "Add lm_head to --lora_target_modules, or start from the model's instruction-tuned version."
        )


def _check_targets(stock: Any, targets: Sequence[str]) -> None:
    """PEFT says nothing of a misspelt name as long as another one matches."""
    layers = [name for name, module in stock.named_modules() if getattr(module, "weight", None) is not None]
    weights = {name: stock.get_submodule(name).weight for name in layers}
    layers = [name for name, weight in weights.items() if len(getattr(weight, "ds_shape", weight.shape)) == 2]
    known = sorted({name.rpartition(".")[2] for name in layers})
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise UserError(
                f"--lora_target_modules names {target!r}, which is no layer of this model.{suggestion(target, known)} "
                f"It has {listing(known, 20)}; {_ALL_LINEAR}, given alone, takes all in the blocks."
            )


@contextmanager
def _quiet_peft() -> Iterator[None]:
    """Its warnings are about merging into tied weights and about transposed layers, which are both handled."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="peft")
        yield


def _wrap(stock: Any, config: Any, source: Source) -> Any:
    config.base_model_name_or_path = None
    with _quiet_peft():
        model = peft.get_peft_model(stock, config)
    name, revision = source.base.model_name_or_path, source.base.model_revision
    # Absolute, so that the adapter finds a local base model from any working directory.
    config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
    config.revision = None if revision == "main" else revision
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model


def adapter_settings(model: Any) -> dict[str, Any]:
    """By their flags, as JSON holds them."""
    settings = {f"--{name}": getattr(model.active_peft_config, key) for name, key in _CONFIG_KEYS.items()}
    return {
        name: " ".join(sorted(value)) if isinstance(value, set | list) else value for name, value in settings.items()
    }


def read_weights(model: Any, folder: Path) -> None:
    """Raises KeyError unless the file has each weight of the adapter."""
    if not any(folder.glob("adapter_model.*")):  # PEFT would take the folder's name for a Hub id
        raise KeyError(_WEIGHTS_NAME)
    weights = peft.load_peft_weights(str(folder), device="cpu")
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if missing := sorted(wanted.keys() - weights.keys()):
        raise KeyError(missing[0])
    # PEFT may store copies of the embedding and the head beside the adapter.
    base = {name: weight.shape for name, weight in model.named_parameters()}
    for name in sorted(weights.keys() - wanted.keys()):
        if not name.endswith(("embed_tokens.weight", "lm_head.weight", "base_layer.weight", "base_layer.bias")):
            raise UserError(f"{folder} has {name}, which is no weight of this model. Check --base_model.")
        if base.get(name, weights[name].shape) != weights[name].shape:
            raise UserError(
                f"{folder} was trained with a vocabulary of {len(weights[name])} tokens, and its base model has "
                f"{base[name][0]}. Resize and save the base model, and give it as --base_model."
            )
    peft.set_peft_model_state_dict(model, weights)
    vars(model)[_CARRIED] = {name: weights[name] for name in weights.keys() - wanted.keys()}


def save_adapter(model: Any, folder: Path) -> None:
    trained = {name: weight.detach().cpu() for name, weight in model.named_parameters() if weight.requires_grad}
    model.save_pretrained(str(folder), state_dict=trained, save_embedding_layers=False)
    if carried := vars(model).get(_CARRIED):
        weights = load_file(folder / _WEIGHTS_NAME) | {name: each.clone() for name, each in carried.items()}
        save_file(weights, folder / _WEIGHTS_NAME, metadata={"format": "pt"})
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form of a model card
