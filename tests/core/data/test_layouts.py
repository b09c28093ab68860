"""The layouts that `datasets` documents: in a folder, on a stand-in for the Hub, streamed, and offline."""

import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from datasets.utils.file_utils import xopen

from gaudi_core import UserError
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data import splits
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout
from tests import hubs

READER = MediaReader(
    Layout(
        "file", frozenset([".wav", ".m4a", ".png"]), Column(("audio", "file_name", "path"), ""), Column(("label",), "")
    )
)
# A file's content is its name.
ROWS = {"train": [("a", "cat"), ("b", "dog"), ("c", "dog")], "test": [("d", "cat"), ("e", "dog")]}


def table(rows, header="file_name,label\n", line="{}.wav,{}\n"):
    return header + "".join(line.format(*row) for row in rows)


def lines(rows):
    return "".join(json.dumps({"path": f"{name}.wav", "label": label}) + "\n" for name, label in rows)


def clips(pattern):
    return {pattern.format(split=split, label=label, name=name): name for split in ROWS for name, label in ROWS[split]}


def each_split(pattern, content):
    return {pattern.format(split): content(rows) for split, rows in ROWS.items()}


def readme(pattern, features=None, **options):
    files = [{"split": split, "path": pattern.format(split).split()} for split in ROWS]
    card = {"configs": [{"config_name": "default", "data_files": files} | options]}
    return {
        "README.md": f"---\n{json.dumps(card | ({'dataset_info': {'features': features}} if features else {}))}\n---\n"
    }


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def shard(rows):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, label in rows:
            for extension, text in (("wav", name), ("json", json.dumps({"label": label}))):
                member = tarfile.TarInfo(f"{name}.{extension}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def parquet(rows):
    features = datasets.Features({"audio": datasets.Audio(), "label": datasets.ClassLabel(names=["dog", "cat"])})
    cells = [{"audio": {"bytes": name.encode(), "path": None}, "label": int(label == "cat")} for name, label in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells, features.arrow_schema), content := io.BytesIO())
    return content.getvalue()


SHARED = table([(f"{split}/{name}", label) for split in ROWS for name, label in ROWS[split]])
CLASSES = [{"name": "path", "dtype": "string"}, {"name": "label", "dtype": {"class_label": {"names": ["dog", "cat"]}}}]
LAYOUTS = {
    "class-folders": clips("{split}/{label}/{name}.wav"),
    "images": clips("data/{split}/{label}/{name}.png"),
    "splits-in-names": clips("{label}/{split}-{name}.wav"),
    "splits-in-classes": clips("{label}/{split}/{name}.wav")
    | {
        f"{label}/{split}/metadata.csv": table(r for r in ROWS[split] if r[1] == label)
        for split in ROWS
        for label in ("cat", "dog")
    },
    "metadata": clips("{split}/{name}.wav") | each_split("{}/metadata.csv", table),
    "metadata-in-each-folder": clips("{split}/by-{name}/{name}.wav")
    | {f"{split}/by-{row[0]}/metadata.csv": table([row]) for split in ROWS for row in ROWS[split]},
    "root-metadata": clips("{split}/{name}.wav") | {"metadata.csv": SHARED},
    "listed-root-metadata": clips("{split}/{name}.wav") | {"metadata.csv": SHARED} | readme("{}/* metadata.csv"),
    "zip-of-classes": each_split(
        "{}.zip", lambda rows: zipped({f"x/{label}/{name}.wav": name for name, label in rows})
    ),
    "zip-with-metadata": each_split(
        "{}.zip", lambda rows: zipped({f"{name}.wav": name for name, _ in rows} | {"metadata.csv": table(rows)})
    ),
    "webdataset": each_split("{}/0.tar", shard),
    "parquet": each_split("data/{}-00000-of-00001.parquet", parquet),
    "common-voice": clips("clips/{name}.wav")
    | each_split("{}.tsv", lambda rows: table(rows, "path\tlabel\n", "{}.wav\t{}\n"))
    | {"validated.tsv": "path\tlabel\n"},
    "jsonl-gz": clips("{name}.wav") | each_split("{}.jsonl.gz", lambda rows: gzip.compress(lines(rows).encode())),
    "csv-options": clips("{name}.wav")
    | each_split("{}.csv", lambda rows: table(rows, "# by hand\n", "'{}.wav':{}\n"))
    | readme("{}.csv", sep=":", column_names=["path", "label"], comment="#", quotechar="'"),
    "json-field": clips("{name}.wav")
    | each_split("{}.json", lambda rows: f'{{"version": 1, "data": [{",".join(lines(rows).splitlines())}]}}')
    | readme("{}.json", field="data"),
    "declared-classes": clips("{name}.wav")
    | each_split("{}.csv", lambda rows: table([(name, int(label == "cat")) for name, label in rows], "path,label\n"))
    | readme("{}.csv", CLASSES),
    "drop-metadata": clips("{split}/{label}/{name}.wav")
    | each_split("{}/metadata.csv", lambda rows: table((f"{label}/{name}", "wrong") for name, label in rows))
    | readme("{}/**", drop_metadata=True),
    "metadata-filenames": clips("{split}/{name}.wav")
    | each_split("{}/about.csv", table)
    | readme("{}/*", metadata_filenames=["about.csv"]),
    "parquet-filters": each_split("{}.parquet", parquet) | readme("{}.parquet", filters=[["label", "==", 0]]),
}
# Here `datasets` has no labels to compare with. It leaves metadata at the root unread or, where it is listed, gives
# each split all rows; it fails on class folders in an archive; and beside dropped metadata it takes no labels.
BEYOND_DATASETS = ("root-metadata", "listed-root-metadata", "zip-of-classes", "drop-metadata")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def ours(name, split="train", read=splits.read_split, **flags):
    found = read("train", DataArguments(dataset_name=str(name), train_split_name=split, **flags), READER, None, None)
    media = [(row.fault or row.load(), row.target) for row in getattr(found, "rows", found)]
    return [((each.read_bytes() if isinstance(each, Path) else each).decode(), label) for each, label in media]


