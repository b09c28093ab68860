"""From a file or a data set's cell to mono samples at the model's rate."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from gaudi_core.data.rows import Media

Waveform = NDArray[np.float32]

_READABLE = frozenset(
    [".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"]
)
_NEEDS_CONVERTING = frozenset([".m4a", ".aac", ".mp4", ".wma", ".webm", ".amr"])
EXTENSIONS = _READABLE | _NEEDS_CONVERTING
"""Those that we cannot read count too, so that such a file is named and not passed over."""

_MOST_HOURS = 6
_LOWEST_RATE = 1000  # below it, resampling would turn a small file into gigabytes
_UNKNOWN_FRAMES = 2**62
_BLOCK_SAMPLES = 1 << 18
_SLACK_BYTES = 128  # some recorders count the header as audio
_STREAMED_SIZE = 0x7F000000  # one that writes to a pipe claims about 2 or 4 GB


class ClipError(Exception):
    """Why a clip cannot be used."""


def decode(media: Media, rate: int) -> Waveform:
    return np.concatenate([np.zeros(0, np.float32), *stream(media, rate)])


def stream(media: Media, rate: int) -> Iterator[Waveform]:
    """The samples in blocks, so that a long recording need not be in memory."""
    resampler, frames = None, 0
    for block, source_rate in [_from_array(media)] if isinstance(media, Mapping) else _from_file(media):
        _check_length(frames := frames + len(block), source_rate)
        if not np.isfinite(block).all():
            raise ClipError("it holds samples that are NaN or infinite")
        if source_rate != rate:
            resampler = resampler or soxr.ResampleStream(source_rate, rate, 1)
        yield block if resampler is None else resampler.resample_chunk(block)
    if resampler is not None:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _from_file(media: Path | bytes) -> Iterator[tuple[Waveform, int]]:
    try:
        with (
            io.BytesIO(media) if isinstance(media, bytes) else media.open("rb") as file,
            soundfile.SoundFile(file) as sound,
        ):
            _check_whole(sound.extra_info)
            if sound.frames < _UNKNOWN_FRAMES:
                _check_length(sound.frames, sound.samplerate)
            # Until the end and not for `sound.frames`, because a damaged header may claim any length.
            while len(block := sound.read(_BLOCK_SAMPLES // sound.channels, dtype="float32", always_2d=True)):
                yield block.mean(axis=1), sound.samplerate
    except OSError as error:
        raise ClipError(f"it cannot be opened ({error.strerror})") from error
    except (soundfile.LibsndfileError, TypeError, ValueError) as error:
        if kind := _needs_converting(media):
            raise ClipError(f"{kind} cannot be read; convert it with `ffmpeg -i IN OUT.flac`") from error
        detail = str(getattr(error, "error_string", error)).rstrip(".")
        raise ClipError(f"it is corrupt, or not WAV, FLAC, OGG or MP3 audio ({detail})") from error


def _check_length(frames: int, rate: int) -> None:
    if rate < _LOWEST_RATE:
        raise ClipError(f"its sample rate is {rate} Hz, and the least is {_LOWEST_RATE}")
    if frames > _MOST_HOURS * 3600 * rate:
        raise ClipError(f"it lasts over {_MOST_HOURS} hours; cut it into parts")


def _needs_converting(media: Path | bytes) -> str | None:
    """By its name or, as a recorder may write any format under .wav, by its first bytes."""
    if isinstance(media, Path):
        if media.suffix.lower() in _NEEDS_CONVERTING:
            return media.suffix
        with media.open("rb") as file:
            media = file.read(8)
    return "M4A" if media[4:8] == b"ftyp" else "WebM" if media.startswith(b"\x1aE\xdf\xa3") else None


def _check_whole(log: str) -> None:
    """libsndfile reads what is left of a truncated WAV or AIFF file, and only notes the loss in its log."""
    sizes = re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    if sizes and int(sizes[2]) + _SLACK_BYTES < int(sizes[1]) < _STREAMED_SIZE:
        raise ClipError(f"it is cut short, with {sizes[2]} of its {sizes[1]} bytes of audio")


def _from_array(cell: Mapping[str, object]) -> tuple[Waveform, int]:
    rate = cell.get("sampling_rate")
    if cell.get("array") is None or not isinstance(rate, int) or rate <= 0:
        raise ClipError("it has no path, no bytes, and no array with a sampling_rate")
    try:
        return np.atleast_2d(np.asarray(cell["array"], np.float32)).mean(axis=0), rate  # channels first
    except (TypeError, ValueError) as error:
        raise ClipError("its array does not hold numbers") from error
