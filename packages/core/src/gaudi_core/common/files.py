"""Reading and writing files so that a reader never meets half of one."""

import csv
import errno
import io
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gaudi_core.common.errors import FullDisk, UserError

__all__ = [
    "PARTIAL_PREFIX",
    "checksum",
    "read_json_object",
    "replacing_files",
    "write_json",
    "write_table",
    "write_text",
]

PARTIAL_PREFIX = ".partial-"
_MOVING = f"{PARTIAL_PREFIX}moving"
_FULL_DISK_SIGNS = ("No space left", "quota exceeded", "File too large", "file write failed", "unexpected pos")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply. Mend the file.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend the file.") from error
    if not isinstance(content, dict):
        raise UserError(f'{path} must hold one JSON object, such as {{"name": "value"}}.')
    return content


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    try:
        with explaining_full_disk(path):
            partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=4, sort_keys=True, default=_plain) + "\n")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, _as_csv([columns, *rows]))


def append_to_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """For a table that grows during a run."""
    with explaining_full_disk(path), path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(_as_csv(rows if file.tell() else [columns, *rows]))


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    def as_text(cell: object) -> object:
        # The apostrophe keeps a spreadsheet from running a user's text as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    table = io.StringIO()
    csv.writer(table).writerows(map(as_text, row) for row in rows)
    return table.getvalue()


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's, and a path or the like as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def checksum(path: Path) -> str:
    """The file's CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


@contextmanager
def explaining_full_disk(target: Path) -> Iterator[None]:
    """Turn any library's error about a full disk into `FullDisk`."""
    try:
        yield
    except Exception as error:  # each library wraps the system's error in a kind of its own
        if isinstance(error, UserError) or not any(sign in str(error) for sign in _FULL_DISK_SIGNS):
            raise
        raise FullDisk(
            f"Cannot write to {target}: the disk is full. What was saved earlier is whole. Make room."
        ) from error


def flush(path: Path) -> None:
    """Onto the disk, with all that is below it, so that a power cut cannot keep a name and lose its content."""
    for each in (*path.rglob("*"), path) if path.is_dir() else (path,):
        _flush_entry(each)


def _flush_entry(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def publish_folder(staging: Path, target: Path) -> None:
    """Put a finished folder in place, so that `target` is never seen half written."""
    flush(staging)
    remove_folder(target)
    staging.rename(target)
    _flush_entry(target.parent)


def remove_folder(folder: Path) -> None:
    """Its name goes first, so that a kill never leaves half of it under that name."""
    if folder.exists():
        doomed = folder.with_name(f"{PARTIAL_PREFIX}removed")
        shutil.rmtree(doomed, ignore_errors=True)
        folder.rename(doomed)
        (os.unlink if doomed.is_symlink() or doomed.is_file() else shutil.rmtree)(doomed)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """An empty, hidden folder to write into and then rename from. What is left in it is removed."""
    folder = parent / f"{PARTIAL_PREFIX}folder"
    shutil.rmtree(folder, ignore_errors=True)
    with explaining_full_disk(parent):
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """A staging folder whose entries move into `folder` once all are written."""
    with staging_folder(folder) as staging:
        yield staging
        publish_folder(staging, folder / _MOVING)
        finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Also completes a replacement that a kill has cut short."""
    if (folder / _MOVING).is_dir():
        for path in list((folder / _MOVING).iterdir()):
            if path.is_dir():
                remove_folder(folder / path.name)
            path.replace(folder / path.name)
        (folder / _MOVING).rmdir()
