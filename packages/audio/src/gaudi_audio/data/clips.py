"""Checking every clip before training, and reading one when a batch needs it."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gaudi_audio.data.decoding import excerpt, stream
from gaudi_audio.data.recording import ClipError, Waveform
from gaudi_core.common.errors import UserError
from gaudi_core.data.rows import Fault, Media, Row
from gaudi_core.data.scanning import scan_rows
from gaudi_core.data.verdicts import Verdicts, decoder_version

_FINDINGS = struct.Struct("<q32s")  # a clip's samples and digest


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
        self, rows: Sequence[Row], threads: int | None = None, hidden: bool = False, remembers: bool = False
    ) -> tuple[list[Clip], list[Fault]]:
        """Decode each row once, since only that shows damage. The audio is not kept.

        A clip that passed in an earlier run is not decoded again. With `remembers`, those that pass now join them.
        """
        decoder = decoder_version(__file__, "gaudi-audio", "soundfile", "soxr", "av")
        with Verdicts(f"{decoder} {self.rate}", remembers) as verdicts:
            return scan_rows(partial(self._inspect, verdicts), rows, "Checking clips", threads, hidden)

    def _measure(self, media: Media) -> bytes:
        samples, digest = 0, hashlib.sha256()
        for block in stream(media, self.rate):
            samples += len(block)
            digest.update(block.tobytes())
        return _FINDINGS.pack(samples, digest.digest())

    def _inspect(self, verdicts: Verdicts, row: Row) -> Clip | Fault:
        try:
            samples, digest = _FINDINGS.unpack(verdicts.recall(self._measure, row.load()))
        except ClipError as error:
            return Fault(row.name, str(error))
        reason = self.shortness(samples)
        return Fault(row.name, reason) if reason else Clip(row, samples, digest)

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
        samples = self.samples(clip)
        start = 0 if rng is None else int(rng.integers(clip.samples - samples, endpoint=True))
        try:
            waveform = excerpt(clip.row.load(), self.rate, start, samples, is_last=start + samples == clip.samples)
            if len(waveform) != samples:
                raise ClipError("its length is no longer the same")
        except ClipError as error:
            raise UserError(f"{clip.row.name} changed during the run: {error}. Restore it.") from error
        if self.normalizes:
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + np.float32(1e-7))
        return waveform
