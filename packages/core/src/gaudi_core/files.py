"""Reading and writing files so that a reader never meets half of one."""

import csv
import io
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gaudi_core.errors import UserError

PARTIAL_PREFIX = ".partial-"


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend the file.") from error
    if not isinstance(content, dict):
        raise UserError(f'{path} must hold one JSON object, such as {{"name": "value"}}.')
    return content


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    partial.replace(path)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=4, sort_keys=True, default=_plain) + "\n")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def as_text(cell: object) -> object:
        # The apostrophe keeps a spreadsheet from running a user's text as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell

    table = io.StringIO()
    csv.writer(table).writerows(map(as_text, row) for row in (columns, *rows))
    write_text(path, table.getvalue())


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's, and a path or the like as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """An empty, hidden folder to write into and then rename from. What is left in it is removed."""
    folder = parent / f"{PARTIAL_PREFIX}folder"
    shutil.rmtree(folder, ignore_errors=True)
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
        for path in staging.iterdir():
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
