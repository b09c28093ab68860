import csv
import io
import json
import unicodedata
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_core import UserError
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data.labels import class_names
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Row, Split
from gaudi_core.data.splits import read_split, sample
from gaudi_core.data.tables import read_table

LAYOUT = Layout(
    "audio file",
    frozenset([".wav"]),
    Column(("audio", "file_name"), "--audio_column_name"),
    Column(("label",), "--label_column_name"),
)
EXPECTED = [("clips/a.wav", "None"), ("clips/é b.wav", "007")]
CSV = "audio,label\nclips/a.wav,None\nclips/é b.wav,007\n"
OBJECTS = [{"audio": path, "label": label} for path, label in EXPECTED]


def read(**flags):
    args = DataArguments(**{name: str(value) for name, value in flags.items()})
    return read_split("train", args, MediaReader(LAYOUT), None, None)


def found(split, folder):
    return [(row.fault or str(row.load().relative_to(folder)), row.target) for row in split.rows]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def write_parquet(path, rows):
    import datasets

    features = datasets.Features({"audio": datasets.Audio(), "label": datasets.ClassLabel(names=["yes", "no"])})
    cells = [{"audio": {"bytes": content, "path": "x.wav"}, "label": label} for content, label in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells, features.arrow_schema), path)


TABLES = {
    "plain.csv": CSV.encode(),
    "tabs.tsv": CSV.replace(",", "\t").encode(),
    "semicolons.CSV": CSV.replace(",", ";").encode(),
    "sep-line.csv": ("sep=;\n" + CSV.replace(",", ";")).encode(),
    "bom-crlf.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr.csv": CSV.replace("\n", "\r").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "windows.csv": CSV.replace("/", "\\").encode("cp1252"),
    "utf16-tabs.txt": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "decomposed.csv": unicodedata.normalize("NFD", CSV).encode(),
    "title.csv": ("Clips, with label, by hand\n\n" + CSV.replace("None\n", "None\n,\n\n")).encode(),
    "header.csv": CSV.replace("audio,label", " Audio , LABEL ").replace(",N", ", N").encode(),
    "array.json": json.dumps(OBJECTS, indent=1).encode(),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
    "lines.json": "\r\n".join(map(json.dumps, OBJECTS)).encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_form_of_a_table_gives_the_same_rows(tmp_path, name):
    touch(tmp_path, *(path for path, _ in EXPECTED))
    (tmp_path / name).write_bytes(TABLES[name])
    assert found(read(train_file=tmp_path / name), tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"sound;label\na.wav;x", "no column 'audio'.*'sound', 'label'.*--audio_column_name"),
        ("a.csv", b"audio,label,Label\na.wav,x,y", "several columns named 'label'"),
        ("a.csv", b'audio,label\na.wav,"x\nb.wav,y\n', "line 2: a quotation mark is never closed"),
        ("a.csv", b"audio,label\n", "has no rows"),
        ("a.csv", b"", "is empty"),
        ("a.csv", "audio,label\né.wav,".encode() + b"\xe9", "Save it as UTF-8"),
        ("a.json", b'[{"audio": "a", "label": 1},\n{"audio": }]', "line 2: not valid JSON"),
        ("a.json", b"[" + b"1" * 5000 + b"]", "not valid JSON"),
        ("a.json", b"[" * 200_000, "nested too deeply"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.xlsx", b"PK", "Save it as one of .csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(train_file=tmp_path / name)


def test_invisible_differences_make_no_new_class(tmp_path):
    labels = ["a é", "a\xa0é", " a  e\u0301\0", "b", 1.0, 1]
    (tmp_path / "a.json").write_text(json.dumps([{"audio": "a.wav", "label": label} for label in labels]))
    assert class_names(read(train_file=tmp_path / "a.json")) == ["1", "a é", "b"]


def test_faulty_rows_carry_their_line(tmp_path):
    (tmp_path / "a.csv").write_text("audio,label\na.wav,x\n\n,y\nb,c.wav,z\n")
    good, unnamed, overlong = read(train_file=tmp_path / "a.csv").rows
    assert good.fault is None
    assert (unnamed.name, unnamed.fault) == (f"{tmp_path / 'a.csv'}, line 4", "it names no audio file")
    assert "more cells than the header" in overlong.fault


def test_class_folders_ignore_system_files_and_survive_a_link_loop(tmp_path):
    touch(tmp_path, "b/deep/1.WAV", "a/2.wav", "a/._2.wav", "a/Thumbs.db", "__MACOSX/a/2.wav", ".DS_Store", "notes.md")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert found(read(train_dir=tmp_path), tmp_path) == [("a/2.wav", "a"), ("b/deep/1.WAV", "b")]


def test_a_metadata_file_wins_over_folder_names(tmp_path):
    touch(tmp_path, *(path for path, _ in EXPECTED))
    (tmp_path / "metadata.csv").write_text(CSV.replace("audio", "file_name"))
    assert found(read(train_dir=tmp_path), tmp_path) == EXPECTED


def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path):
    touch(tmp_path, "train/a/1.wav", "test/a/1.wav")
    with pytest.raises(UserError, match="holds splits"):
        read(train_dir=tmp_path)


def test_parquet_keeps_its_class_order_and_embedded_media(tmp_path):
    write_parquet(tmp_path / "a.parquet", [(b"one", 1), (b"two", 0), (b"three", -1)])
    split = read(train_file=tmp_path / "a.parquet")
    assert [(row.load(), row.target) for row in split.rows] == [(b"one", "no"), (b"two", "yes"), (b"three", "")]
    assert class_names(split) == ["yes", "no"]


def test_a_named_data_set_takes_split_expressions(tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", [(b"%d" % number, 0) for number in range(4)])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [(b"test", 1)])
    split = read(dataset_name=tmp_path, train_split_name="train[50%:]+test")
    assert [row.load() for row in split.rows] == [b"2", b"3", b"test"]
    with pytest.raises(UserError, match=r"no split 'validation'. Its splits are train, test.*--train_split_name"):
        read(dataset_name=tmp_path, train_split_name="validation")


def test_a_named_data_set_takes_a_configuration(tmp_path):
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}/*"}]} for name in ("a", "b")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    write_parquet(tmp_path / "a/0.parquet", [(b"a", 0)])
    write_parquet(tmp_path / "b/0.parquet", [(b"b", 0)])
    assert [row.load() for row in read(dataset_name=tmp_path, dataset_config_name="b").rows] == [b"b"]
    with pytest.raises(UserError, match="--dataset_config_name"):
        read(dataset_name=tmp_path, dataset_config_name="c")


def test_a_named_data_set_may_be_class_folders_or_tables(sounds, tmp_path):
    assert found(read(dataset_name=sounds), sounds) == found(read(train_dir=sounds / "train"), sounds)
    (tmp_path / "train.csv").write_text(CSV)
    assert found(read(dataset_name=tmp_path), tmp_path) == EXPECTED


def test_a_named_data_set_may_be_saved_to_disk(tmp_path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_list(OBJECTS)).save_to_disk(tmp_path)
    assert found(read(dataset_name=tmp_path), tmp_path) == EXPECTED


def test_a_missing_data_set_is_named():
    with pytest.raises(UserError, match="Cannot load the data set no/such"):
        read(dataset_name="no/such")


def test_whole_number_labels_sort_by_value_and_sampling_never_overruns():
    split = Split([Row.of_file(Path("a"), label) for label in ("10", "9", "1")])
    assert class_names(split) == ["1", "9", "10"]
    assert [len(sample(split, most, seed=0).rows) for most in (2, 99)] == [2, 3]


def test_splits_that_share_their_class_folders_keep_their_own_files(tmp_path, capsys):
    files = [{"split": split, "path": f"*/{split}-*"} for split in ("train", "test")]
    (tmp_path / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'a', 'data_files': files}])}\n---\n"
    )
    touch(tmp_path, *(f"{label}/{split}-1.wav" for label in "ab" for split in ("train", "test", "spare")))
    for split in ("train", "test"):
        expected = [(f"{label}/{split}-1.wav", label) for label in "ab"]
        assert found(read(dataset_name=tmp_path, train_split_name=split), tmp_path) == expected
    assert "spare-1.wav" in capsys.readouterr().err


