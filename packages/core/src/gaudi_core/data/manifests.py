"""Tables whose rows name or hold media."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gaudi_core.data.rows import Layout, Media, Row, Sheet, Split
from gaudi_core.data.segments import timing_columns, with_segments
from gaudi_core.data.targets import target_column, with_targets

_MOST_NAME_BYTES, _MOST_PATH_BYTES = 255, 4095


def read_manifest(sheet: Sheet, layout: Layout) -> Split:
    media = layout.media.require(sheet.columns, sheet.source)
    spare = [name for name in sheet.columns if name != media]
    cells: Sequence[Any]
    if sheet.arrow is None:
        present = cells = sheet.read(media)
        paths = [cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
    else:
        cells, schema = sheet.arrow.column(media), sheet.arrow.schema
        present, paths = sheet.arrow.column(media).is_valid().to_pylist(), _paths(sheet.arrow, media)
        # Not nested or binary ones, which may hold more media.
        spare = [
            name for name in spare if not (kind := schema.field(name).type).num_fields and "binary" not in str(kind)
        ]

    def load(index: int) -> Media:
        return _media(cells[index], sheet.locate)

    rows = []
    for index, (place, fault, path) in enumerate(zip(sheet.places, sheet.faults, paths, strict=True)):
        fault = fault or (None if present[index] else f"it names no {layout.noun}")
        path = path if path and isinstance(path, str) else None
        if path and _is_no_path(path) and isinstance(_content(cells[index]), str):
            fault, path = fault or "its path is too long for a file's, or holds a NUL", f"{path[:40]}..."
        rows.append(Row(f"{sheet.source}, {place}", partial(load, index), "", fault, path))

    timing = timing_columns(sheet, spare, layout)
    if layout.target.names:
        rows = with_targets(rows, sheet, [name for name in spare if name not in timing], layout)
    rows = with_segments(rows, sheet, timing)
    details = (", ".join(filter(None, (row.path, row.part))) for row in rows)
    rows = [replace(row, name=f"{row.name} ({each})") if each else row for row, each in zip(rows, details, strict=True)]
    return Split(rows, sheet.classes.get(target_column(sheet.columns, layout) or ""))


def _paths(table: Any, column: str) -> list[Any]:
    named = table.select([column]).flatten()
    paths = named.column(f"{column}.path") if f"{column}.path" in named.column_names else table.column(column)
    return paths.to_pylist() if "string" in str(paths.type) and not paths.type.num_fields else [None] * len(table)


def _is_no_path(text: str) -> bool:
    path = text.strip().encode(errors="replace")
    is_long = len(path) > _MOST_NAME_BYTES and max(map(len, re.split(rb"[/\\]", path))) > _MOST_NAME_BYTES
    return is_long or len(path) > _MOST_PATH_BYTES or b"\0" in path


def _content(cell: Any) -> Any:
    """A file's bytes, its path, or a data set's decoded form of it."""
    cell = cell.as_py() if hasattr(cell, "as_py") else cell
    if not isinstance(cell, dict) or (
        cell.get("bytes") is None and (cell.get("array") is not None or not cell.get("path"))
    ):
        return cell
    return cell.get("bytes") or cell.get("path") or b""


def _media(cell: Any, locate: Callable[[str], Path | bytes]) -> Media:
    content = _content(cell)
    return content if isinstance(content, bytes | dict) else locate(str(content))
