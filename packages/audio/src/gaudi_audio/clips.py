"""Checking every clip before training, and reading one when a batch needs it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gaudi_audio.decoding import ClipError, Waveform, decode
from gaudi_core.data.rows import Fault, Row
from gaudi_core.errors import UserError
from gaudi_core.prefetch import prefetch
from gaudi_core.progress import track


@dataclass(frozen=True, slots=True)
class Clip:
    row: Row
    samples: int
    """At the model's rate, before any cropping."""
    digest: bytes
    """Of the decoded audio."""


@dataclass(frozen=True)
class ClipReader:
    rate: int
    normalizes: bool
    min_samples: int
    max_samples: int

    def __post_init__(self) -> None:
        if self.max_samples < self.min_samples:
            raise UserError(f"--max_length_seconds must be at least {self.min_samples / self.rate:g} for this model.")

    def scan(self, rows: Sequence[Row], hidden: bool = False) -> tuple[list[Clip], list[Fault]]:
        """Decode each row once, since only that shows damage. The audio is not kept."""
        outcomes = prefetch(self._inspect, rows, min(16, os.cpu_count() or 1))
        checked = list(track(outcomes, "Checking clips", len(rows), hidden=hidden))
        return [each for each in checked if isinstance(each, Clip)], [
            each for each in checked if isinstance(each, Fault)
        ]

    def _inspect(self, row: Row) -> Clip | Fault:
        if row.fault:
            return Fault(row.name, row.fault)
        try:
            waveform = decode(row.load(), self.rate)
        except ClipError as error:
            return Fault(row.name, str(error))
        if len(waveform) < self.min_samples:
            found, least = (f"{1000 * samples / self.rate:.3g} ms" for samples in (len(waveform), self.min_samples))
            return Fault(row.name, f"it lasts {found}, and the model needs at least {least}")
        return Clip(row, len(waveform), hashlib.sha256(waveform.tobytes()).digest())

    def is_cropped(self, clip: Clip) -> bool:
        return clip.samples > self.max_samples

    def samples(self, clip: Clip) -> int:
        return min(clip.samples, self.max_samples)

    def read(self, clip: Clip, rng: np.random.Generator | None = None) -> Waveform:
        """The model's input: of a long clip a random window, or without `rng` its start."""
        try:
            waveform = decode(clip.row.load(), self.rate)
            if len(waveform) != clip.samples:
                raise ClipError("its length is no longer the same")
        except ClipError as error:
            raise UserError(f"{clip.row.name} changed during the run: {error}. Restore it and run again.") from error
        start = 0 if rng is None else int(rng.integers(clip.samples - self.samples(clip), endpoint=True))
        waveform = waveform[start : start + self.max_samples]
        if self.normalizes:
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + np.float32(1e-7))
        return waveform
