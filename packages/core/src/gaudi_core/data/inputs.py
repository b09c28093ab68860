"""The rows that a trained model is applied to: files, folders, tables and standard input. They need no targets."""

import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.files import Files, extension, walk
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Reader, Row
from gaudi_core.data.sheets import EXTENSIONS, Sheets, open_file
from gaudi_core.data.text import decode, read_blocks

__all__ = ["NO_TARGET", "STANDARD_INPUT", "has_table_name", "read_media_inputs", "read_text_inputs"]

NO_TARGET = Column((), "")
"""For the `Layout` of media whose labels are not read."""
STANDARD_INPUT = "-"

_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')


def has_table_name(path: str) -> bool:
    return extension(path) in EXTENSIONS


def read_media_inputs(paths: Sequence[str], layout: Layout, cache_dir: str | None, encoding: str | None) -> list[Row]:
    """In the order given: each file, all media below each folder, and the rows of each table."""
    sheets, rows = Sheets(_Unlabelled(layout), cache_dir, encoding=encoding), []
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112 (a Path raises for a long name)
            found = [Row.of_file(Path(file), name=file) for file in _media_below(path, layout)]
        elif has_table_name(path):
            found = open_file(Path(path), sheets).read().rows
        else:
            found = [Row.of_file(Path(path), name=path)]
        if not found:
            raise UserError(f"{path} holds no {layout.noun}. Give files, a folder of them, or a table that lists them.")
        rows += found
    if (encoding or layout.media.is_given) and not any(map(has_table_name, paths)):
        notice("No input is a table, so --encoding and a column's name have no effect. A folder's tables are not read.")
    return rows


class _Unlabelled(MediaReader):
    def is_header(self, cells: Sequence[str]) -> bool:
        return bool(self.layout.media.find(cells))


def _media_below(folder: str, layout: Layout) -> list[str]:
    media, others = list[str](), list[str]()
    for file in walk(folder.rstrip("/") or "/"):
        (media if Path(file).suffix.lower() in layout.extensions else others).append(file)
    if others:
        notice(f"Not read, since the extension names no {layout.noun}: {listing(others, 3)}.")
    return media


def read_text_inputs(path: str, reader: Reader, cache_dir: str | None, encoding: str | None) -> list[Row]:
    """A table, or a text file. A pipe has no extension, so it holds lines of text unless it starts as JSON objects."""
    sheets, file = Sheets(reader, cache_dir, encoding=encoding), Path(path)
    if path != STANDARD_INPUT and not (os.path.exists(path) and file.is_fifo()):  # noqa: PTH110
        return open_file(file, sheets).read().rows
    name = "stdin" if path == STANDARD_INPUT else path
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else sheets.files.open(path) as pipe:
        text = "".join(decode(read_blocks(pipe, name), name, encoding, notice))
    sheets.files, sheets.encoding = _Held(text.encode()), "utf-8"
    parts = sheets.of_file(name + (".jsonl" if _JSON_OBJECTS.match(text) else ".txt"))
    return [row for sheet in parts for row in reader.read_sheet(sheet).rows]


class _Held(Files):
    """What came through a pipe, since a table is read several times over."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content = content

    def _open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self._content)
