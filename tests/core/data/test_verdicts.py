"""The cache of the check: it saves work, and never passes what a check would refuse."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from gaudi_audio.data.clips import ClipReader
from gaudi_core.data import verdicts
from gaudi_core.data.rows import Row, Segment
from gaudi_vision.data import images
from tests.pictures import smooth_image

READER = ClipReader(16_000, normalizes=False, min_samples=400, max_samples=16_000)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "_SETTLED_SECONDS", 0)
    return tmp_path / "cache" / "gaudi-core" / "checked.sqlite"


@pytest.fixture
def decoded(monkeypatch):
    """Gives the number of clips and images that were decoded since it was last asked."""
    calls = []
    for owner in (ClipReader, images):
        monkeypatch.setattr(owner, "_measure", lambda *args, real=owner._measure: calls.append(1) or real(*args))
    return lambda: sum(calls.pop() for _ in range(len(calls)))


@pytest.fixture
def rows(tmp_path):
    for number in range(3):
        soundfile.write(tmp_path / f"{number}.wav", np.full(8000, number / 4), 16_000)
    media = [tmp_path / "0.wav", tmp_path / "1.wav", (tmp_path / "2.wav").read_bytes()]
    media += [Segment(recording=tmp_path / "2.wav", start=0, end=end) for end in (0.1, 0.2)]
    return [Row(str(number), lambda each=each: each, "") for number, each in enumerate(media)]


def test_a_second_check_decodes_nothing_and_finds_the_same(store, decoded, rows, tmp_path):
    first = READER.scan(rows, remembers=True)
    assert (decoded(), len({clip.digest for clip in first[0]})) == (5, 5)
    assert (READER.scan(rows), decoded()) == (first, 0)
    smooth_image(9, 9).save(tmp_path / "a.png")
    pictures = [Row.of_file(tmp_path / "a.png")]
    assert images.scan(pictures, remembers=True) == images.scan(pictures)
    assert decoded() == 1
    assert len(images.scan(rows[:3])[1]) == 3  # a good clip is no good image


def test_other_settings_are_noticed(store, decoded, rows, monkeypatch):
    READER.scan(rows, remembers=True)
    assert replace(READER, rate=8000).scan(rows)[0][0].samples == 4000
    assert [fault.row for fault in replace(READER, min_samples=2000).scan(rows)[1]] == ["3"]
    assert decoded() == 10
    monkeypatch.setattr("gaudi_audio.data.clips.decoder_version", lambda *_: "an upgrade")
    READER.scan(rows)
    assert decoded() == 5


def test_damage_is_found_although_size_and_time_are_the_same(store, rows, tmp_path):
    READER.scan(rows, remembers=True)
    status = (path := tmp_path / "1.wav").stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # until the clock ticks
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "2.wav").unlink()
    for _ in range(2):
        assert [fault.row for fault in READER.scan(rows, remembers=True)[1]] == ["1", "3", "4"]


def test_a_file_that_is_new_or_changes_under_the_check_is_not_kept(store, tmp_path, monkeypatch):
    (path := tmp_path / "a").write_bytes(b"a")
    with verdicts.Verdicts("", writes=True) as known:
        known.recall(lambda _: bytes(path.write_bytes(b"ab")), path)
        monkeypatch.setattr(verdicts, "_SETTLED_SECONDS", 60)
        known.recall(lambda _: b"good", path)
    assert not store.exists()


@pytest.mark.parametrize("damage", ["entries", "file"])
def test_a_damaged_cache_is_not_believed_and_is_mended(store, decoded, rows, damage):
    first = READER.scan(rows, remembers=True)
    if damage == "file":
        store.write_bytes(b"nonsense" * 999)
    else:
        with closing(sqlite3.connect(store)) as database, database:
            database.execute("UPDATE passed SET value = (SELECT value FROM passed WHERE rowid = 1)")
    assert READER.scan(rows, remembers=True) == first
    decoded()
    assert (READER.scan(rows), decoded()) == (first, 0)


def test_a_cache_that_cannot_be_written_is_announced_once(store, rows, capsys):
    store.parent.parent.write_text("in the way")
    assert READER.scan(rows, remembers=True) == READER.scan(rows, remembers=True) == READER.scan(rows)
    assert capsys.readouterr().err.count("cannot be kept in") == 1


def test_checks_at_the_same_time_all_add_theirs_and_the_oldest_go(store, monkeypatch):
    def check(numbers, result=bytes):
        with verdicts.Verdicts("", writes=True) as known:
            return [known.recall(result, b"%d" % each) for each in numbers]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [range(start, start + 200) for start in range(0, 400, 100)]))
    assert check(range(500), None) == [b"%d" % each for each in range(500)]
    monkeypatch.setattr(verdicts, "_MOST_ENTRIES", 10)
    check(range(500, 510))
    assert check([0, 509], lambda _: b"anew") == [b"anew", b"509"]


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["classify", "asr", "whisper", "classify_images"])
def test_a_recipe_skips_the_check_in_its_second_run_and_a_dry_run_keeps_nothing(store, decoded, request, recipe):
    run = request.getfixturevalue(recipe)
    run("--do_train", "--dry_run")
    assert decoded() > 0
    assert not store.exists()
    run("--do_train", "--max_steps=1")
    decoded()
    run("--do_train", "--max_steps=1", out="second")
    assert decoded() == 0
