"""From a file or a data set's cell to mono samples at the model's rate."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from gaudi_core.data.rows import Media, Segment
from gaudi_core.data.segments import ROUNDING_SECONDS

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
_RUN_UP_SECONDS = 0.5
_LONGEST_VORBIS_PAGE = 255 * 1024  # packets, and the frames of a usual long one
_SLACK_BYTES = 128  # some recorders count the header as audio
_STREAMED_SIZE = 0x7F000000  # one that writes to a pipe claims about 2 or 4 GB


class ClipError(Exception):
    """Why a clip cannot be used."""


def decode(media: Media, rate: int) -> Waveform:
    return np.concatenate([np.zeros(0, np.float32), *stream(media, rate)])


def stream(media: Media, rate: int) -> Iterator[Waveform]:
    """The samples in blocks, so that a long recording need not be in memory."""
    resampler, frames = None, 0
    for block, source_rate in _blocks(media):
        _check_length(frames := frames + len(block), source_rate)
        if not np.isfinite(block).all():
            raise ClipError("it holds samples that are NaN or infinite")
        if source_rate != rate:
            resampler = resampler or soxr.ResampleStream(source_rate, rate, 1)
        yield block if resampler is None else resampler.resample_chunk(block)
    if resampler is not None:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _blocks(media: Media) -> Iterator[tuple[Waveform, int]]:
    segment = cast(Segment, media) if isinstance(media, Mapping) and "recording" in media else None
    media = segment["recording"] if segment else media
    if not isinstance(media, Mapping):
        yield from _from_file(media, segment)
        return
    samples, rate = _from_array(media)
    yield samples[slice(*_bounds(segment, rate, len(samples)))] if segment else samples, rate


def _bounds(segment: Segment, rate: int, frames: int) -> tuple[int, int]:
    """The segment's first frame and the one after its last, in a recording of `frames`."""
    first, end = round(segment["start"] * rate), segment["end"]
    last = frames if end is None else round(end * rate)
    if first >= frames or last > frames + ROUNDING_SECONDS * rate:
        cure = "if the clips are cut already, add --no_segments"
        raise ClipError(f"its segment lies outside the recording, which lasts {frames / rate:.6g} s; {cure}")
    return first, min(last, frames)


def _from_file(media: Path | bytes, segment: Segment | None) -> Iterator[tuple[Waveform, int]]:
    try:
        with (
            io.BytesIO(media) if isinstance(media, bytes) else media.open("rb") as file,
            soundfile.SoundFile(file) as sound,
        ):
            _check_whole(sound.extra_info)
            if segment is None and sound.frames < _UNKNOWN_FRAMES:
                _check_length(sound.frames, sound.samplerate)
            # Until the end and not for `sound.frames`, because a damaged header may claim any length.
            for block in _read_segment(sound, segment) if segment else _read(sound, _UNKNOWN_FRAMES):
                yield block, sound.samplerate
    except OSError as error:
        raise ClipError(f"it cannot be opened ({error.strerror})") from error
    except (soundfile.LibsndfileError, TypeError, ValueError) as error:
        if kind := _needs_converting(media):
            raise ClipError(f"{kind} cannot be read; convert it with `ffmpeg -i IN OUT.flac`") from error
        detail = str(getattr(error, "error_string", error)).rstrip(".")
        raise ClipError(f"it is corrupt, or not WAV, FLAC, OGG or MP3 audio ({detail})") from error


def _read(sound: soundfile.SoundFile, frames: int) -> Iterator[Waveform]:
    """The next `frames`, or as many as there are."""
    most = _BLOCK_SAMPLES // sound.channels
    while frames > 0 and len(block := sound.read(min(frames, most), dtype="float32", always_2d=True)):
        frames -= len(block)
        yield block.mean(axis=1)


def _read_segment(sound: soundfile.SoundFile, segment: Segment) -> Iterator[Waveform]:
    first, last = _bounds(segment, sound.samplerate, sound.frames)
    position = sound.seek(_seek_target(sound, first)) if sound.seekable() else 0
    for block in _read(sound, last - position):
        if position + len(block) > first:
            yield block[max(first - position, 0) :]
        position += len(block)
    _bounds(segment, sound.samplerate, position)  # the header may have claimed more than there is


def _seek_target(sound: soundfile.SoundFile, first: int) -> int:
    """A lossy decoder needs a run-up, and libsndfile misplaces a seek into the last page of a Vorbis file."""
    if sound.subtype == "VORBIS":
        first = min(first, sound.frames - _LONGEST_VORBIS_PAGE)
    run_up = round(_RUN_UP_SECONDS * sound.samplerate) if sound.format in ("MP3", "OGG") else 0
    return max(first - run_up, 0)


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
        samples = np.asarray(cell["array"], np.float32)
    except (TypeError, ValueError) as error:
        raise ClipError("its array does not hold numbers, or its channels differ in length") from error
    samples = np.atleast_2d(samples.squeeze() if samples.size else samples.flatten())
    if samples.ndim > 2:
        raise ClipError(f"its array has the shape {samples.shape}, and more axes than time and channels")
    channels_are_last = 0 < samples.shape[1] < samples.shape[0]  # the longer axis is time
    return np.ascontiguousarray(samples.T if channels_are_last else samples).mean(axis=0), rate
