"""Tables of every format as sheets: whole, or in parts for a stream."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from posixpath import dirname
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.versions import require_datasets
from gaudi_core.data import tables
from gaudi_core.data.files import Files, extension, is_remote
from gaudi_core.data.rows import Reader, Sheet, Source, as_text
from gaudi_core.data.tables import DELIMITED, JSON, PARQUET, Record, TextFile

EXTENSIONS = (*DELIMITED, *JSON, PARQUET)
BUILDERS = ("imagefolder", "audiofolder", "csv", "json", "text", "parquet", "arrow", "webdataset")
"""What `--dataset_name` takes for a kind of file, and not for a data set."""
_TEXT_FILES = (".txt", ".text")
PART_ROWS = 1000

_PART_BYTES = 2**24
_REMOTE_LOOKAHEAD = 10_000


class Sheets:
    """Opens the tables of one source for one reader."""

    def __init__(
        self,
        reader: Reader,
        cache_dir: str | None,
        token: str | None = None,
        encoding: str | None = None,
        streams: bool = False,
        keep_linebreaks: bool = False,
    ) -> None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {encoding} is not known. Give a name such as utf-8, cp1250 or cp932."
            ) from None
        self.reader, self.cache_dir, self.encoding, self.streams = reader, cache_dir, encoding, streams
        self.files = Files(token)
        self.notice: Callable[[str], None] = cache(notice)  # a stream comes past the same place in each epoch
        self._ending = "\n" * keep_linebreaks
        self._settled: dict[str, dict[str, Any]] = defaultdict(dict)

    def of_file(self, path: str, options: Mapping[str, Any] | None = None, peeks: bool = False) -> Iterator[Sheet]:
        """`options` are those of a data set's README. With `peeks`, it comes in parts as for a stream."""
        options, streams = dict(options or {}), self.streams or peeks
        features = options.pop("features", None)
        if extension(path) == PARQUET:
            if streams or not self.files.is_plain(path) or not path.lower().endswith(PARQUET):
                yield from self.of_arrow(self.parquet_parts(path, {}), path, dirname(path))
            else:
                yield from self.of_dataset(tables.read_parquet(Path(path), self.cache_dir), path, dirname(path))
            return
        declared_encoding = options.pop("encoding", None)
        file = TextFile(path, self.files, self.encoding or declared_encoding, self.notice)
        if not streams:
            file.check_line_lengths()
        for part in tables.in_parts(path, *self._records(file, options), PART_ROWS if streams else None):
            places, faults = [each.place for each in part.records], [each.fault for each in part.records]
            yield self._sheet(
                path, dirname(path), part.columns, places, faults, partial(_cells, part.records), features
            )

    def _records(self, file: TextFile, options: Mapping[str, Any]) -> tuple[list[str], Iterator[Record]]:
        is_text = self.reader.layout is None
        if extension(file.path) in JSON:
            return [], tables.read_json(file, options.get("field"))
        if is_text and extension(file.path) in _TEXT_FILES and not options:
            lines = (line.rstrip("\n") + self._ending for line in file.lines())
            return ["text"], (Record(f"line {number}", {"text": line}) for number, line in enumerate(lines, 1))
        if options.keys() - {"sep"} or len(options.get("sep", "")) > 1:
            usual = {"sep": "\t" if extension(file.path) == ".tsv" else ","}
            return [], tables.read_as_declared(file, {**usual, **options}, is_text)
        lookahead = _REMOTE_LOOKAHEAD if is_remote(file.path) else None
        return tables.read_delimited(file, self.reader.is_header, is_text, options.get("sep"), lookahead)

    def of_dataset(self, dataset: Any, source: str, folder: str) -> Iterator[Sheet]:
        """A `datasets.Dataset`, read as Arrow so that its own decoders stay off."""
        parts = _saved_parts(dataset) if self.streams and len(dataset) else [dataset.with_format("arrow")[:]]
        return self.of_arrow(((part, dataset.features) for part in parts), source, folder)

    def of_arrow(self, parts: Iterable[tuple[Any, Any]], source: str, folder: str) -> Iterator[Sheet]:
        """Each part is a `pyarrow.Table` with its `datasets.Features`."""
        first = 1
        for table, features in parts:
            places = [f"row {number}" for number in range(first, first + len(table))]
            read = partial(_arrow_cells, table)
            yield self._sheet(source, folder, table.column_names, places, [None] * len(table), read, features, table)
            first += len(table)

    def parquet_parts(self, path: str, options: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Through a small buffer: `datasets` holds a row group at a time, which may be the whole file."""
        require_datasets()
        from datasets import Features
        from datasets.table import table_cast
        from pyarrow import Table, parquet

        try:
            with self.files.open(path) as content:
                file = parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
                about, declared = file.metadata, options.get("features")
                size = sum(about.row_group(index).total_byte_size for index in range(about.num_row_groups))
                rows = max(1, min(PART_ROWS, _PART_BYTES * about.num_rows // max(size, 1)))
                features = declared or Features.from_arrow_schema(file.schema_arrow)
                for batch in file.iter_batches(rows, use_threads=False):
                    table = Table.from_batches([batch])
                    if options.get("filters"):
                        table = table.filter(parquet.filters_to_expression(options["filters"]))
                    table = table.select(options.get("columns") or table.column_names)
                    if declared:
                        table = table_cast(table, Features({n: declared[n] for n in table.column_names}).arrow_schema)
                    yield table, features
        except UserError:
            raise
        except (ValueError, KeyError) as error:
            raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}. Write the file again.") from error

    def _sheet(
        self,
        source: str,
        folder: str,
        columns: list[str],
        places: list[str],
        faults: list[str | None],
        cells: Callable[[str], list[Any]],
        features: Any,
        arrow: Any = None,
    ) -> Sheet:
        # Text reads a class as its number.
        declared = {name: _declared_classes(each) for name, each in (features or {}).items() if self.reader.layout}
        classes = {name: names for name, names in declared.items() if names is not None}

        def read(name: str) -> list[Any]:
            if name not in classes:
                return cells(name)
            by_number = {str(number): each for number, each in enumerate(classes[name])}
            return [_by_name(cell, by_number) for cell in cells(name)]

        def locate(cell: str) -> Path | bytes:
            return self.files.media(self.files.find(folder, cell))

        return Sheet(source, columns, places, faults, read, locate, classes, self._settled[source], arrow)


def open_file(path: Path, sheets: Sheets) -> Source:
    """`--train_file`."""
    if sheets.reader.layout and os.path.isdir(path):  # noqa: PTH112 (a Path raises for a long name)
        raise UserError(f"{path} is a folder. Give it as --train_dir, --validation_dir or --test_dir.")
    tables.require_file(path, EXTENSIONS if sheets.reader.layout else (*EXTENSIONS, ".text"))
    return Source(lambda: map(sheets.reader.read_sheet, sheets.of_file(str(path))))


def _cells(records: list[Record], name: str) -> list[Any]:
    return [record.values.get(name) for record in records]


def _arrow_cells(table: Any, name: str) -> list[Any]:
    return list(table.column(name).to_pylist())


def _saved_parts(dataset: Any) -> Iterator[Any]:
    """Read, not mapped: the pages of a mapped file would add up in the process's memory."""
    import pyarrow

    for each in dataset.cache_files:
        with Path(each["filename"]).open("rb") as file:
            yield from (pyarrow.Table.from_batches([batch]) for batch in pyarrow.ipc.open_stream(file))


def _declared_classes(feature: Any) -> list[str] | None:
    """Of a `ClassLabel`, or of a list of them."""
    item = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    names = getattr(item, "names", None)
    return None if names is None else [as_text(name) for name in names]


def _by_name(cell: Any, classes: Mapping[str, str]) -> Any:
    """A text file may give a class's name in the place of its number."""
    if isinstance(cell, list):
        return [_by_name(each, classes) for each in cell]
    return classes.get(as_text(cell), cell if isinstance(cell, str) and cell != "-1" else None)
