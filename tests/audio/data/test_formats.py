"""Files that libsndfile alone misreads, and parts of long recordings."""

import io
import os
import tracemalloc
from functools import partial

import numpy as np
import pytest
import soundfile
import soxr

from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.decoding import decode
from gaudi_core import UserError
from gaudi_core.data.rows import Row, Segment
from tests.recordings import by_ffmpeg, by_libsndfile, mp3_without_xing, piped_flac, sweep
from tests.support import thorough

RATE = 16_000
READER = ClipReader(RATE, normalizes=False, min_samples=400, max_samples=RATE)
ENCODER_DELAY = 1105


def piped_wav(samples, rate):
    content = by_libsndfile(samples, rate, "WAV")
    return content[:40] + bytes(4) + content[44:]


def joined_ogg(samples, rate):
    return b"".join(by_libsndfile(half, rate, "OGG") for half in np.array_split(samples, 2))


def other_encoder(samples, rate):
    content = by_libsndfile(samples, rate, "MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    return content.replace(b"LAME", b"GOGO", 1)


# The writer, the samples that it puts first, and the most that it adds in all.
FORMS = {
    "no-xing.mp3": (mp3_without_xing, ENCODER_DELAY, 2304),
    "piped.flac": (piped_flac, 0, 0),
    "piped.wav": (piped_wav, 0, 0),
    "phone.m4a": (partial(by_ffmpeg, kind="ipod", codec="aac"), 0, 1024),
    "renamed.wav": (partial(by_ffmpeg, kind="ipod", codec="alac"), 0, 0),
    "bare.aac": (partial(by_ffmpeg, kind="adts", codec="aac"), 1024, 2048),
    "browser.webm": (partial(by_ffmpeg, kind="webm", codec="libopus", live="1"), 0, 320),
    "joined.ogg": (joined_ogg, 0, 1024),
    "plain-gogo.mp3": (other_encoder, 0, 0),
    "plain.wav": (partial(by_libsndfile, kind="WAV"), 0, 0),
    "plain.flac": (partial(by_libsndfile, kind="FLAC"), 0, 0),
    "plain.ogg": (partial(by_libsndfile, kind="OGG"), 0, 0),
    "plain.mp3": (partial(by_libsndfile, kind="MP3", bitrate_mode="CONSTANT", compression_level=0.5), 0, 0),
}


def distance(first, second):
    return np.sqrt(np.mean(np.square(first - second)))


@pytest.mark.parametrize("name", [name for name in FORMS if not name.startswith("plain")])
def test_the_whole_recording_is_read(tmp_path, name):
    (write, delay, added), samples = FORMS[name], sweep(5, RATE)
    (tmp_path / name).write_bytes(content := write(samples, RATE))
    found = decode(tmp_path / name, RATE)
    assert len(samples) <= len(found) <= len(samples) + added
    late = np.arange(2 * RATE, 2 * RATE + 4000) if name == "joined.ogg" else np.arange(4 * RATE, 5 * RATE - 800)
    assert distance(found[late + delay], samples[late]) < 0.02
    np.testing.assert_array_equal(decode(content, RATE), found)


def test_mp3_files_that_were_joined_are_both_read():
    for write in (FORMS["plain.mp3"][0], mp3_without_xing):  # the second begins with a tag
        assert 4 <= len(decode(2 * write(sweep(2, RATE), RATE), RATE)) / RATE < 4.3


def test_a_picture_after_an_mp3_changes_nothing():
    content = FORMS["plain.mp3"][0](sweep(2, RATE), RATE)
    tagged = content + b"APETAGEX" + np.random.default_rng(0).bytes(50_000)
    np.testing.assert_array_equal(decode(tagged, RATE), decode(content, RATE))


@pytest.mark.parametrize(
    ("kind", "channels"), [("WAV", 1), ("WAV", 2), ("WAV", 3), ("FLAC", 2), ("OGG", 2), ("MP3", 2), ("no Xing", 1)]
)
def test_what_libsndfile_reads_whole_keeps_each_bit_for_checkpoints(kind, channels):
    samples = np.outer(sweep(4, 44_100), np.linspace(1, -0.5, channels)).astype(np.float32)
    samples[:100] = -0.0
    if kind == "no Xing":
        content = mp3_without_xing(samples[:, 0].copy(), 44_100, variable=False)
    else:
        content = by_libsndfile(samples, 44_100, kind, "FLOAT" if kind == "WAV" else None)
    with soundfile.SoundFile(io.BytesIO(content)) as sound:
        blocks = [sound.read(2**18 // channels, "float32", always_2d=True).mean(axis=1) for _ in range(3)]
    assert decode(content, 44_100).tobytes() == np.concatenate(blocks).tobytes()
    assert decode(content, RATE).tobytes() == soxr.resample(np.concatenate(blocks), 44_100, RATE).tobytes()


def test_damage_and_what_is_no_recording_are_named(tmp_path):
    samples = sweep(4, RATE)
    (tmp_path / "whole.m4a").write_bytes(m4a := by_ffmpeg(samples, RATE, "ipod", "aac"))
    flac = piped_flac(samples, RATE)
    files = {
        "cut.m4a": (m4a[: len(m4a) // 2], "corrupt"),
        "holed.flac": (flac[:9000] + bytes(3000) + flac[12_000:], "corrupt"),
        "list.m4a": (b"ffconcat version 1.0\nfile whole.m4a\n", "not audio of a known format"),
        "empty.mp3": (b"", "corrupt"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.wav")
    expected = {name: reason for name, (_, reason) in files.items()} | {"pipe.wav": "not a file", "a" * 300: "too long"}
    _, faults = READER.scan([Row.of_file(tmp_path / name, name=name) for name in expected])
    assert [fault.row for fault in faults if expected[fault.row] in fault.reason] == list(expected)


class At:
    """In place of a generator, for a crop that starts here."""

    def __init__(self, start):
        self.integers = lambda *_, **__: start


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("plain.wav", 16_000),
        ("no-xing.mp3", 8_000),
        ("renamed.wav", 11_025),
        *(thorough(name, 48_000) for name in FORMS),
        *(thorough(name, 44_100) for name in ("plain.mp3", "no-xing.mp3", "phone.m4a", "plain.flac")),
    ],
)
def test_a_crop_and_a_segment_equal_that_part_of_the_whole(tmp_path, name, rate):
    (path := tmp_path / name).write_bytes(FORMS[name][0](sweep(40, rate), rate))
    (clip,), _ = READER.scan([Row.of_file(path)])
    whole = decode(path, RATE)
    for start in (0, 12_345, 30 * RATE):
        np.testing.assert_array_equal(READER.read(clip, At(start)), whole[start : start + RATE])
    # AAC fills some bands with noise of its own, and WebM has its times in milliseconds.
    most, shifts = (0.003 if name[-3:] in ("m4a", "aac") else 1e-5), range(-16, 17) if "webm" in name else [0]
    most = 0.003 if "webm" in name else most

    def is_at(found, start):
        return min(distance(found[99:-99], whole[start + each + 99 :][: len(found) - 198]) for each in shifts) < most

    for start in (33 * RATE + 77, len(whole) - RATE - 1, len(whole) - RATE):
        assert len(crop := READER.read(clip, At(start))) == RATE
        assert is_at(crop, start)
    times = [(32, 35), (38, None), (39.5, 45), (50, 51)]
    rows = [Row("part", Segment(recording=path, start=start, end=end).copy, "") for start, end in times]
    (inner, last), faults = READER.scan(rows)
    assert is_at(READER.read(inner, At(RATE)), 33 * RATE)
    assert is_at(READER.read(last, At(last.samples - RATE)), 38 * RATE + last.samples - RATE)
    assert ["outside the recording, which lasts 40" in fault.reason for fault in faults] == [True, True]


def test_a_crop_of_three_hours_reads_and_holds_only_seconds(tmp_path, monkeypatch):
    header, size = by_libsndfile(np.zeros(0), 44_100, "WAV")[:44], 3 * 3600 * 44_100 * 2
    with (tmp_path / "long.wav").open("wb") as file:
        file.write(b"RIFF" + (size + 36).to_bytes(4, "little") + header[8:40] + size.to_bytes(4, "little"))
        file.truncate(size + 44)
    read, frames = soundfile.SoundFile.read, []

    def counting(*args, **options):
        frames.append(len(block := read(*args, **options)))
        assert sum(frames) < 10 * 44_100
        return block

    monkeypatch.setattr(soundfile.SoundFile, "read", counting)
    clip = Clip(Row.of_file(tmp_path / "long.wav"), 3 * 3600 * RATE, b"")
    for rng in (None, At(9000 * RATE)):
        frames.clear()
        tracemalloc.start()
        crop, (_, peak) = READER.read(clip, rng), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (len(crop), peak < 10e6) == (RATE, True)


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.6), (0.5, 0.4), (40, 20)])
def test_a_clip_that_changes_during_the_run_is_named(tmp_path, before, after):
    soundfile.write(tmp_path / "a.wav", sweep(before, RATE), RATE)
    (clip,), _ = READER.scan([Row.of_file(tmp_path / "a.wav")])
    soundfile.write(tmp_path / "a.wav", sweep(after, RATE), RATE)
    with pytest.raises(UserError, match=r"a\.wav changed during the run"):
        READER.read(clip, At(clip.samples - READER.samples(clip)))
