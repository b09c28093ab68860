"""Tables whose rows name or hold media: text manifests and Parquet."""

import os
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gaudi_core.common.errors import UserError
from gaudi_core.data.rows import Layout, Media, Row, Split, as_text
from gaudi_core.data.segments import timing_columns, with_segments
from gaudi_core.data.tables import DELIMITED, JSON, PARQUET, read_parquet, read_table, require_file
from gaudi_core.data.targets import Columns, names_targets, target_column, with_targets

EXTENSIONS = (*DELIMITED, *JSON, PARQUET)


def read_manifest(path: Path, layout: Layout, cache_dir: str | None) -> Split:
    """Media paths are relative to the file."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give it as --train_dir or --validation_dir.")
    require_file(path, EXTENSIONS)
    if path.suffix.lower() == PARQUET:
        return read_arrow(read_parquet(path, cache_dir), str(path), path.parent, layout)

    table = read_table(path, lambda cells: bool(layout.media.find(cells) and names_targets(cells, layout)))
    media_column = layout.media.require(table.columns, str(path))

    def column(name: str) -> list[Any]:
        return [record.values.get(name) for record in table.records]

    rows = []
    for record, value in zip(table.records, column(media_column), strict=True):
        file = value.get("path") if isinstance(value, dict) else value
        fault = record.fault or _absence(value, layout)
        rows.append(_row(f"{path}, {record.place}", partial(_media, value, path.parent), file, fault))
    others = [name for name in table.columns if name != media_column]
    return Split(_complete(rows, Columns(str(path), table.columns, others, column), layout))


def read_arrow(dataset: Any, source: str, folder: Path, layout: Layout) -> Split:
    """The rows of a `datasets.Dataset`, read as Arrow so that its own decoders stay off."""
    media_column = layout.media.require(dataset.column_names, source)
    table = dataset.with_format("arrow")[:]
    media = table.column(media_column)
    named = table.select([media_column]).flatten()
    paths = named.column(f"{media_column}.path") if f"{media_column}.path" in named.column_names else media
    names = paths.to_pylist() if "string" in str(paths.type) and not paths.type.num_fields else [None] * len(media)

    def load(index: int) -> Media:
        return _media(media[index].as_py(), folder)

    def column(name: str) -> list[Any]:
        cells, classes = table.column(name).to_pylist(), _declared_classes(dataset.features[name])
        return cells if classes is None else [_by_name(cell, classes) for cell in cells]

    rows = [
        _row(f"{source}, row {index + 1}", partial(load, index), name, _absence(present, layout))
        for index, (name, present) in enumerate(zip(names, media.is_valid().to_pylist(), strict=True))
    ]
    # Not nested or binary ones, which may hold more media.
    plain = [each.name for each in table.schema if not each.type.num_fields and "binary" not in str(each.type)]
    rows = _complete(rows, Columns(source, table.column_names, [n for n in plain if n != media_column], column), layout)
    target = target_column(table.column_names, layout)
    return Split(rows, _declared_classes(dataset.features[target]) if target else None)


def _declared_classes(feature: Any) -> list[str] | None:
    """Of a `ClassLabel`, or of a list of them."""
    item = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    names = getattr(item, "names", None)
    return None if names is None else [as_text(name) for name in names]


def _by_name(cell: Any, classes: list[str]) -> Any:
    if isinstance(cell, list):
        return [_by_name(each, classes) for each in cell]
    return classes[cell] if cell in range(len(classes)) else None


def _row(place: str, load: Callable[[], Media], file: object, fault: str | None) -> Row:
    return Row(place, load, "", fault, file if file and isinstance(file, str) else None)


def _absence(media: object, layout: Layout) -> str | None:
    return None if media else f"it names no {layout.noun}"


def _complete(rows: list[Row], columns: Columns, layout: Layout) -> list[Row]:
    """With their targets and segments, and named after their place, file and seconds."""
    timing = timing_columns(columns, layout)
    rows = with_targets(rows, columns._replace(spare=[name for name in columns.spare if name not in timing]), layout)
    rows = with_segments(rows, columns, timing)
    details = (", ".join(filter(None, (row.path, row.part))) for row in rows)
    return [replace(row, name=f"{row.name} ({each})") if each else row for row, each in zip(rows, details, strict=True)]


def _media(value: Any, folder: Path) -> Media:
    if isinstance(value, dict):
        if value.get("bytes") is None and (value.get("array") is not None or not value.get("path")):
            return value
        value = value.get("bytes") or value.get("path") or b""
    if isinstance(value, bytes):
        return value
    # Windows writes backslashes, and macOS and Linux compose accents differently.
    typed = str(value).strip()
    portable = typed.replace("\\", "/")
    spellings = (typed, portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
    # Path.exists raises for a name that is too long.
    return next((folder / each for each in spellings if os.path.exists(folder / each)), folder / typed)  # noqa: PTH110
