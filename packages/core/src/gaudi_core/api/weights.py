"""Saving and reading back a script's model: one of transformers, one of PEFT, or a plain module."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from gaudi_core.api.inputs import is_peft
from gaudi_core.common.console import notice
from gaudi_core.common.errors import listing
from gaudi_core.storage.identity import identify
from gaudi_core.storage.pretrained import cpu_state_dict

_PLAIN_NAME = "model.safetensors"
_OTHERS_NAME = "other_weights.safetensors"
"""Those that train and that PEFT leaves out of an adapter."""
_notice_once = cache(notice)


def identify_base(model: Any) -> str:
    """Of an adapter, whose checkpoints lack it. Only by its blocks, as each load may draw a head or new tokens anew."""
    frozen = [(name, each) for name, each in model.named_parameters() if not each.requires_grad and is_peft(model)]
    return identify(
        each
        for name, each in frozen
        if re.search(r"\.\d+\.", name) and not re.search(r"original_module|\.(lora|vera)_", name) and not each.is_meta
    )


def save_weights(model: Any, folder: Path) -> None:
    if is_peft(model):
        _save_adapters(model, folder)
    elif isinstance(model, transformers.PreTrainedModel):
        model.save_pretrained(folder, state_dict=cpu_state_dict(model))
    else:
        save_file(_copies(model.state_dict()), folder / _PLAIN_NAME, metadata={"format": "pt"})


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}


def _save_adapters(model: Any, folder: Path) -> None:
    import peft

    # PEFT picks from these by name. The frozen base model is large, and may be sharded, so it stays where it is.
    state = model.state_dict(keep_vars=True)
    options = {"state_dict": state, "save_embedding_layers": "auto"}
    picked = [peft.get_peft_model_state_dict(model, adapter_name=name, **options) for name in model.peft_config]
    inside = {id(each) for adapter in picked for each in adapter.values()}
    model.save_pretrained(
        str(folder), state_dict=state | _copies({name: each for name, each in state.items() if id(each) in inside})
    )
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form of a model card
    if others := {name: each for name, each in state.items() if each.requires_grad and id(each) not in inside}:
        save_file(_copies(others), folder / _OTHERS_NAME)
        if lost := [name for name in others if not name.startswith("prompt_encoder.")]:
            _notice_once(f"PEFT's files have no place for the trained {listing(lost)}, so they go to {_OTHERS_NAME}.")


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    if is_peft(model):
        import peft

        for name in model.peft_config:
            place = folder if name == "default" else folder / name
            peft.set_peft_model_state_dict(model, load_file(place / "adapter_model.safetensors"), name)
        if (folder / _OTHERS_NAME).exists():
            model.load_state_dict(load_file(folder / _OTHERS_NAME), strict=False)
        return
    own, saved = model.state_dict(keep_vars=True), dict[str, Tensor]()
    for path in folder.glob("model*.safetensors"):
        saved |= load_file(path)
    is_whole = {id(own.get(name)) for name in saved} == set(map(id, own.values()))  # a tied weight is saved once
    if not is_whole and isinstance(model, transformers.PreTrainedModel):  # which renames some weights as it saves
        model.load_state_dict(type(model).from_pretrained(folder, use_kernels=False).state_dict())
    elif is_whole:
        model.load_state_dict(saved, strict=False)
    else:
        raise KeyError(min(own.keys() ^ saved.keys()))
