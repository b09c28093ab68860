"""A folder per class, or a folder with a metadata file."""

from collections.abc import Iterator
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing, suggestion
from gaudi_core.data.manifests import EXTENSIONS, read_manifest
from gaudi_core.data.rows import Layout, Row, Split, as_text

_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini")
_SPLIT_NAMES = {"train", "validation", "valid", "val", "dev", "test"}


def read_folder(folder: Path, layout: Layout, cache_dir: str | None) -> Split:
    if not folder.is_dir():
        if folder.exists():
            raise UserError(f"{folder} is a file. Give a folder, or use --train_file or --validation_file.")
        siblings = [path.name for path in folder.parent.glob("*") if path.is_dir()]
        raise UserError(f"The folder {folder} does not exist. Check the path.{suggestion(folder.name, siblings)}")
    entries = _entries(folder)
    for entry in entries:
        if entry.stem.lower() == "metadata" and entry.suffix.lower() in EXTENSIONS:
            return read_manifest(entry, layout, cache_dir)

    if not layout.has_classes:
        column = layout.target.names[0]
        raise UserError(f"{folder} has no metadata.csv. Add one with the columns file_name and {column}.")
    if layout.labels and layout.labels.label_columns:
        raise UserError(f"{folder} has no metadata.csv. Add one, or leave out --label_columns for a folder per class.")
    classes = [entry for entry in entries if entry.is_dir()]
    if not classes:
        raise UserError(f"{folder} has no class folders. Put each class in a folder of its own, or add a metadata.csv.")
    names = [each.name for each in classes]
    if "train" in names and set(names) <= _SPLIT_NAMES:
        raise UserError(f"{folder} holds splits ({listing(names)}), not classes. Name one, such as {folder / 'train'}.")

    def is_media(path: Path) -> bool:
        return path.suffix.lower() in layout.extensions

    stray = [entry for entry in entries if not entry.is_dir() and is_media(entry)]
    rows = [Row.of_file(path, fault="it is not in a class folder") for path in stray]
    others, empty = [], []
    for each in classes:
        files = list(_files(each, frozenset([folder.resolve()])))
        rows += [Row.of_file(path, as_text(each.name)) for path in files if is_media(path)]
        others += [str(path) for path in files if not is_media(path)]
        if not any(map(is_media, files)):
            empty.append(str(each))
    if empty:
        raise UserError(f"Empty class: no {layout.noun} in {listing(empty)}. Add some, or remove the folder.")
    if others:
        notice(f"Not read, since the extension names no {layout.noun}: {listing(others, 3)}.")
    return Split(rows)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_NAMES]


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """All files below `folder`, through symbolic links but not round a loop of them."""
    if folder.resolve() in above:
        return
    for entry in _entries(folder):
        yield from _files(entry, above | {folder.resolve()}) if entry.is_dir() else [entry]
