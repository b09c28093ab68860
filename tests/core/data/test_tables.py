"""From bytes to cells, whole and streamed."""

import gzip
import json
import tracemalloc
from collections import deque

import pyarrow
import pyarrow.parquet
import pytest

from gaudi_core import UserError
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data import splits
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout

READER = MediaReader(
    Layout("clip", frozenset([".wav"]), Column(("audio",), ""), Column(("text",), ""), has_segments=True)
)
SPOKEN = {
    "cp1252": ["¿Dónde está el niño?", "Où est la crème brûlée?", "Grüße aus München"],
    "cp1251": ["привет мир как дела", "сегодня хорошая погода"],
    "cp932": ["こんにちは世界", "今日はいい天気ですね"],
    "utf-16-be": ["привет мир"],
}


def read(path, how="read_split", **flags):
    found = getattr(splits, how)("train", DataArguments(train_file=str(path), **flags), READER, None, None)
    return getattr(found, "rows", found)


def write(path, texts, encoding="utf-8"):
    path.write_bytes(
        "".join(["audio,text\n", *(f"{at}.wav,{text}\n" for at, text in enumerate(texts))]).encode(encoding)
    )
    return path


@pytest.mark.parametrize("encoding", SPOKEN)
@pytest.mark.parametrize("plain_rows", [0, 4000])
def test_any_encoding_but_utf_8_is_found_and_announced_once(tmp_path, capsys, encoding, plain_rows):
    texts = ["the first rows say nothing"] * plain_rows + SPOKEN[encoding] * 3
    assert [row.target for row in read(write(tmp_path / "a.csv", texts, encoding))] == texts
    assert capsys.readouterr().err.count("is not UTF-8, and is read as") == 1
    assert [row.target for row in read(write(tmp_path / "a.csv", texts))] == texts
    assert not capsys.readouterr().err


@pytest.mark.parametrize("text", ["it\u2019s a nice day today", "it is 10° outside", "São Paulo", "über"])
@pytest.mark.parametrize("rows", [1, 30])
def test_windows_1252_wins_a_tie(tmp_path, capsys, text, rows):
    assert [row.target for row in read(write(tmp_path / "a.csv", [text] * rows, "cp1252"))] == [text] * rows
    assert "is read as cp1252" in capsys.readouterr().err


def test_the_flag_names_the_encoding(tmp_path):
    path = write(tmp_path / "a.csv", ["żółć"], "cp1250")
    assert read(path, encoding="cp1250")[0].target == "żółć"
    with pytest.raises(UserError, match="line 2: the text is not utf-8"):
        read(path, encoding="utf-8")
    with pytest.raises(UserError, match="--encoding polish is not known"):
        read(path, encoding="polish")


def test_a_damaged_line_of_utf_8_is_named(tmp_path):
    (tmp_path / "a.csv").write_bytes("audio,text\na,é\nb,c\n".encode() + b"d,\xe9\n")
    with pytest.raises(UserError, match="line 4: the text is not UTF-8"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("cell", ["x" * 256, "é" * 128, "a/" * 3000, "a\0.wav"], ids=["256", "wide", "deep", "NUL"])
def test_a_cell_that_cannot_be_a_path_is_a_fault(tmp_path, cell):
    (tmp_path / "a.json").write_text(json.dumps([{"audio": each, "text": "a"} for each in (cell, "d/" * 150 + "a")]))
    bad, good = read(tmp_path / "a.json")
    assert ("too long" in bad.fault, len(bad.file) < 50, good.fault) == (True, True, None)


def write_rows(path, count):
    rows = [
        {"audio": f"{at}.wav", "text": f'é "{at}"\n' + "word " * 20, "start": at, "end": at + 0.5}
        for at in range(count)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        import pandas

        pandas.DataFrame(rows).to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    else:
        parts = [json.dumps(each, ensure_ascii=False, indent=1 if "pretty" in path.name else None) for each in rows]
        text = f"[{', '.join(parts)}]" if "array" in path.name else "\r\n".join(parts)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


FORMS = ["a.csv", "a.tsv", "a.jsonl", "a.jsonl.gz", "array.json", "pretty.json", "a.parquet"]


@pytest.mark.parametrize("name", FORMS)
def test_a_stream_gives_the_same_rows_each_time(tmp_path, name):
    def seen(rows):
        return [(row.name, row.target, row.fault, row.part) for row in rows]

    whole, stream = read(write_rows(tmp_path / name, 1100)), read(tmp_path / name, "stream_split")
    assert seen(stream) == seen(stream) == seen(whole)
    assert [row.target.split()[1] for row in whole] == [f'"{at}"' for at in range(1100)]
    assert deque(stream, 1)[0].load() == {"recording": tmp_path / "1099.wav", "start": 1099, "end": 1099.5}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["a.csv", "array.json"])
def test_a_stream_holds_no_more_of_a_longer_file(tmp_path, name):
    def peak(count):
        stream = read(write_rows(tmp_path / name, count), "stream_split")
        tracemalloc.start()
        deque(stream, 0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20_000) < 1.1 * peak(10_000)
