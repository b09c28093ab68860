"""Nested state as one safetensors file, without pickle. A tensor goes by its dotted path, the rest in the header."""

import json
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from gaudi_core.common.console import notice

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class _Unkept(Exception):
    """A value that only pickle could write. The entry that holds it is left out."""


def save_nested(state: Mapping[str, Any], file: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def pack(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, Tensor):
            tensors[key := ".".join(map(str, path))] = value.detach().to("cpu", copy=not value.ndim).contiguous()
            return {"tensor": key}
        if isinstance(value, Mapping):
            items = []
            for key, each in value.items():
                with suppress(_Unkept):
                    items.append([pack(key, path), pack(each, (*path, key))])
            return {"counter" if isinstance(value, Counter) else "dict": items}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [pack(each, (*path, at)) for at, each in enumerate(value)]}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, bool | int | float | str | None):
            return value
        if not callable(value):  # which the script makes again
            notice(f"{file.name} cannot hold a {type(value).__name__}, so a resume starts {path[-1]} afresh.")
        raise _Unkept

    layout = json.dumps(pack(state, ()))
    save_file(tensors, file, {"layout": layout})


def load_nested(file: Path, only: Container[str] | None = None) -> dict[str, Any]:
    """The entries that `only` names, or all. A file without a layout has the tensors `ENTRY.KEY`."""
    with safe_open(file, "pt") as opened:

        def unpack(packed: Any) -> Any:
            if not isinstance(packed, dict):
                return packed
            ((kind, content),) = packed.items()
            if kind == "tensor":
                return opened.get_tensor(content)
            if kind in _SEQUENCES:
                return _SEQUENCES[kind](map(unpack, content))
            items = {unpack(key): unpack(each) for key, each in content}
            return Counter(items) if kind == "counter" else items

        if layout := (opened.metadata() or {}).get("layout"):
            return {name: unpack(each) for name, each in json.loads(layout)["dict"] if only is None or name in only}
        state: dict[str, Any] = {}
        for path in opened.keys():  # noqa: SIM118 - it is no dict
            name, _, key = path.rpartition(".")
            if only is None or name in only:
                state.setdefault(name, {})[key] = opened.get_tensor(path)
        return state