def theirs(name, monkeypatch):
    """Without the codecs, which only `datasets` needs: a path or bytes are stored as they are."""
    for feature in (datasets.Audio, datasets.Image):
        monkeypatch.setattr(
            feature, "encode_example", lambda _, x: {"path": x, "bytes": None} if isinstance(x, str) else x
        )

    def row(cells, features):
        media = next(cells[key] for key in ("audio", "image", "wav", "path") if key in cells)
        if isinstance(media, str):
            content = media.removesuffix(".wav").encode()
        elif not (content := media["bytes"]):
            with xopen(media["path"], "rb") as file:
                content = file.read()
        label = cells.get("json", cells)["label"]
        return content.decode(), features["label"].int2str(label) if isinstance(label, int) else label

    return {
        split: sorted(row(cells, each.features) for cells in each.with_format("arrow")[:].to_pylist())
        for split, each in datasets.load_dataset(str(name)).items()
    }


def expected(layout):
    return {split: [row for row in ROWS[split] if layout != "parquet-filters" or row[1] == "dog"] for split in ROWS}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hubs.serving(tmp_path / "served", tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_the_rows_that_datasets_gives(tmp_path, monkeypatch, layout):
    write(tmp_path, LAYOUTS[layout])
    assert {split: ours(tmp_path, split) for split in ROWS} == expected(layout)
    assert ours(tmp_path, "train", splits.stream_split) == expected(layout)["train"]
    assert layout in BEYOND_DATASETS or theirs(tmp_path, monkeypatch) == expected(layout)


_ALWAYS = ("metadata-in-each-folder", "zip-of-classes", "webdataset", "parquet", "jsonl-gz")


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=[pytest.mark.thorough] * (n not in _ALWAYS)) for n in LAYOUTS]
)
def test_the_hub_gives_them_streamed_downloaded_and_offline(hub, tmp_path, monkeypatch, layout):
    write(hub.folder / layout, LAYOUTS[layout])
    name, rows = f"owner/{layout}", expected(layout)
    assert ours(name, "train", splits.stream_split) == rows["train"]
    assert {each.name for each in (tmp_path / "cache").glob("hub/*/snapshots/*/*")} <= {"README.md"}
    assert {split: ours(name, split) for split in ROWS} == rows
    hub.go_offline()
    assert {split: ours(name, split) for split in ROWS} == rows
    assert ours(name, "test", splits.stream_split) == rows["test"]
    hub.go_offline(False)
    assert layout in BEYOND_DATASETS or theirs(name, monkeypatch) == rows


