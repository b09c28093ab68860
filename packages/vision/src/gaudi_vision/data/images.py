"""Checking every image before training, and decoding a batch of them."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gaudi_core.common.errors import UserError
from gaudi_core.data.rows import Fault, Row
from gaudi_core.data.scanning import scan_rows
from gaudi_core.recipes.classification import pad_labels
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed
from gaudi_vision.data.decoding import Encoded, ImageError, read_bytes
from gaudi_vision.data.framing import Framing, Pixels

_SMALLEST_SCALE = 1 / 8
_MOST_DEFAULT_THREADS = 8


@dataclass(frozen=True, slots=True)
class Picture:
    """A row whose image has been decoded once and found usable."""

    row: Row
    digest: bytes


def scan(rows: Sequence[Row], threads: int | None = None, hidden: bool = False) -> tuple[list[Picture], list[Fault]]:
    """Decode each row once, since only that shows damage. The pixels are not kept."""
    return scan_rows(_inspect, rows, "Checking images", threads, hidden)


def _inspect(row: Row) -> Picture | Fault:
    try:
        content = read_bytes(row.load())
        Encoded(content).decode(_SMALLEST_SCALE)
    except ImageError as error:
        return Fault(row.name, str(error))
    return Picture(row, hashlib.sha256(content).digest())


class LabelledImages(Examples):
    """An image counts as one token, so a shape is (examples, examples)."""

    def __init__(
        self,
        pictures: Sequence[Picture],
        labels: list[int],
        framing: Framing,
        batch_size: int,
        augments: bool,
        runtime: Runtime,
    ) -> None:
        self._pictures = pictures
        self._labels = np.array(labels, np.int64)
        self._framing = framing
        self._augments = augments
        self._on_cpu = runtime.device.type == "cpu"
        self._least_examples = 1 if runtime.max_shapes is None else min(batch_size, len(pictures))
        self.lengths = np.ones(len(pictures), np.int64)
        self.fingerprint = hashlib.sha256(
            b"".join(each.digest for each in pictures) + self._labels.tobytes()
        ).hexdigest()

    def loader_threads(self, workers: int) -> int:
        # Pillow decodes and resizes outside the interpreter's lock. On a CPU the model needs the cores.
        return workers or (1 if self._on_cpu else min(_MOST_DEFAULT_THREADS, os.cpu_count() or 1))

    def needs(self, rows: Sequence[int]) -> Shape:
        return (max(len(rows), self._least_examples),) * 2  # so that a short batch makes no new shape

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        examples = shape[1]
        frames = [self._frame(row, visit) for row in rows]
        # Spare slots repeat real images, which keeps a batch norm's statistics sound.
        pixels = np.stack([frames[index % len(rows)] for index in range(examples)])
        inputs = {"pixels": torch.from_numpy(pixels), "labels": pad_labels(self._labels[list(rows)], examples)}
        return Batch(inputs, rows, count=len(rows), tokens=len(rows), positions=examples)

    def _frame(self, index: int, visit: StepSeed | None) -> Pixels:
        row = self._pictures[index].row
        try:
            image = Encoded(read_bytes(row.load()))
            if visit is not None and self._augments:
                return self._framing.augmented(image, visit.row_rng(index))
            return self._framing.whole(image, exact=visit is None)
        except ImageError as error:
            raise UserError(f"{row.name} changed during the run: {error}. Restore it and run again.") from error
