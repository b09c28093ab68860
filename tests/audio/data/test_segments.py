"""Parts of recordings, and arrays of either layout."""

import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from gaudi_audio.data.clips import ClipReader
from gaudi_audio.data.decoding import ClipError, decode
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Segment
from gaudi_core.data.splits import read_split
from tests.core.data.test_sources import LAYOUT
from tests.support import thorough

RATE = 8000
RAMP = np.arange(3 * RATE, dtype=np.float32) / 2**15
READER = ClipReader(RATE, normalizes=False, min_samples=400, max_samples=10 * RATE)


def scan(**flags):
    args = DataArguments(**{name: str(value) for name, value in flags.items()})
    return READER.scan(read_split("train", args, MediaReader(replace(LAYOUT, has_segments=True)), None, None).rows, 1)


@pytest.fixture
def table(tmp_path):
    soundfile.write(tmp_path / "talk.wav", RAMP, RATE, "FLOAT")

    def read(header, *lines):
        (tmp_path / "a.csv").write_text("\n".join([f"audio;label;{header}", *(f"talk.wav;a;{each}" for each in lines)]))
        return scan(train_file=tmp_path / "a.csv")

    return read


@pytest.mark.parametrize(
    ("header", "cells", "start", "end"),
    [
        ("offset;duration", "1.5;1", 1.5, 2.5),
        ("Start; End", "1,5;2,5", 1.5, 2.5),
        ("start;duration", "0:01.5;00:00:01,000", 1.5, 2.5),
        ("onset;offset", "1.5;2.5", 1.5, 2.5),
        ("start;end;duration", "1.5;2.5;1.01", 1.5, 2.5),
        ("offset", "1.5", 1.5, 3),
        ("offset;duration", ";1", 0, 1),
        ("offset;duration", ";", 0, 3),
        ("start;end", "2;3.01", 2, 3),
    ],
)
def test_the_columns_select_those_samples(table, capsys, header, cells, start, end):
    (clip,), _ = table(header, cells)
    np.testing.assert_array_equal(READER.read(clip), RAMP[round(start * RATE) : round(end * RATE)])
    assert ("An empty time means" in capsys.readouterr().err) == cells.startswith(";")


@pytest.mark.parametrize(("header", "cells"), [("duration", "2.99"), ("start_time;end", "1;2"), ("offset_ms", "500")])
def test_columns_that_select_nothing_are_named(table, capsys, header, cells):
    (clip,), _ = table(header, cells)
    assert clip.samples == len(RAMP)
    assert f"nothing is selected by '{header.partition(';')[0]}'" in capsys.readouterr().err


def test_bad_segments_are_named_with_their_line(table):
    expected = {
        "2;4;": "line 2 (talk.wav, 2 to 4 s): its segment lies outside the recording, which lasts 3 s; "
        "if the clips are cut already, add --no_segments",
        "3;;": "line 3 (talk.wav, from 3 s): its segment lies outside",
        "2;1;": "does not end after it starts (start 2, end 1)",
        "1;;0": "does not end after it starts",
        "-1;1;": "its start '-1' is not a time in seconds",
        "1;soon;": "its end 'soon' is not a time",
        "1,500;;": "its start '1,500' is not a time",
        "1;2;2": "contradict each other (start 1, end 2, duration 2)",
        "1;1.01;": "it lasts 10 ms",
    }
    clips, faults = table("start;end;duration", *expected)
    assert clips == []
    for fault, words in zip(faults, expected.values(), strict=True):
        assert words in ": ".join(fault)


def test_metadata_files_and_data_sets_have_segments_too(tmp_path):
    import datasets

    (folder := tmp_path / "folders" / "train").mkdir(parents=True)
    soundfile.write(folder / "talk.wav", RAMP, RATE, "FLOAT")
    times = [{"label": "a", "offset": offset, "duration": 1.0} for offset in (0.0, 1.0)]
    (folder / "metadata.jsonl").write_text("\n".join(json.dumps({"file_name": "talk.wav"} | each) for each in times))
    sources = [{"train_dir": folder}, {"dataset_name": folder.parent}]
    cells = {"bytes": (folder / "talk.wav").read_bytes()}, {"array": RAMP.tolist(), "sampling_rate": RATE}
    for number, cell in enumerate(cells):
        rows = datasets.Dataset.from_list([{"audio": cell | {"path": "talk.wav"}} | each for each in times])
        datasets.DatasetDict(train=rows).save_to_disk(tmp_path / str(number))
        sources.append({"dataset_name": tmp_path / str(number)})
    for source in sources:
        clips, _ = scan(**source)
        np.testing.assert_array_equal([READER.read(clip) for clip in clips], RAMP.reshape(3, -1)[:2])
        assert [clip.row.file for clip in clips] == ["talk.wav (0 to 1 s)", "talk.wav (1 to 2 s)"]
        assert clips[0].digest != clips[1].digest


def test_a_path_that_is_too_long_is_a_fault_of_its_row(tmp_path):
    (tmp_path / "a.csv").write_text(f"audio,label\n{'a' * 300}.wav,a\n")
    _, (fault,) = scan(train_file=tmp_path / "a.csv")
    assert "too long" in fault.reason


def test_only_the_part_is_decoded(table, monkeypatch):
    read, frames = soundfile.SoundFile.read, []

    def counting(*args, **options):
        frames.append(len(block := read(*args, **options)))
        return block

    monkeypatch.setattr(soundfile.SoundFile, "read", counting)
    READER.read(table("offset;duration", "2;0.5")[0][0])
    assert sum(frames) == 2 * RATE // 2  # at the scan and at the visit


@pytest.mark.parametrize(
    ("name", "subtype", "rate"),
    [
        ("a.flac", "PCM_16", 16_000),
        ("a.wav", "GSM610", 8_000),  # it cannot seek
        ("a.ogg", "VORBIS", 44_100),
        ("a.mp3", "MPEG_LAYER_III", 16_000),
        thorough("a.ogg", "OPUS", 48_000),
    ],
)
def test_a_part_of_a_compressed_file_equals_that_of_the_whole(tmp_path, name, subtype, rate):
    soundfile.write(tmp_path / name, np.random.default_rng(0).uniform(-0.3, 0.3, 8 * rate), rate, subtype)
    whole = decode(tmp_path / name, rate)
    for start in (0.01, 1.37, 4.2, 7.3, 7.6, 7.8, 7.9):
        part = decode(Segment(recording=tmp_path / name, start=start, end=start + 0.1), rate)
        np.testing.assert_allclose(part, whole[round(start * rate) :][: rate // 10], atol=1e-4)
    assert len(decode(Segment(recording=tmp_path / name, start=1, end=3), 4000)) == 8000


def test_an_array_may_have_its_channels_first_or_last():
    stereo = np.stack([RAMP, 3 * RAMP])
    for array in (stereo, stereo.T.tolist(), stereo.T[None], 2 * RAMP, 2 * RAMP[:, None], 2 * RAMP[None]):
        np.testing.assert_array_equal(decode({"array": array, "sampling_rate": RATE}, RATE), 2 * RAMP)
    assert len(decode({"array": [[], []], "sampling_rate": RATE}, RATE)) == 0
    for array, message in ((np.zeros((2, 2, 9)), "more axes"), ([[0, 0], [0]], "differ in length")):
        with pytest.raises(ClipError, match=message):
            decode({"array": array, "sampling_rate": RATE}, RATE)