@pytest.mark.parametrize(
    "labels", [['"No" he said', "y"], ['"It began', 'and ended"'], ['"open', "y"], ['5" disk', "y"]]
)
def test_quotation_marks_in_a_tsv_that_enclose_no_cell_are_text(tmp_path, labels):
    (tmp_path / "a.tsv").write_text("audio\tlabel\n" + "".join(f"a.wav\t{label}\n" for label in labels))
    assert [(row.target, row.fault) for row in read(train_file=tmp_path / "a.tsv").rows] == [(x, None) for x in labels]


def test_a_partly_quoted_cell_of_a_csv_is_a_fault(tmp_path):
    (tmp_path / "a.csv").write_text('audio,label\n"a.wav" , "x, ""y"""\nb.wav,"No" he said\n')
    good, bad = read(train_file=tmp_path / "a.csv").rows
    assert (good.target, good.fault) == ('x, "y"', None)
    assert "encloses only part of a cell" in bad.fault


def test_every_broken_json_line_is_a_fault_of_its_own(tmp_path):
    good = json.dumps(OBJECTS[0])
    (tmp_path / "a.jsonl").write_text("\n".join([good[:-3], good, "", good[:9], "7", good]))
    faults = [(row.name[-6:], row.fault[:14]) for row in read(train_file=tmp_path / "a.jsonl").rows if row.fault]
    assert faults == [("line 1", "not valid JSON"), ("line 4", "not valid JSON"), ("line 5", "it is not a JS")]


def test_names_with_spaces_and_accents_and_linked_folders_are_read(tmp_path):
    touch(tmp_path, "all/thé vert/à b.Wav", "elsewhere/1.wav")
    (tmp_path / "all" / "linked").symlink_to(tmp_path / "elsewhere")
    assert found(read(train_dir=tmp_path / "all"), tmp_path / "all") == [
        ("linked/1.wav", "linked"),
        ("thé vert/à b.Wav", "thé vert"),
    ]


CELLS = st.one_of(st.sampled_from(["None", "NA", "null", "007", "1e3"]), st.text("aé€ ,;|\"'\\\n=", max_size=8))


@given(
    rows=st.lists(st.tuples(CELLS.map("x{}".format), CELLS), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from(["", "sep={}\n", "A title\n\n"]),
)
def test_any_table_reads_back_as_it_was_written(tmp_path_factory, rows, delimiter, encoding, ending, quoting, above):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "property.csv"
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([("audio", "label"), *rows])
    path.write_bytes((above.format(delimiter) + text.getvalue()).replace("\n", ending).encode(encoding))
    named = encoding if encoding == "cp1252" else None  # a few random signs are no language that could be told
    table = read_table(path, lambda cells: "label" in cells, keep_spaces=True, encoding=named)
    assert [(tuple(record.values.values()), record.fault) for record in table.records] == [(row, None) for row in rows]