def test_an_id_without_an_owner_and_a_split_that_was_never_fetched(hub, capsys):
    write(hub.folder / "old", LAYOUTS["parquet"])
    assert ours("old") == ROWS["train"]
    assert not [name for name in hub.fetched if "test" in name]
    hub.go_offline()
    assert ours("old") == ROWS["train"]
    assert "what the cache has" in capsys.readouterr().err
    with pytest.raises(UserError, match="Cannot load the data set old"):
        ours("old", "test")


def test_what_datasets_or_the_hubs_client_cached_is_read_offline(hub):
    import huggingface_hub

    for layout in ("parquet", "metadata"):
        write(hub.folder / layout, LAYOUTS[layout])
    datasets.load_dataset("owner/parquet")
    huggingface_hub.snapshot_download("owner/metadata", repo_type="dataset")
    hub.go_offline()
    assert ours("owner/parquet", "test") == ours("owner/metadata", "test") == ROWS["test"]


def test_asking_for_the_splits_downloads_no_data(hub):
    write(hub.folder / "sounds", LAYOUTS["metadata"])
    assert not splits.has_evaluation_data(DataArguments(dataset_name="owner/sounds"), READER, None, None)
    assert not hub.fetched


@pytest.mark.parametrize("read", [splits.read_split, splits.stream_split])
@pytest.mark.parametrize("inner", ["", "train"])
def test_a_single_saved_data_set_is_the_training_split(tmp_path, read, inner):
    rows = [{"audio": name.encode(), "label": label} for name, label in ROWS["train"]]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / inner, num_shards=2)
    assert ours(tmp_path, "train", read) == ROWS["train"]
    assert ours(tmp_path, "train[1:2]+train[-1:]+train[:34%]", read) == [ROWS["train"][at] for at in (1, 2, 0)]


@pytest.mark.parametrize(("builder", "layout"), [("imagefolder", "images"), ("audiofolder", "metadata")])
def test_a_builders_name_reads_the_dataset_dir(tmp_path, builder, layout):
    assert ours(builder, "test", dataset_dir=str(write(tmp_path, LAYOUTS[layout]))) == ROWS["test"]
    assert not splits.has_evaluation_data(DataArguments(dataset_name=builder), READER, None, None)
    with pytest.raises(UserError, match="--dataset_dir"):
        ours(builder)


@pytest.mark.parametrize(
    "files",
    [
        {"train/a.wav": "a", "train/metadata.csv": table([("a", "None")])},
        {"a.wav": "a", "train.csv.gz": gzip.compress(table([("a", "None")]).encode())},
        {"a.wav": "a", "train.csv": "a.wav,None\n", "test.csv": "x,y"} | readme("{}.csv", names=["path", "label"]),
        {"train.tar": shard([("a", "None")])},
    ],
)
def test_none_is_a_word_in_every_layout(tmp_path, files):
    assert ours(write(tmp_path, files)) == [("a", "None")]


def test_a_format_that_datasets_does_not_know_is_read(tmp_path):
    assert ours(write(tmp_path / "a", clips("{split}/{label}/{name}.m4a")), "test") == ROWS["test"]
    files = {"train/a.wav": "a", "train/b.m4a": "b", "train/metadata.csv": "file_name,label\na.wav,x\nb.m4a,y\n"}
    assert ours(write(tmp_path / "b", files)) == [("a", "x"), ("b", "y")]


def test_a_train_dir_with_metadata_in_each_folder_takes_its_labels(tmp_path):
    write(tmp_path, LAYOUTS["metadata-in-each-folder"])
    assert ours("", train_dir=str(tmp_path / "train")) == ROWS["train"]


