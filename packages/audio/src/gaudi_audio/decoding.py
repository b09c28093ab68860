"""From a file or a data set's cell to mono samples at the model's rate."""

import io
import re
from collections.abc import Mapping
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

_BLOCK_FRAMES = 1 << 20
_SLACK_BYTES = 128  # some recorders count the header as audio
_STREAMED_SIZE = 0x7F000000  # one that writes to a pipe claims about 2 or 4 GB


class ClipError(Exception):
    """Why a clip cannot be used."""


def decode(media: Media, rate: int) -> Waveform:
    samples, source_rate = _from_array(media) if isinstance(media, Mapping) else _from_file(media)
    if not np.isfinite(samples).all():
        raise ClipError("it holds samples that are NaN or infinite")
    return samples if source_rate == rate else np.asarray(soxr.resample(samples, source_rate, rate), np.float32)


def _from_file(media: Path | bytes) -> tuple[Waveform, int]:
    try:
        content = media if isinstance(media, bytes) else media.read_bytes()
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            _check_whole(sound.extra_info)
            # In blocks, because a damaged header may claim any length.
            blocks = [np.zeros(0, np.float32)]
            while len(block := sound.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
            return np.concatenate(blocks), sound.samplerate
    except OSError as error:
        raise ClipError(f"it cannot be opened ({error.strerror})") from error
    except (soundfile.LibsndfileError, TypeError, ValueError) as error:
        if isinstance(media, Path) and media.suffix.lower() in _NEEDS_CONVERTING:
            raise ClipError(f"{media.suffix} cannot be read; convert it with `ffmpeg -i IN OUT.flac`") from error
        detail = str(getattr(error, "error_string", error)).rstrip(".")
        raise ClipError(f"it is corrupt, or not WAV, FLAC, OGG or MP3 audio ({detail})") from error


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
