"""From a file or a data set's cell to mono samples at the model's rate."""

import io
import math
import stat
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import soxr

from gaudi_audio.data import sndfile
from gaudi_audio.data.recording import UNKNOWN_FRAMES, ClipError, Recording, Waveform
from gaudi_core.data.rows import Media, Segment
from gaudi_core.data.segments import ROUNDING_SECONDS

EXTENSIONS = frozenset(
    ".wav .wave .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .sph .m4a .aac .mp4 .wma .webm .amr".split()  # noqa: SIM905
)

_MOST_HOURS = 6
_LOWEST_RATE = 1000  # below it, resampling would turn a small file into gigabytes
_NEAR_SECONDS = 30  # up to here an excerpt is decoded from the start, and so has the whole clip's every bit
_FILTER_SECONDS = 0.25  # the resampler's reach to either side, at the lowest rate
_PADDING_SECONDS = 0.2  # what an MP3 encoder may add


def decode(media: Media, rate: int) -> Waveform:
    return np.concatenate([np.zeros(0, np.float32), *stream(media, rate)])


def excerpt(media: Media, rate: int, start: int, samples: int, is_last: bool = False) -> Waveform:
    """`decode(media, rate)[start : start + samples]` to rounding, at a cost that does not grow with the recording.

    Where the clip goes on after what `is_last`, there may be one sample more.
    """
    # A seek is an attempt: a file's times may be rounded, and an MP3 may have damage that only libsndfile gets over.
    if start / rate + (segment["start"] if (segment := _as_segment(media)) else 0) > _NEAR_SECONDS:
        with suppress(ClipError):
            if len(waveform := _take(media, rate, start, samples, seeks=True)) == samples:
                return waveform
    return _take(media, rate, start, samples + is_last, seeks=False)


def _as_segment(media: Media) -> Segment | None:
    return cast(Segment, media) if isinstance(media, Mapping) and "recording" in media else None


def _take(media: Media, rate: int, start: int, samples: int, seeks: bool) -> Waveform:
    parts = [np.zeros(0, np.float32)]
    with closing(_stream(media, rate, start, seeks)) as blocks:
        for block in blocks:
            parts += [block[:samples]] if len(block) else []  # an empty view would hold its whole block
            if (samples := samples - len(block)) <= 0:
                break
    return np.concatenate(parts)


def stream(media: Media, rate: int) -> Iterator[Waveform]:
    """The samples in blocks, so that a long recording need not be in memory."""
    return _stream(media, rate, 0, seeks=False)


def _stream(media: Media, rate: int, start: int, seeks: bool) -> Generator[Waveform, None, None]:
    segment = _as_segment(media)
    with _open(segment["recording"] if segment else media, segment["end"] if segment else None, seeks) as recording:
        source_rate = recording.rate
        _check_length(recording.frames if segment is None and recording.frames < UNKNOWN_FRAMES else 0, source_rate)
        # The two rates' samples coincide `beats` times a second, and only there can the resampler start in step.
        beats = math.gcd(rate, source_rate)
        skipped = max(int((start / rate - _FILTER_SECONDS) * beats), 0) if seeks else 0
        start -= skipped * rate // beats
        for block in _resampled(_read(recording, segment, skipped * source_rate // beats), source_rate, rate):
            yield block[start:]
            start = max(start - len(block), 0)


def _resampled(blocks: Iterator[Waveform], source_rate: int, rate: int) -> Iterator[Waveform]:
    resampler, frames = None if source_rate == rate else soxr.ResampleStream(source_rate, rate, 1), 0
    for block in blocks:
        _check_length(frames := frames + len(block), source_rate)
        if not np.isfinite(block).all():
            raise ClipError("it holds samples that are NaN or infinite")
        yield block if resampler is None else resampler.resample_chunk(block)
    if resampler is not None:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _read(recording: Recording, segment: Segment | None, skipped: int) -> Iterator[Waveform]:
    # Until the end and not for `recording.frames`, because a damaged header may claim any length.
    first, last = _bounds(segment, recording.rate, recording.frames) if segment else (0, UNKNOWN_FRAMES)
    first, reached = first + skipped, 0
    for position, block in recording.read(first, last):
        if (reached := position + len(block)) > first:
            yield block[max(first - position, 0) : last - position]
    if segment:
        _bounds(segment, recording.rate, reached)  # the header may have claimed more than there is


def _bounds(segment: Segment, rate: int, frames: int) -> tuple[int, int]:
    """The segment's first frame and the one after its last, in a recording of `frames`."""
    first, end = round(segment["start"] * rate), segment["end"]
    last = frames if end is None else round(end * rate)
    if first >= frames or last > frames + ROUNDING_SECONDS * rate:
        cure = "if the clips are cut already, add --no_segments"
        raise ClipError(f"its segment lies outside the recording, which lasts {frames / rate:.6g} s; {cure}")
    return first, min(last, frames)


def _check_length(frames: int, rate: int) -> None:
    if rate < _LOWEST_RATE:
        raise ClipError(f"its sample rate is {rate} Hz, and the least is {_LOWEST_RATE}")
    if frames > _MOST_HOURS * 3600 * rate:
        raise ClipError(f"it lasts over {_MOST_HOURS} hours; cut it into parts")


@contextmanager
def _open(media: Media, until: float | None, is_far: bool) -> Iterator[Recording]:
    """libsndfile decodes the files that it reads to their end, or `until` that second, and FFmpeg all others."""
    if isinstance(media, Mapping):
        yield _Array(*_from_array(media))
        return
    path = media if isinstance(media, Path) else None
    with _open_file(media) as file, sndfile.open_recording(file) as sound:
        # To reach a place in an MP3 file, libsndfile goes through all that comes before it.
        is_slow = sound and is_far and path and sound.format == "MP3" and sound.starts_as_in_ffmpeg()
        if sound and not is_slow and _reaches(sound, until, file, path):
            yield sound
        else:
            from gaudi_audio.data import ffmpeg  # its libraries take a while to load, and most runs need none

            with ffmpeg.open_recording(file, path) as recording:
                yield recording


def _reaches(sound: sndfile.SndfileRecording, until: float | None, file: BinaryIO, path: Path | None) -> bool:
    if until is not None and until * sound.rate <= sound.frames < UNKNOWN_FRAMES:
        return True
    if (knows_length := sound.knows_length()) or sound.format != "MP3":
        return knows_length
    from gaudi_audio.data import ffmpeg

    try:
        return ffmpeg.index(file, path).seconds <= sound.frames / sound.rate + _PADDING_SECONDS
    except ClipError:  # FFmpeg does not read the free format, whose constant rate makes the guess right
        return True


@contextmanager
def _open_file(media: Path | bytes) -> Iterator[BinaryIO]:
    try:
        if isinstance(media, Path) and ("\0" in str(media) or not stat.S_ISREG(media.stat().st_mode)):
            raise ClipError("it is not a file")  # reading a pipe would never end
        with io.BytesIO(media) if isinstance(media, bytes) else media.open("rb") as file:
            yield file
    except OSError as error:
        raise ClipError(f"it cannot be opened ({error.strerror})") from error


class _Array:
    def __init__(self, samples: Waveform, rate: int) -> None:
        self._samples, self.rate, self.frames = samples, rate, len(samples)

    def read(self, first: int, last: int) -> Iterator[tuple[int, Waveform]]:
        for position in range(first, min(last, self.frames), 1 << 18):
            yield position, self._samples[position : position + (1 << 18)]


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
