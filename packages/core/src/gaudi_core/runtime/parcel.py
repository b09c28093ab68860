"""A batch's small tensors as one, so that they reach the device in one copy.

They travel as float32 values and are cast back. Their bytes would do on a GPU, but Intel tests a view as another dtype
only on a whole tensor.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Layout = tuple[tuple[tuple[int, ...], torch.dtype], ...]
"""The shape and dtype of each tensor in a parcel."""

_MOST_VALUES = 2**20  # packing a larger tensor would cost the host more than a copy of its own
_LARGEST_EXACT = 2**24


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Through nested dicts and lists. Other values stay as they are."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return [map_tensors(function, item) for item in value] if isinstance(value, list) else value


def _fits(tensor: Tensor) -> bool:
    """Pixels and bf16 values do not, as they would grow."""
    if not tensor.is_cpu or tensor.requires_grad or not 0 < tensor.numel() <= _MOST_VALUES:
        return False
    if tensor.dtype in (torch.int64, torch.int32):
        values = tensor.numpy()
        return bool(-_LARGEST_EXACT <= values.min() <= values.max() <= _LARGEST_EXACT)
    return tensor.dtype in (torch.float32, torch.bool)


def unpack(packed: Tensor, layout: Layout) -> list[Tensor]:
    """Copies, since a Gaudi compiles a graph again for each offset at which its inputs lie."""
    parts = packed.split([math.prod(shape) for shape, _ in layout])
    return [part.view(shape).to(dtype, copy=True) for part, (shape, dtype) in zip(parts, layout, strict=True)]


class Parcel:
    def __init__(self, value: Any) -> None:
        self._value = value
        leaves: list[Tensor] = []
        map_tensors(leaves.append, value)
        self._is_packed = list(map(_fits, leaves))
        small = [each for each, fits in zip(leaves, self._is_packed, strict=True) if fits]
        self.layout: Layout = tuple((tuple(each.shape), each.dtype) for each in small)
        self.tensors = [each for each, fits in zip(leaves, self._is_packed, strict=True) if not fits]
        """What is to be copied."""
        if small:
            self.tensors.append(torch.cat([each.flatten().float() for each in small]))

    def form(self) -> str:
        """All but the values of the tensors."""
        return repr((map_tensors(lambda each: (each.shape, each.dtype), self._value), self._is_packed))

    def opened(self, copies: list[Tensor], unpacker: Callable[[Tensor, Layout], list[Tensor]] = unpack) -> Any:
        """The value again, from the `copies` of `tensors`."""
        sources = {False: iter(copies), True: iter(unpacker(copies[-1], self.layout) if self.layout else ())}
        is_packed = iter(self._is_packed)
        return map_tensors(lambda _: next(sources[next(is_packed)]), self._value)
