"""Mixup and CutMix. They act on the host's bytes, so the device's step is the same with any draw."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaudi_vision.arguments import AugmentationArguments
from gaudi_vision.data.framing import Pixels

_STEPS = 256  # of a blend, so that it fits 16 bits


def mix(
    frames: Sequence[Pixels], targets: NDArray[Any], args: AugmentationArguments, rngs: Sequence[np.random.Generator]
) -> tuple[list[Pixels], NDArray[np.float32]]:
    """Each image with the next of its batch, and their `[rows, outputs]` of targets in the same shares."""
    partners = [*frames[1:], frames[0]]
    mixed, shares = zip(*(_mix_pair(*each, args) for each in zip(frames, partners, rngs, strict=True)), strict=True)
    own = np.array(shares, np.float32)[:, None]
    return list(mixed), (own * targets + (1 - own) * np.roll(targets, -1, axis=0)).astype(np.float32)


def _mix_pair(
    own: Pixels, other: Pixels, rng: np.random.Generator, args: AugmentationArguments
) -> tuple[Pixels, float]:
    """The mixed image, and the share that `own` has in it."""
    if rng.random() >= args.mixup_prob:
        return own, 1.0
    if args.cutmix_alpha and (not args.mixup_alpha or rng.random() < 0.5):
        return _cut(own, other, rng.beta(args.cutmix_alpha, args.cutmix_alpha), rng)
    steps = round(rng.beta(args.mixup_alpha, args.mixup_alpha) * _STEPS)
    total = own.astype(np.uint16) * steps + other.astype(np.uint16) * (_STEPS - steps)
    return ((total + _STEPS // 2) // _STEPS).astype(np.uint8), steps / _STEPS


def _cut(own: Pixels, other: Pixels, share: float, rng: np.random.Generator) -> tuple[Pixels, float]:
    """The box may reach over the edge, so the share is counted afterwards."""
    spans = []
    for length in own.shape[:2]:
        middle, half = int(rng.integers(length)), round(length * math.sqrt(1 - share) / 2)
        spans.append(slice(max(0, middle - half), middle + half))
    box, mixed = tuple(spans), own.copy()
    mixed[box] = other[box]
    return mixed, 1 - other[box].size / other.size
