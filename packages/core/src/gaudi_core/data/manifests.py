"""Tables whose rows name or hold media: text manifests and Parquet."""

import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gaudi_core.common.errors import UserError
from gaudi_core.data.rows import Layout, Media, Row, Split, as_text
from gaudi_core.data.tables import DELIMITED, JSON, PARQUET, read_parquet, read_table, require_file

EXTENSIONS = (*DELIMITED, *JSON, PARQUET)


def read_manifest(path: Path, layout: Layout, cache_dir: str | None) -> Split:
    """Media paths are relative to the file."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give it as --train_dir or --validation_dir.")
    require_file(path, EXTENSIONS)
    if path.suffix.lower() == PARQUET:
        return read_arrow(read_parquet(path, cache_dir), str(path), path.parent, layout)

    table = read_table(path, lambda cells: bool(layout.media.find(cells) and layout.target.find(cells)))
    media_column = layout.media.require(table.columns, str(path))
    target_column = layout.target.require(table.columns, str(path))
    rows = []
    for record in table.records:
        value, target = record.values.get(media_column), record.values.get(target_column)
        file = value.get("path") if isinstance(value, dict) else value
        fault = record.fault or _fault(value, target, layout)
        rows.append(_row(f"{path}, {record.place}", file, partial(_media, value, path.parent), target, fault))
    return Split(rows)


def read_arrow(dataset: Any, source: str, folder: Path, layout: Layout) -> Split:
    """The rows of a `datasets.Dataset`, read as Arrow so that its own decoders stay off."""
    media_column = layout.media.require(dataset.column_names, source)
    target_column = layout.target.require(dataset.column_names, source)
    table = dataset.with_format("arrow")[:]
    media, targets = table.column(media_column), table.column(target_column).to_pylist()
    class_names = getattr(dataset.features[target_column], "names", None)
    if class_names is not None:
        class_names = [as_text(name) for name in class_names]
        targets = [class_names[index] if index in range(len(class_names)) else None for index in targets]
    named = table.select([media_column]).flatten()
    paths = named.column(f"{media_column}.path") if f"{media_column}.path" in named.column_names else media
    names = paths.to_pylist() if "string" in str(paths.type) and not paths.type.num_fields else [None] * len(media)

    def load(index: int) -> Media:
        return _media(media[index].as_py(), folder)

    cells = zip(names, media.is_valid().to_pylist(), targets, strict=True)
    rows = [
        _row(f"{source}, row {index + 1}", name, partial(load, index), target, _fault(present, target, layout))
        for index, (name, present, target) in enumerate(cells)
    ]
    return Split(rows, class_names)


def _row(place: str, file: object, load: Callable[[], Media], target: object, fault: str | None) -> Row:
    path = file if file and isinstance(file, str) else None
    return Row(f"{place} ({path})" if path else place, load, as_text(target), fault, path)


def _fault(media: object, target: object, layout: Layout) -> str | None:
    if not media:
        return f"it names no {layout.noun}"
    if isinstance(target, list | dict):
        return f"its {layout.target.names[0]} is not a single value"
    return None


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
    return next((folder / each for each in spellings if (folder / each).exists()), folder / typed)
