"""An adapter's weights, to and from the files that stock PEFT reads."""

from pathlib import Path
from typing import Any

import peft
from safetensors.torch import load_file, save_file
from torch import Tensor

from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME

__all__ = ["WEIGHTS_NAME", "read_weights", "save_adapter"]

WEIGHTS_NAME = "adapter_model.safetensors"
_CARRIED = "_carried_weights"
"""Those of the base model that an adapter came with, and that it must keep."""
_COPIES = ("base_layer.weight", "base_layer.bias", "original_module.weight", "modules_to_save.weight")
"""PEFT may store copies of the embedding and the head beside the adapter."""


def read_weights(model: Any, folder: Path) -> None:
    """Raises KeyError unless the file has each weight of the adapter."""
    if not any(folder.glob("adapter_model.*")):  # PEFT would take the folder's name for a Hub id
        raise KeyError(WEIGHTS_NAME)
    weights = peft.load_peft_weights(str(folder), device="cpu")
    if model.active_peft_config.peft_type == "ADALORA":
        _pad_ranks(weights, read_json_object(folder / ADAPTER_CONFIG_NAME).get("rank_pattern") or {})
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if missing := sorted(wanted.keys() - weights.keys()):
        raise KeyError(missing[0])
    carried = {name: weights[name] for name in sorted(weights.keys() - wanted.keys())}
    if carried:
        _check_carried(model, carried, folder)
    peft.set_peft_model_state_dict(model, weights)
    vars(model)[_CARRIED] = carried


def _check_carried(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    base = {name: weight.shape for name, weight in model.named_parameters()}
    ends = {model.get_input_embeddings(), model.get_output_embeddings()} if model.can_generate() else set()
    copies = _COPIES + tuple(f"{name}.weight" for name, each in model.named_modules() if each in ends)
    for name in weights:
        if not name.endswith(copies):
            raise UserError(f"{folder} has {name}, which is no weight of this model. Check --base_model.")
        if base.get(name, weights[name].shape) != weights[name].shape:
            raise UserError(
                f"{folder} was trained with a vocabulary of {len(weights[name])} tokens, and its base model has "
                f"{base[name][0]}. Resize and save the base model, and give it as --base_model."
            )


def _pad_ranks(weights: dict[str, Tensor], pattern: dict[str, list[bool]]) -> None:
    """Stock AdaLoRA saves only the ranks that it kept. Zeros in the others' places give all layers one shape."""
    for key, kept in pattern.items():
        layer = key.partition(".lora_E")[0].removeprefix("base_model.model.")
        for part, dim in (("A", 0), ("B", 1), ("E", 0)):
            saved = weights[name := f"base_model.model.{layer}.lora_{part}"].movedim(dim, 0)
            padded = saved.new_zeros(len(kept), saved.shape[1])
            padded[kept] = saved if len(saved) < len(kept) else saved[kept]
            weights[name] = padded.movedim(0, dim)


def save_adapter(model: Any, folder: Path) -> None:
    # VeRA's projections are frozen. A tied weight has two names, and a file holds a copy for each.
    state = {
        name: each.detach().to("cpu", copy=True).contiguous()
        for name, each in model.state_dict(keep_vars=True).items()
        if each.requires_grad or name.startswith("base_model.vera_") or ".modules_to_save." in name
    }
    model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
    if carried := vars(model).get(_CARRIED):
        weights = load_file(folder / WEIGHTS_NAME) | {name: each.clone() for name, each in carried.items()}
        save_file(weights, folder / WEIGHTS_NAME, metadata={"format": "pt"})
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form of a model card
