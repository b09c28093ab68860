"""What a decoder offers."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Waveform = NDArray[np.float32]

UNKNOWN_FRAMES = 2**62
RUN_UP_SECONDS = 0.5
"""A lossy decoder gives the right samples only some way after a seek."""


class ClipError(Exception):
    """Why a clip cannot be used."""


class Recording(Protocol):
    rate: int
    frames: int
    """As the header claims, or at least `UNKNOWN_FRAMES`."""

    def read(self, first: int, last: int) -> Iterator[tuple[int, Waveform]]:
        """Mono blocks that cover these frames as far as they exist, each after the number of its first frame."""


def downmix(frames: Waveform) -> Waveform:
    """From `[frames, channels]`. It equals `mean(axis=1)` to the bit, which is slow over so short an axis."""
    if frames.shape[1] > 2:
        return np.asarray(frames.mean(axis=1))
    zero = np.float32(0)  # a sum starts from it, which turns -0 into 0
    mono = zero + frames[:, 0] if frames.shape[1] == 1 else (zero + frames[:, 0] + frames[:, 1]) / np.float32(2)
    return np.asarray(mono, np.float32)
