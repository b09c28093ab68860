"""Checking every image before training, and decoding a batch of them."""

import base64
import hashlib
import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.rows import Fault, Media, Row
from gaudi_core.data.scanning import scan_rows
from gaudi_core.data.verdicts import Verdicts, decoder_version
from gaudi_core.recipes.classification import label_inputs, label_targets
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed
from gaudi_vision.arguments import AugmentationArguments
from gaudi_vision.data.decoding import Encoded, ImageError, read_bytes
from gaudi_vision.data.framing import Framing, Pixels
from gaudi_vision.data.mixing import mix
from gaudi_vision.data.randaugment import rand_augment

_FINDINGS = struct.Struct("32s?")  # of a `Picture`
_THUMBNAIL_SIDE = 128
_MOST_DEFAULT_THREADS = 8
_TOKENS_APART = 8  # the plan gives one shape to batches whose tokens are closer
_CROP, _OPS, _MIXING = range(3)  # each has random numbers of its own


@dataclass(frozen=True, slots=True)
class Picture:
    """A row whose image has been decoded once and found usable."""

    row: Row
    digest: bytes
    has_12_bits: bool = False
    """Whether only its values say so."""


def scan(
    rows: Sequence[Row], threads: int | None = None, hidden: bool = False, remembers: bool = False
) -> tuple[list[Picture], list[Fault]]:
    """Decode each row once, since only that shows damage. The pixels are not kept.

    An image that passed in an earlier run is not decoded again. With `remembers`, those that pass now join them.
    """
    with Verdicts(decoder_version(__file__, "gaudi-vision", "pillow"), remembers) as verdicts:
        return scan_rows(partial(_inspect, verdicts), rows, "Checking images", threads, hidden)


def announce_12_bits(pictures: Sequence[Picture]) -> None:
    if names := [each.row.name for each in pictures if each.has_12_bits]:
        notice(
            f"{len(names)} of {len(pictures)} images have 16 bits but no value over 4095, "
            f"and are read as 12-bit images: {listing(names, 3)}."
        )


def _measure(media: Media) -> bytes:
    image = Encoded(content := read_bytes(media))
    image.check()
    return _FINDINGS.pack(hashlib.sha256(content).digest(), image.has_12_bits)


def _inspect(verdicts: Verdicts, row: Row) -> Picture | Fault:
    try:
        return Picture(row, *_FINDINGS.unpack(verdicts.recall(_measure, row.load())))
    except ImageError as error:
        return Fault(row.name, str(error))


@contextmanager
def _opened(row: Row) -> Iterator[Encoded]:
    """Of a row that has passed the scan."""
    try:
        yield Encoded(read_bytes(row.load()))
    except ImageError as error:
        raise UserError(f"{row.name} changed during the run: {error}. Restore it.") from error


class LabelledImages(Examples):
    """A shape is (tokens, examples). An image counts as one token."""

    shape_form = "{1:,} images"

    def __init__(
        self,
        pictures: Sequence[Picture],
        config: Any,
        framing: Framing,
        batch_size: int,
        augmentation: AugmentationArguments,
        runtime: Runtime,
        has_batch_norm: bool = False,
    ) -> None:
        """With `has_batch_norm`, training batches are never filled up, as spare rows would enter its statistics."""
        self._pictures = pictures
        self._targets = label_targets(config, [picture.row for picture in pictures])
        self._outputs = config.num_labels
        self._framing = framing
        self._augmentation = augmentation
        self._has_batch_norm = has_batch_norm
        self._runtime = runtime
        self.least_batch_size = 2 if has_batch_norm or augmentation.mixes else 1
        self.set_batch_size(batch_size)
        self.lengths = np.ones(len(pictures), np.int64)
        self.fingerprint = hashlib.sha256(
            b"".join(each.digest for each in pictures) + self._targets.tobytes()
        ).hexdigest()

    @property
    def rows(self) -> list[Row]:
        return [picture.row for picture in self._pictures]

    def describe(self, index: int) -> str:
        return "{1} x {0} pixels".format(*self._frame(index, None).shape)

    def thumbnail(self, index: int) -> str:
        """The whole image, upright and small, as a data URL."""
        with _opened(self._pictures[index].row) as image:
            small = image.decode(_THUMBNAIL_SIDE / max(image.size))
        small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        small.info.clear()  # Pillow would copy the file's comment
        small.save(file := io.BytesIO(), "jpeg")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    def set_batch_size(self, size: int) -> None:
        self._full_batch = min(size, len(self._pictures))

    def loader_threads(self, workers: int) -> int:
        # Pillow decodes and resizes outside the interpreter's lock. On a CPU the model needs the cores.
        return workers or (1 if self._runtime.device.type == "cpu" else min(_MOST_DEFAULT_THREADS, os.cpu_count() or 1))

    def needs(self, rows: Sequence[int]) -> Shape:
        if self._has_batch_norm:
            # A lone image is doubled: its mean and variance stay, and torch refuses to normalise one value.
            examples = max(len(rows), 2)
            return _TOKENS_APART * examples, examples
        is_static = self._runtime.max_shapes is not None
        return (max(len(rows), self._full_batch * is_static),) * 2  # so that a short batch makes no new shape

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        # Not the planned shape with a batch norm, as that is the largest of all ranks'.
        _, examples = self.needs(rows) if self._has_batch_norm and visit else shape
        frames, targets = [self._frame(row, visit) for row in rows], self._targets[list(rows)]
        if visit and self._augmentation.mixes:
            shares = targets if targets.ndim > 1 else targets[:, None] == np.arange(self._outputs)
            frames, targets = mix(frames, shares, self._augmentation, [visit.row_rng(row, _MIXING) for row in rows])
        pixels = np.stack([frames[index % len(rows)] for index in range(examples)])
        inputs = {"pixels": torch.from_numpy(pixels), **label_inputs(targets, examples)}
        return Batch(inputs, rows, count=len(rows), tokens=len(rows), positions=examples)

    def _frame(self, index: int, visit: StepSeed | None) -> Pixels:
        args = self._augmentation
        with _opened(self._pictures[index].row) as image:
            if visit and args.augmentation != "none":
                pixels = self._framing.augmented(image, visit.row_rng(index, _CROP))
            else:
                pixels = self._framing.whole(image, exact=visit is None)
        if visit and args.randaugment_ops:
            return rand_augment(pixels, args.randaugment_ops, args.randaugment_magnitude, visit.row_rng(index, _OPS))
        return pixels