def test_metadata_without_labels_leaves_them_to_the_class_folders(tmp_path, capsys):
    write(tmp_path, LAYOUTS["class-folders"] | {"train/cat/metadata.csv": "file_name,caption\na.wav,x\n"})
    assert ours(tmp_path) == ours("", train_dir=str(tmp_path / "train")) == ROWS["train"]
    assert "the folders' names are the classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names", ["Train Test", "training testing", "valid", "Train valid extra", "seg_train seg_test", "TrainSet ValSet"]
)
def test_folders_named_like_splits_are_a_question_whose_answer_works(tmp_path, names):
    write(tmp_path, {f"{split}/{label}/{name}.wav": name for split in names.split() for name, label in ROWS["train"]})
    with pytest.raises(UserError, match="holds splits") as error:
        ours("", train_dir=str(tmp_path))
    advised = str(error.value).split("--train_dir ")[1].split()[0].rstrip(".")
    assert (Path(advised).name, ours("", train_dir=advised)) == (names.split()[0], ROWS["train"])


@pytest.mark.parametrize(
    "files",
    [
        {"cat.zip": zipped({"a.wav": "a"}), "dog.zip": zipped({"b.wav": "b", "c.wav": "c"})},
        {"cat/a.wav": "a", "dog/b.wav": "b", "more.zip": zipped({"dog/c.wav": "c"})},
        {"1.zip": zipped({"cat/a.wav": "a", "dog/b.wav": "b"}), "2.zip": zipped({"dog/late/c.wav": "c"})},
    ],
)
def test_an_archives_name_is_no_label(tmp_path, capsys, files):
    write(tmp_path / "train", files)
    assert ours(tmp_path) == ROWS["train"]
    assert not capsys.readouterr().err


def test_splits_in_an_archive_are_not_advised_as_folders(tmp_path):
    with pytest.raises(UserError, match="plain folders on this machine, and name each, as in --train_dir train "):
        ours(write(tmp_path, {"data.zip": zipped(LAYOUTS["class-folders"])}))


def test_no_row_of_metadata_is_dropped_in_silence(tmp_path, capsys):
    borrowing = LAYOUTS["metadata"] | {"train/metadata.csv": table([*ROWS["train"], ("../test/d", "cat")])}
    assert ours(write(tmp_path / "a", borrowing)) == [*ROWS["train"], ("d", "cat")]
    assert ours(write(tmp_path / "b", LAYOUTS["root-metadata"])) == ROWS["train"]
    assert not capsys.readouterr().err
    assert ours(write(tmp_path / "b", {"metadata.csv": f"{SHARED}trian/f.wav,cat\n"})) == ROWS["train"]
    assert "has rows whose files lie in no split's folder" in capsys.readouterr().err


def test_splits_that_datasets_does_not_know_are_not_mixed(tmp_path):
    with pytest.raises(UserError, match="holds splits"):
        ours(write(tmp_path, {f"{split}/{label}/1.wav": "a" for split in ("Train", "Test") for label in "ab"}))


@pytest.mark.parametrize("names", ["car train", "valid invalid", "test_positive test_negative", "go train test"])
def test_a_class_may_be_named_like_a_split(tmp_path, names):
    write(tmp_path, {f"{name}/1.wav": "a" for name in names.split()})
    assert ours("", train_dir=str(tmp_path)) == [("a", name) for name in sorted(names.split())]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.zip": "PK"}, "Cannot load"),
        ({"train.tar": "no tar"}, "Cannot load"),
        ({"train.jsonl.gz": gzip.compress(b"{}\n" * 99)[:-9]}, "Cannot read .*train.jsonl.gz"),
        ({"train.csv": "a", "README.md": "---\nconfigs: [\n---\n"}, "Cannot load"),
        (clips("{split}/{name}.wav"), "no class folders"),
        (LAYOUTS["class-folders"] | readme("{}/**", drop_labels=True), "drop_labels"),
        (LAYOUTS["json-field"] | readme("{}.json", field="rows"), "no rows under 'rows'"),
    ],
)
def test_a_bad_data_set_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        ours(write(tmp_path, files))
