"""Decoding with libsndfile. A checkpoint knows a clip by its samples, so these reads and seeks must keep each bit."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import BinaryIO

import soundfile

from gaudi_audio.data.recording import RUN_UP_SECONDS, UNKNOWN_FRAMES, ClipError, Waveform, downmix

_BLOCK_SAMPLES = 1 << 18
_LONGEST_VORBIS_PAGE = 255 * 1024  # packets, and the frames of a usual long one
_SLACK_BYTES = 128  # some recorders count the header as audio, and a last tag has this size
_STREAMED_SIZE = 0x7F000000  # one that writes to a pipe claims about 2 or 4 GB
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)  # the frames, then the bytes
_LAME = re.compile(rb"(?:Xing|Info).{116}(?:LAME|Lav[cf])", re.DOTALL)
_XING_BYTES = 1 << 13  # how far libsndfile may have read past it on opening
_OGG_PAGE_BYTES = 1 << 16


class SndfileRecording:
    def __init__(self, file: BinaryIO, sound: soundfile.SoundFile) -> None:
        self._file, self._sound = file, sound
        self.rate, self.frames, self.format = int(sound.samplerate), int(sound.frames), str(sound.format)
        # It reads what is left of a truncated WAV or AIFF file, and only notes the loss in its log.
        sizes = re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
        if sizes and int(sizes[2]) + _SLACK_BYTES < int(sizes[1]) < _STREAMED_SIZE:
            raise ClipError(f"it is cut short, with {sizes[2]} of its {sizes[1]} bytes of audio")

    def knows_length(self) -> bool:
        """libsndfile stops at `frames`, also where that is a guess, or is true only of the first of joined files."""
        if self.format not in ("MP3", "OGG"):
            return self.frames > 0 and (self.format != "FLAC" or self.frames < UNKNOWN_FRAMES)
        if self.format == "OGG":  # each page names its stream
            head, tail = self._bytes(0, 18), self._bytes(self._size - _OGG_PAGE_BYTES, self._size)
            return tail.rpartition(b"OggS\0")[2][9:13] in (head[14:], b"")
        found = _XING.search(head := self._first_frames())
        left = self._size - self._file.tell() + len(head) - found.start() if found else 0
        return bool(found and left <= int.from_bytes(found[1], "big") + _SLACK_BYTES)

    def starts_as_in_ffmpeg(self) -> bool:
        """Of an MP3 file. After other headers than LAME's, the two decoders drop different numbers of samples."""
        head = self._first_frames()
        return bool(_LAME.search(head)) or not any(name in head for name in (b"Xing", b"Info", b"VBRI"))

    def _first_frames(self) -> bytes:
        return self._bytes(self._file.tell() - _XING_BYTES, self._file.tell())

    @cached_property
    def _size(self) -> int:
        place, size = self._file.tell(), self._file.seek(0, os.SEEK_END)
        self._file.seek(place)
        return size

    def _bytes(self, start: int, end: int) -> bytes:
        place = self._file.tell()
        content = self._file.read(end - self._file.seek(max(start, 0)))
        self._file.seek(place)
        return content

    def read(self, first: int, last: int) -> Iterator[tuple[int, Waveform]]:
        sound, most = self._sound, _BLOCK_SAMPLES // self._sound.channels
        seeks = (first > 0 or last < UNKNOWN_FRAMES) and sound.seekable()
        position = sound.seek(self._seek_target(first)) if seeks else 0
        while position < last and len(block := sound.read(min(last - position, most), "float32", always_2d=True)):
            yield position, downmix(block)
            position += len(block)

    def _seek_target(self, first: int) -> int:
        if self._sound.subtype == "VORBIS":  # libsndfile misplaces a seek into the last page
            first = min(first, self.frames - _LONGEST_VORBIS_PAGE)
        run_up = round(RUN_UP_SECONDS * self.rate) if self.format in ("MP3", "OGG") else 0
        return max(min(first, self.frames) - run_up, 0)


def _source(file: BinaryIO) -> BinaryIO | int:
    """A descriptor, which libsndfile reads without Python's lock and then closes, unless we need its place."""
    if isinstance(file, io.BufferedReader) and file.peek(4)[:4] in (b"RIFF", b"fLaC"):
        return os.open(file.name, os.O_RDONLY)
    return file


@contextmanager
def open_recording(file: BinaryIO) -> Iterator[SndfileRecording | None]:
    """None for a file that libsndfile does not know."""
    sound = None
    with suppress(soundfile.LibsndfileError, TypeError, ValueError):
        sound = soundfile.SoundFile(_source(file))
    if sound is None:
        yield None
        return
    try:
        with sound:
            yield SndfileRecording(file, sound)
    except (soundfile.LibsndfileError, TypeError, ValueError) as error:
        raise ClipError(f"it is corrupt ({str(getattr(error, 'error_string', error)).rstrip('.')})") from error
