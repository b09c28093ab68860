"""Telling models apart by their weights, wherever they lie and however their files are named or split."""

import copy
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.mapping import weight_files
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME
from gaudi_core.storage.pretrained import hub_options

MODEL, ADAPTER = "model", "adapter"
_RUNS, _RUN_LENGTH = 4, 512


def identify(tensors: Iterable[Tensor]) -> str:
    """From a few runs of values in each tensor, so that it reads megabytes of the largest model.

    They are rounded to bf16, which makes a model the same in that and in fp32.
    """
    digests = []
    for tensor in tensors:
        values = tensor.detach().flatten()
        if (spare := len(values) - _RUN_LENGTH) > (_RUNS - 1) * _RUN_LENGTH:
            values = values.unfold(0, _RUN_LENGTH, spare // (_RUNS - 1))
        rounded = values.cpu().to(torch.bfloat16).float()
        digests.append(hashlib.sha256(str(list(tensor.shape)).encode() + rounded.numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32] if digests else ""


def _identify_files(files: Iterable[str | Path]) -> str:
    tensors = (each for file in files for each in load_state_dict(str(file)).values())  # which maps the file
    return identify(each for each in tensors if isinstance(each, Tensor) and each.is_floating_point())


def identify_source(args: ModelArguments, instead: Path | None = None) -> dict[str, str]:
    """The model that `args` name, or the one `instead`, and the adapter over it. What is not there is ""."""
    source, adapter = copy.copy(args), ""
    source.model_name_or_path = str(instead or args.model_name_or_path)
    if not source.model_name_or_path:
        return {MODEL: "", ADAPTER: ""}
    if (config := Path(source.model_name_or_path, ADAPTER_CONFIG_NAME)).is_file():
        saved, moved = read_json_object(config), None if instead else getattr(args, "base_model", None)
        adapter = _identify_files(sorted(config.parent.glob("adapter_model.*"))[-1:])
        source.model_name_or_path = moved or saved.get("base_model_name_or_path") or source.model_name_or_path
        if not moved and source.model_revision == "main":
            source.model_revision = saved.get("revision") or "main"
    name = source.model_name_or_path
    files = weight_files(name, hub_options(name, source) | {"local_files_only": True})
    return {MODEL: _identify_files(files), ADAPTER: adapter}
