"""Checking every clip before training, and reading one when a batch needs it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gaudi_audio.data.decoding import ClipError, Waveform, decode, stream
from gaudi_core.common.errors import UserError
from gaudi_core.data.rows import Fault, Row
from gaudi_core.data.scanning import scan_rows


@dataclass(frozen=True, slots=True)
class Clip:
    """A row whose audio has been decoded once and found usable."""

    row: Row
    samples: int
    """At the model's rate, before any cropping."""
    digest: bytes
    """Of the decoded audio."""


@dataclass(frozen=True)
class ClipReader:
    """Turns rows into the waveforms that a model takes."""

    rate: int
    normalizes: bool
    min_samples: int
    max_samples: int

    def __post_init__(self) -> None:
        if self.max_samples < self.min_samples:
            raise UserError(f"--max_length_seconds must be at least {self.min_samples / self.rate:g} for this model.")

    def scan(
        self, rows: Sequence[Row], threads: int | None = None, hidden: bool = False
    ) -> tuple[list[Clip], list[Fault]]:
        """Decode each row once, since only that shows damage. The audio is not kept."""
        return scan_rows(self._inspect, rows, "Checking clips", threads, hidden)

    def _inspect(self, row: Row) -> Clip | Fault:
        samples, digest = 0, hashlib.sha256()
        try:
            for block in stream(row.load(), self.rate):
                samples += len(block)
                digest.update(block.tobytes())
        except ClipError as error:
            return Fault(row.name, str(error))
        reason = self.shortness(samples)
        return Fault(row.name, reason) if reason else Clip(row, samples, digest.digest())

    def shortness(self, samples: int) -> str | None:
        """Why a clip of this length is too short for the encoder, if it is."""
        if samples >= self.min_samples:
            return None
        found, least = (f"{1000 * each / self.rate:.3g} ms" for each in (samples, self.min_samples))
        return f"it lasts {found}, and the model needs at least {least}"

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
            raise UserError(f"{clip.row.name} changed during the run: {error}. Restore it.") from error
        start = 0 if rng is None else int(rng.integers(clip.samples - self.samples(clip), endpoint=True))
        waveform = waveform[start : start + self.max_samples]
        if self.normalizes:
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + np.float32(1e-7))
        return waveform
