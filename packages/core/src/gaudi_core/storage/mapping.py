"""Loading a large model without converting it, so that its weights stay mapped from the files.

All ranks share those pages, and the kernel can drop them. A converted weight is a rank's own memory.
"""

import ctypes
import json
import platform
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import utils
from transformers.modeling_utils import load_state_dict

from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.models import ModelKind, load_model
from gaudi_core.storage.pretrained import load_pretrained, quiet_transformers

__all__ = ["load_mapped", "release_freed_memory"]

_NAMES = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def load_mapped(
    args: ModelArguments, config: Any, kind: ModelKind, dtype: torch.dtype
) -> tuple[Any, dict[Tensor, torch.dtype]]:
    """A trained model, and the dtype to which the caller is to cast each weight.

    After those casts it is what `load_model` gives for `dtype`.
    """
    usual, others = load_pretrained(_StoredDtypes, "weights", args.model_name_or_path, args)
    model = load_model(args, config, kind, trains=False, dtype=usual or dtype)
    if usual in (None, dtype):
        return model, {weight: weight.dtype for weight in model.parameters()}
    tensors = model.base_model.state_dict(keep_vars=True) | model.state_dict(keep_vars=True)
    for name, exact in others.items():  # which loading has rounded
        if name in tensors:
            tensors[name].data = exact
    # Only transformers knows which weights it keeps in fp32, and how it computes buffers. These zeros take no memory.
    zeros = {name: torch.zeros((), dtype=dtype).expand(each.shape) for name, each in model.state_dict().items()}
    with quiet_transformers():
        pattern = type(model).from_pretrained(None, config=config, state_dict=zeros, dtype=dtype, use_kernels=False)
    for name, buffer in model.named_buffers():
        wanted = pattern.get_buffer(name)
        buffer.data = buffer.to(wanted.dtype) if name in zeros else wanted
    model.config.dtype = model.config.get_text_config().dtype = dtype
    return model, {weight: pattern.get_parameter(name).dtype for name, weight in model.named_parameters()}


def release_freed_memory() -> None:
    """Call it after each block. glibc seldom reuses the gaps that freed tensors leave, and they add up to a model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class _StoredDtypes:
    @staticmethod
    def from_pretrained(name: str, trust_remote_code: bool, **options: Any) -> tuple[Any, dict[str, Tensor]]:
        """The dtype of most values in the files, which the config need not name, and the tensors of any other."""
        tensors = {key: each for file in weight_files(name, options) for key, each in load_state_dict(file).items()}
        floats = {key: each for key, each in tensors.items() if isinstance(each, Tensor) and each.dtype in _FLOATS}
        sizes = Counter[torch.dtype]()
        for each in floats.values():
            sizes[each.dtype] += each.numel()
        usual = max(sizes, key=sizes.__getitem__, default=None)
        return usual, {key: each for key, each in floats.items() if each.dtype != usual}


def weight_files(name: str, options: dict[str, Any]) -> list[str]:
    """Those that transformers would take. If there are none, it says why when it tries."""
    for file in _NAMES:
        try:
            path = str(utils.hub.cached_file(name, file, **options))
        except (OSError, ValueError):
            continue
        if not file.endswith(".json"):
            return [path]
        shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
        return utils.hub.cached_files(name, sorted(shards), **options) or []
    return []
