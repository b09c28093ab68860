"""Decoding with FFmpeg's libraries, which come in PyAV."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from gaudi_audio.data.recording import RUN_UP_SECONDS, UNKNOWN_FRAMES, ClipError, Waveform, downmix
from gaudi_core.data.verdicts import file_state

_TIMED = ("mov", "matroska", "flac", "wav", "w64", "caf", "aiff")  # FFmpeg finds a time in these at once
_BARE = ("mp3", "aac")  # rows of packets, without times
# Only these are tried: others are playlists, which open further files and addresses.
_OPTIONS = {"format_whitelist": ",".join((*_TIMED, *_BARE, "ogg", "asf", "amr")), "protocol_whitelist": "none"}
_SYNC = re.compile(rb"\xff[\xe0-\xff]")  # how each of those begins
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_PACKETS_PER_MARK = 64
_MOST_INDEXES = 1 << 14
_BLOCK_FRAMES = 1 << 14
_MOST_MISSING_SECONDS = 0.5


class Index(NamedTuple):
    seconds: float
    times: NDArray[np.float64]
    places: NDArray[np.int64]
    """The byte at which the packet of each time begins."""


class FfmpegRecording:
    """The first audio stream of a file, to be read once."""

    frames = UNKNOWN_FRAMES  # many of these formats only estimate it

    def __init__(self, file: BinaryIO, path: Path | None, container: Any) -> None:
        self._file, self._path, self._container = file, path, container
        self._format = container.format.name.partition(",")[0]
        self._stream = container.streams.audio[0]
        self.rate = int(self._stream.codec_context.sample_rate)

    def read(self, first: int, last: int) -> Iterator[tuple[int, Waveform]]:
        stream, target = self._stream, first / self.rate - RUN_UP_SECONDS
        if target > 0 and self._format in _BARE:
            _, times, places = index(self._file, self._path)
            if (mark := int(np.searchsorted(times, target)) - 1) > 0:
                with _open(self._file, self._format, skip_initial_bytes=str(places[mark])) as rest:
                    yield from self._decode(rest, round(times[mark] * self.rate), last)
                return
        if seeks := target > 0 and self._format in _TIMED:
            target = min(target, self._seconds(stream.duration) - RUN_UP_SECONDS) if stream.duration else target
            self._container.seek(int(max(target, 0) / stream.time_base) + (stream.start_time or 0), stream=stream)
        yield from self._decode(self._container, None if seeks else 0, last)

    def _decode(self, container: Any, position: int | None, last: int) -> Iterator[tuple[int, Waveform]]:
        """Without a `position`, the first frame's time tells it."""
        frames = _frames(container)
        if (opening := next(frames, None)) is not None and position is None:
            position = round((opening.time - self._seconds(self._stream.start_time)) * self.rate)
        position = position or 0
        for block in _mono(chain([opening], frames) if opening else (), self.rate):
            yield position, block
            if (position := position + len(block)) >= last:
                return
        # Of these formats only MP4 has a table of all its packets, and so a length to rely on.
        found, claimed = position / self.rate, self._seconds(self._stream.duration)
        if self._format == "mov" and found + _MOST_MISSING_SECONDS < claimed:
            raise ClipError(f"it is cut short, and ends before the {claimed:.4g} s that it claims")

    def _seconds(self, ticks: int | None) -> float:
        return float((ticks or 0) * self._stream.time_base)


@contextmanager
def open_recording(file: BinaryIO, path: Path | None) -> Iterator[FfmpegRecording]:
    with _open(file) as container:
        yield FfmpegRecording(file, path, container)


@contextmanager
def _open(file: BinaryIO, kind: str | None = None, **options: str) -> Iterator[Any]:
    try:
        with av.open(_Cursor(file), "r", kind, container_options=_OPTIONS | options, metadata_errors="ignore") as found:
            if not found.streams.audio or found.streams.audio[0].codec_context is None:
                raise ClipError("it is corrupt, or holds no audio that FFmpeg can decode")
            yield found
    except av.FFmpegError as error:
        raise ClipError(f"it is corrupt, or not audio of a known format ({error.strerror})") from error


class _Cursor:
    """A place of its own in a file that others read too. It has no name, so the content alone tells the format."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._place = file, 0
        before, self._size = file.tell(), file.seek(0, os.SEEK_END)
        file.seek(before)

    def read(self, size: int) -> bytes:
        before = self._file.tell()
        self._file.seek(self._place)
        self._place += len(content := self._file.read(size))
        self._file.seek(before)
        return content

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        place = offset + {os.SEEK_CUR: self._place, os.SEEK_END: self._size}.get(whence, 0)
        self._place = min(max(place, 0), self._size)  # a damaged file may point anywhere
        return self._place

    def tell(self) -> int:
        return self._place


def _frames(container: Any) -> Iterator[Any]:
    """Half a packet may follow the audio, and joined files have tags between them. All else is damage."""
    damage, is_in_tag = None, False
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            is_in_tag = is_in_tag or bytes(packet).startswith(_TAGS)
            damage = damage or (None if is_in_tag else error)
            continue
        is_in_tag = False
        if frames and damage:
            raise damage
        yield from frames


def _mono(frames: Iterable[Any], rate: int) -> Iterator[Waveform]:
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        converter = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK_FRAMES)
        for frame in chain(alike, [None]):
            for block in converter.resample(frame):
                yield downmix(np.asarray(block.to_ndarray(), np.float32).reshape(block.samples, -1))


def index(file: BinaryIO, path: Path | None) -> Index:
    """Of a file of bare packets, which are counted but not decoded. A process does that once for each file."""
    return _kept_index(path, state) if path and (state := file_state(path)) else _make_index(file)


@lru_cache(_MOST_INDEXES)
def _kept_index(path: Path, state: object) -> Index:
    with path.open("rb") as file:
        return _make_index(file)


def _make_index(file: BinaryIO) -> Index:
    with _open(file) as container:
        stream = container.streams.audio[0]
        ticks, marks = -(stream.start_time or 0), []
        for number, packet in enumerate(container.demux(stream)):
            if _SYNC.match(bytes(packet)):  # the others are tags, which may hold a picture
                if number % _PACKETS_PER_MARK == 0 and packet.pos is not None:
                    marks.append((ticks, packet.pos))
                ticks += packet.duration or 0
        times, places = np.array(marks, np.int64).reshape(-1, 2).T
        return Index(float(ticks * stream.time_base), times.astype(np.float64) * float(stream.time_base), places.copy())
