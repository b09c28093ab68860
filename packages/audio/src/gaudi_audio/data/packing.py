"""Laying clips end to end, with the index tensors that the static forward pass follows.

This runs on the host, in loader threads, and so in NumPy.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gaudi_audio.data.recording import Waveform
from gaudi_core.kernels.grids import GridLayout

Arrays = dict[str, NDArray[Any]]

SLOTS_PER_PASS = 192
"""About 4 s of audio. The first convolution's output for much more outgrows a CPU's cache."""


@dataclass(frozen=True)
class ConvStack:
    """The arithmetic of the convolutional encoder."""

    kernels: tuple[int, ...]
    strides: tuple[int, ...]
    has_group_norm: bool = False

    @classmethod
    def of(cls, config: Any) -> "ConvStack":
        has_group_norm = getattr(config, "feat_extract_norm", None) == "group"
        return cls(tuple(config.conv_kernel), tuple(config.conv_stride), has_group_norm)

    @property
    def hop(self) -> int:
        """Samples from one frame to the next."""
        return math.prod(self.strides)

    def frames(self, samples: int) -> int:
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            samples = (samples - kernel) // stride + 1
        return samples

    def samples(self, frames: int) -> int:
        """The fewest that give this many frames."""
        for kernel, stride in zip(reversed(self.kernels), reversed(self.strides), strict=True):
            frames = (frames - 1) * stride + kernel
        return frames

    def frames_in(self, slots: int) -> int:
        """Of a packed waveform."""
        return self.frames((slots * self.hop // self.strides[0] - 1) * self.strides[0] + self.kernels[0])

    def slots(self, samples: int) -> int:
        """The hops that a clip takes up in a packed waveform."""
        return -(-samples // self.hop)


def pack_waveforms(waveforms: Sequence[Waveform], slots: int, conv: ConvStack) -> tuple[Arrays, list[int]]:
    """The first convolution's windows over `slots` hops, and the frame at which each clip's output starts.

    Each clip starts on a hop, so its frames are the ones that it would get alone. For a group norm, each clip's mean
    window is taken off. That centres the convolution's outputs, which are 50 times as many values.
    """
    kernel, stride = conv.kernels[0], conv.strides[0]
    per_slot = conv.hop // stride
    windows = np.zeros((slots * per_slot, kernel), np.float32)
    owner = np.arange(slots)
    counts = np.ones(slots, np.float32)
    starts, start = [], 0
    for clip in waveforms:
        end, own = start + conv.slots(len(clip)), sliding_window_view(clip, kernel)[::stride]
        windows[start * per_slot :][: len(own)] = own - own.mean(0, np.float64) if conv.has_group_norm else own
        owner[start:end], counts[start:end] = start, len(own)
        starts.append(start)
        start = end
    return {"windows": windows, "slot_owner": owner, "slot_counts": counts}, starts


def fill_bins(sizes: Sequence[int], capacity: int) -> Iterator[list[int]]:
    """Groups of indices, each filled with the largest items that still fit. One that never fits goes alone."""
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__)
    while waiting:
        group = [waiting.pop()]
        room = capacity - sizes[group[0]]
        while fitting := bisect.bisect_right(waiting, room, key=sizes.__getitem__):
            group.append(waiting.pop(fitting - 1))
            room -= sizes[group[-1]]
        yield group


def as_tensors(arrays: Arrays) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def pack_frames(lengths: Sequence[int], tokens: int, examples: int, layout: GridLayout) -> dict[str, Any]:
    """The indices between the packed `[tokens]`, the grids' cells and the clips."""
    starts, used = np.cumsum(lengths) - lengths, sum(lengths)
    cell_mask = np.zeros(layout.cell_count, bool)
    cell_mask[layout.cells] = True
    arrays = {
        "cell_mask": cell_mask,
        # The first of the token's own clip. A spare token belongs to no clip, and a spare clip has no token.
        "token_first": np.concatenate([np.repeat(starts, lengths), np.arange(used, tokens)]),
        "clip_first": np.pad(starts, (0, examples - len(lengths)), constant_values=-1),
    }
    return layout.inputs(np.arange(used), tokens) | as_tensors(arrays) | {"shares_tokens": False}


def pad_rows(parts: Sequence[NDArray[Any]], rows: int) -> NDArray[Any]:
    """`parts` end to end, then zeros up to `rows`."""
    padded = np.zeros((rows, *parts[0].shape[1:]), parts[0].dtype)
    np.concatenate(parts, out=padded[: sum(map(len, parts))])
    return padded
