"""`--dataset_name`: the rows of a data set's splits."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import pyarrow

from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data.files import extension, is_remote
from gaudi_core.data.folders import open_listed
from gaudi_core.data.hub import Contents, resolve
from gaudi_core.data.rows import Sheet, Source, Split
from gaudi_core.data.sheets import BUILDERS, PART_ROWS, Sheets
from gaudi_core.data.tables import DELIMITED, JSON

# datasets needs torchcodec to build media folders, and reads "None" in a CSV as a missing value.
_FOLDERS = ("audiofolder", "imagefolder")
_TABLES = {"csv": DELIMITED, "json": JSON, "text": (".txt", ".text")}
# Other names of an option, and those that only tune the speed of `datasets`.
_IDLE = ("delimiter", "column_names", "chunksize", "block_size", "use_threads", "memory_map", "batch_size")
_TYPING = ("true_values", "false_values", "thousands", "decimal", "float_precision", "date_format", "encoding_errors")
_SHARD_FIELDS = {"cls": "label", "txt": "text"}
_SHARD_ROWS = 100  # each holds its media


class NamedDataset:
    """`datasets` finds the files, splits and options. The cells are read as those of any table."""

    def __init__(self, args: DataArguments, sheets: Sheets, token: str | None) -> None:
        self._args, self._sheets, self._token = args, sheets, token
        self._name = str(args.dataset_name)
        with self._explaining("the network"):
            self._contents = resolve(args, sheets.cache_dir, token, sheets.reader.layout is not None)

    def split_names(self) -> list[str]:
        return list(self._contents.splits if isinstance(self._contents, Contents) else self._contents)

    def open(self, expression: str, flag: str) -> Source:
        """A split expression such as `train[:10%]+validation`. `flag` is where the user typed it."""
        names, available = _names(expression), self.split_names()
        if missing := [name for name in names if name not in available]:
            raise UserError(
                f"{self._name} has no split {missing[0]!r}. Its splits are {listing(available)}. Name one with {flag}."
            )
        with self._explaining(flag):
            instruction = datasets.ReadInstruction.from_spec(expression)
            sources = {name: self._open_split(name) for name in dict.fromkeys(names)}
            sizes = dict.fromkeys(names, sys.maxsize)
            if not self._sheets.streams:
                sources = {name: Source(partial(list, [source.read()])) for name, source in sources.items()}
            if re.search(r"%|[\[:]\s*-", expression):
                if self._sheets.streams and isinstance(self._contents, Contents) and is_remote(self._contents.root):
                    raise UserError(
                        f"{flag} {expression} needs the number of rows, which a stream from the Hub does not have. "
                        f"Count from the start, as in {names[0]}[:5000]."
                    )
                sizes = {name: sum(len(part.rows) for part in source.parts()) for name, source in sources.items()}
            slices = instruction.to_absolute(sizes)

        def parts() -> Iterator[Split]:
            with self._explaining(flag):
                for each in slices:
                    yield from _slice(sources[each.splitname], each.from_, each.to)

        return Source(parts, sources[names[0]].folder_names if expression.strip() in available else None)

    @contextmanager
    def _explaining(self, suspect: str) -> Iterator[None]:
        datasets.disable_progress_bars()
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # YAML, tar, Arrow and HTTP each have classes of their own
            raise UserError(
                f"Cannot load the data set {self._name}: {first_line(error.__cause__ or error)}.\nCheck "
                f"--dataset_name, --dataset_config_name and {suspect}. A gated or private data set needs --token."
            ) from error

    def _open_split(self, split: str) -> Source:
        contents, sheets, source = self._contents, self._sheets, f"{self._name}, split {split}"
        read = sheets.reader.read_sheet
        if not isinstance(contents, Contents):
            dataset = contents[split]
            return Source(lambda: map(read, sheets.of_dataset(dataset, source, self._name)))
        if (contents.is_offline or not sheets.streams) and (sheets.reader.layout or contents.kind not in _FOLDERS):
            names_files = sheets.reader.layout is not None and contents.kind in (*_FOLDERS, *_TABLES)
            contents, remote = contents.download(split, names_files, sheets.cache_dir, self._token), contents
            remote.remember(self._args, sheets.cache_dir)
        options = {name: value for name, value in contents.options.items() if name not in _IDLE}
        options |= {"features": contents.features} if contents.features else {}
        if contents.kind in _FOLDERS:
            return open_listed(contents.splits, split, contents.root, sheets, options)
        if contents.kind in _TABLES and not (contents.kind == "text" and options.keys() - {"encoding", "features"}):
            return self._open_tables(contents, split, options)
        built = contents
        return Source(lambda: map(read, self._build(built, split, options, source)))

    def _open_tables(self, contents: Contents, split: str, options: dict[str, Any]) -> Source:
        sheets, listed = self._sheets, self._sheets.files.unpack(contents.splits[split])
        # By its name, a builder is handed every file of the folder.
        wanted = _TABLES[contents.kind] + (() if self._name in BUILDERS else (*DELIMITED, *JSON))
        files = [file for file in listed if extension(file) in wanted]
        if not files:
            raise UserError(
                f"The split {split} of {self._name} has no {contents.kind} file, only {listing(listed, 3)}."
            )
        media = sheets.reader.layout.extensions if sheets.reader.layout else ()
        if others := [file for file in listed if extension(file) not in wanted and extension(file) not in media]:
            sheets.notice(f"Not read, since the split {split} is made of {contents.kind} files: {listing(others, 3)}.")
        if unused := [name for name in _TYPING if options.pop(name, None) is not None]:
            sheets.notice(f"The cells of {self._name} are read as they are written, without {listing(unused)}.")
        if options.get("sep") == "\t" and extension(files[0]) == ".tsv":  # no README says so: the name does
            del options["sep"]
        return Source(
            lambda: (sheets.reader.read_sheet(each) for file in files for each in sheets.of_file(file, options))
        )

    def _build(self, contents: Contents, split: str, options: dict[str, Any], source: str) -> Iterator[Sheet]:
        """Parquet, Arrow, WebDataset and the rest, whose cells have types of their own."""
        sheets, files = self._sheets, contents.splits[split]
        if contents.kind == "parquet" and sheets.streams:
            parts = (part for file in sheets.files.unpack(files) for part in sheets.parquet_parts(file, options))
            return sheets.of_arrow(parts, source, contents.root)
        if contents.kind == "parquet":
            dataset = datasets.Dataset.from_parquet(files, cache_dir=sheets.cache_dir, **options)
            return sheets.of_dataset(dataset, source, contents.root)
        if contents.kind == "text" and sheets.encoding:
            options = options | {"encoding": sheets.encoding}
        where = {"data_files": {split: files}, "split": split, "cache_dir": sheets.cache_dir, "token": self._token}
        load = partial(datasets.load_dataset, contents.kind, **where, **options)
        if contents.kind == "webdataset":
            return sheets.of_arrow(self._shards(load), source, contents.root)
        dataset = load(streaming=sheets.streams).with_format("arrow")
        tables = dataset.iter(PART_ROWS) if sheets.streams else [dataset[:]]
        return sheets.of_arrow(((table, dataset.features) for table in tables), source, contents.root)

    def _shards(self, load: Callable[..., Any]) -> Iterator[tuple[Any, Any]]:
        """With their media as bytes, which `datasets` stores without a decoder."""
        found = load(streaming=True).features
        media = [name for name, each in found.items() if isinstance(each, datasets.Audio | datasets.Image)]
        features = datasets.Features(found | dict.fromkeys(media, datasets.Value("binary")))
        dataset = load(streaming=self._sheets.streams, features=features)
        if self._sheets.streams:
            tables = (pyarrow.Table.from_pydict(each, features.arrow_schema) for each in dataset.iter(_SHARD_ROWS))
        for table in tables if self._sheets.streams else [dataset.with_format("arrow")[:]]:
            yield self._with_usual_names(table, media), features

    def _with_usual_names(self, table: Any, media: list[str]) -> Any:
        """A shard names its columns by the files' extensions, and keeps the others in one of JSON."""
        layout = self._sheets.reader.layout
        more = {usual: table.column(name) for name, usual in _SHARD_FIELDS.items() if name in table.column_names}
        if "json" in table.column_names and pyarrow.types.is_struct((json := table.column("json")).type):
            more = dict(zip([each.name for each in json.type], json.flatten(), strict=True)) | more
        if layout and len(media) == 1 and not layout.media.is_given:
            more[layout.media.names[0]] = table.column(media[0])
        for name, column in more.items():
            table = table if name in table.column_names else table.append_column(name, column)
        return table


def _names(expression: str) -> list[str]:
    return [part.strip().partition("[")[0] for part in expression.split("+")]


def _slice(source: Source, start: int, stop: int) -> Iterator[Split]:
    for part in source.parts():
        yield replace(part, rows=part.rows[max(start, 0) : stop])
        start, stop = start - len(part.rows), stop - len(part.rows)
        if stop <= 0:
            return
