"""Media in folders: a folder per class, or files that metadata describes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from posixpath import basename, dirname, join, splitext
from typing import Any

from gaudi_core.common.errors import UserError, first_line, listing, suggestion
from gaudi_core.data.files import below, extension, is_remote, list_folder, walk
from gaudi_core.data.rows import Layout, Row, Source, Split, as_text, in_order
from gaudi_core.data.sheets import EXTENSIONS, PART_ROWS, Sheets
from gaudi_core.data.targets import names_targets

# The words by which `datasets` knows a split, as in Train, valid, seg_test and TrainSet.
_SPLIT_NAME = re.compile(
    r"(?:.*[-._ 0-9])?(?:(train)(?:ing)?|(val|dev)(?:id|idation)?|(test|eval)(?:ing|uation)?)"
    r"(?:set|data|images|[-._ 0-9].*)?",
    re.IGNORECASE,
)
_METADATA = re.compile(r"metadata\.\w+(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
# An archive is no class of its own, unless its files lie directly in it.
_ARCHIVE = re.compile(r"/[^/]+\.zip(?=/)|\.zip$", re.IGNORECASE)
_PACKED = (".zip", ".tar", ".arrow", ".parquet")


def open_folder(path: Path, sheets: Sheets) -> Source:
    """`--train_dir`. It is listed here, since `datasets` takes many times as long and follows no links."""
    layout = _layout(str(path), sheets)
    if not path.is_dir():
        if path.exists():
            raise UserError(f"{path} is a file. Give a folder, or use --train_file, --validation_file or --test_file.")
        siblings = [each.name for each in path.parent.glob("*") if each.is_dir()]
        raise UserError(f"The folder {path} does not exist. Check the path.{suggestion(path.name, siblings)}")
    folder, entries = str(path), list_folder(str(path))
    classes = [name for name, is_folder in entries if is_folder]
    loose = [join(folder, name) for name, is_folder in entries if not is_folder]
    if own := list(filter(_is_metadata, loose)):
        if len(_kinds_of_split(classes)) > 1:
            sheets.notice(f"{own[0]} is read whole, though {folder} seems to hold splits. --dataset_name parts them.")
        return Source(partial(_described, own[:1], sheets, {}))

    def files(name: str) -> Iterator[str]:
        return walk(join(folder, name), frozenset([os.path.realpath(folder)]))

    filled, others, is_nested = set(), [], False
    for name in classes:
        for file in files(name):
            is_nested |= dirname(file) != join(folder, name) and bool(_SPLIT_NAME.fullmatch(name))
            if _is_media(file, layout):
                filled.add(name)
            else:
                others.append(file)
    metadata = list(filter(_is_metadata, others))
    _question_splits(folder, classes, is_nested or bool(metadata), sheets)
    if metadata := _with_targets(metadata, sheets, layout, {}):
        _note_undescribed((file for name in classes for file in files(name)), metadata, sheets, layout)
        return Source(partial(_described, metadata, sheets, {}))
    if not filled and (packed := [file for file in loose + others if extension(file) in _PACKED]):
        raise UserError(f"{folder} holds its data in files such as {packed[0]}. Give it as --dataset_name.")
    _require_classes(folder, bool(classes), layout)
    if empty := [join(folder, name) for name in classes if name not in filled]:
        raise UserError(f"Empty class: no {layout.noun} in {listing(empty)}. Add some, or remove the folder.")
    _note_others(others, sheets, layout)

    def labelled() -> Iterator[tuple[str, str]]:
        yield from ((file, "") for file in loose if _is_media(file, layout))
        for name, label in zip(classes, map(as_text, classes), strict=True):
            yield from ((file, label) for file in files(name) if _is_media(file, layout))

    return Source(lambda: _in_parts(labelled(), sheets), in_order(map(as_text, classes)))


def open_listed(
    splits: Mapping[str, list[str]], split: str, root: str, sheets: Sheets, options: Mapping[str, Any]
) -> Source:
    """A split of the files that `datasets` has found below `root`. `options` are those of its README."""
    layout = _layout(root, sheets)
    listed = sorted(sheets.files.unpack(splits[split]), key=lambda file: file.split("/"))
    is_metadata = partial(_is_metadata, names=options.get("metadata_filenames") or ())
    files = [file for file in listed if not is_metadata(file)]
    media = [file for file in files if _is_media(file, layout)]
    parents = {dirname(file) for file in media or listed}
    folder = _common_folder(parents)
    seen = {each: folder + _ARCHIVE.sub("", each[len(folder) :]) for each in parents}
    outer = {each: seen[each][len(folder) + 1 :].partition("/")[0] for each in parents}
    tops, depths = sorted(set(outer.values()) - {""}), {each.count("/") for each in seen.values()}
    if len(splits) == 1:
        _question_splits(folder, tops, max(depths, default=0) > folder.count("/") + 1, sheets, is_named=True)

    declared = {"features": options["features"]} if "features" in options else {}
    metadata = [] if options.get("drop_metadata") else list(filter(is_metadata, listed))
    metadata = list({dirname(file): file for file in reversed(metadata)}.values())[::-1]
    above = folder
    while not (metadata or options.get("drop_metadata")) and f"{above}/".startswith(f"{root}/"):
        # `datasets` lists none that lies above a split's folder, or is spelt another way.
        metadata = [join(above, name) for name in sheets.files.names(above) if is_metadata(name)][:1]
        above = dirname(above)
    in_splits = {file for each in splits.values() for file in each}
    unlisted = []
    if not is_remote(folder) and Path(folder).is_dir():
        unlisted = [file for file in walk(folder) if file not in in_splits and _is_media(file, layout)]
    if metadata := _with_targets(metadata, sheets, layout, declared) if tops else metadata:
        kinds = set(map(extension, media))  # metadata may name a format that `datasets` does not list
        unlisted = [file for file in unlisted if extension(file) in kinds]
    if unlisted:
        sheets.notice(f"Not read, since no split of the data set has them: {listing(unlisted, 3)}.")

    if metadata:
        _note_undescribed(media, metadata, sheets, layout)
        own, foreign = set(listed), in_splits.union(unlisted)
        others = {file for name, each in splits.items() if name != split for file in each}
        known = tuple(f"{each}/" for each in (folder, *{dirname(file) for file in others if not is_metadata(file)}))

        def is_own(table: str, cell: str) -> bool:
            """Splits may share their metadata."""
            path = below(dirname(table), cell.strip())
            if path not in own and path not in foreign:
                path = below("", sheets.files.find(dirname(table), cell))
            if table in own and table not in others and not path.startswith(f"{dirname(table)}/"):
                return True  # its own table borrows a file
            is_shared = table not in own and dirname(table) != folder
            if is_shared and path not in foreign and not path.startswith(known):
                sheets.notice(f"{table} has rows whose files lie in no split's folder, and those are not read.")
            return path in own or (path not in foreign and (path.startswith(f"{folder}/") or not is_shared))

        return Source(partial(_described, metadata, sheets, declared, is_own, options.get("filters")))

    if options.get("drop_labels"):
        raise UserError(
            f"The README.md of {root} says that its folders are no labels (drop_labels). Add a metadata.csv."
        )
    _require_classes(folder, bool(tops) or not (folder == root or _SPLIT_NAME.fullmatch(basename(folder))), layout)
    _note_others([file for file in files if not _is_media(file, layout)], sheets, layout)
    labels = {each: as_text(basename(seen[each])) for each in parents}
    if tops and (len(depths) > 1 or len(set(labels.values())) == 1):  # where `datasets` finds no labels
        labels = {each: as_text(outer[each]) for each in parents}
    elif tops and sorted(set(labels.values())) != sorted(map(as_text, tops)):
        sheets.notice(
            f"In {folder}, a file's class is the folder that it is directly in, such as {min(labels.values())!r}. "
            f"--train_dir takes the outer folders for classes, such as {tops[0]!r}."
        )
    kept = _passing([{"label": label} for label in labels.values()], options.get("filters"))
    labels = {each: label for (each, label), passes in zip(labels.items(), kept, strict=True) if passes}
    media = sorted((file for file in media if dirname(file) in labels), key=lambda file: bool(labels[dirname(file)]))
    names = getattr(options.get("features", {}).get("label"), "names", None)
    classes = None if names is None else list(map(as_text, names))
    return Source(
        lambda: _in_parts(((file, labels[dirname(file)]) for file in media), sheets, classes),
        in_order(filter(None, labels.values())),
    )


def _common_folder(folders: Iterable[str]) -> str:
    levels = zip(*(each.split("/") for each in folders), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _layout(folder: str, sheets: Sheets) -> Layout:
    if sheets.reader.layout is None:
        raise UserError(f"{folder} holds images or audio. Give --dataset_name a data set of text.")
    return sheets.reader.layout


def _in_parts(labelled: Iterator[tuple[str, str]], sheets: Sheets, classes: list[str] | None = None) -> Iterator[Split]:
    load, stray = sheets.files.media, "it is not in a class folder"
    while part := list(islice(labelled, PART_ROWS)):
        rows = [
            Row(file.removeprefix("./"), partial(load, file), label, None if label else stray) for file, label in part
        ]
        yield Split(rows, classes)


def _described(
    metadata: Sequence[str],
    sheets: Sheets,
    options: Mapping[str, Any],
    is_own: Callable[[str, str], bool] | None = None,
    filters: Any = None,
) -> Iterator[Split]:
    for table in metadata:
        for sheet in sheets.of_file(table, options):
            part = sheets.reader.read_sheet(sheet)
            columns = {name: sheet.read(name) for name in sheet.columns if filters}
            kept = _passing([{name: columns[name][at] for name in columns} for at in range(len(part.rows))], filters)
            rows = [row for row, passes in zip(part.rows, kept, strict=True) if passes]
            yield replace(part, rows=[row for row in rows if not (is_own and row.path) or is_own(table, row.path)])


def _passing(records: list[dict[str, Any]], filters: Any) -> list[bool]:
    """Which records the `filters` of a README keep."""
    if not filters or not records:
        return [True] * len(records)
    from pyarrow import ArrowException, Table, parquet

    try:
        table = Table.from_pylist([each | {"": number} for number, each in enumerate(records)])
        kept = set(table.filter(parquet.filters_to_expression(filters)).column("").to_pylist())
    except (ArrowException, ValueError) as error:
        raise UserError(
            f"Cannot apply the README.md's filters {filters}: {first_line(error)}. The cells of a CSV are text."
        ) from error
    return [number in kept for number in range(len(records))]


def _is_media(file: str, layout: Layout) -> bool:
    return splitext(file)[1].lower() in layout.extensions


def _is_metadata(file: str, names: Sequence[str] = ()) -> bool:
    name = basename(file)
    return name in names if names else bool(_METADATA.fullmatch(name)) and extension(name) in EXTENSIONS


def _with_targets(metadata: list[str], sheets: Sheets, layout: Layout, options: Mapping[str, Any]) -> list[str]:
    """Nothing if class folders are left to give the labels, as beside metadata that has only captions."""
    if not metadata or not layout.has_classes or layout.target.is_given:
        return metadata
    if layout.labels and layout.labels.label_columns:
        return metadata
    columns = next(sheets.of_file(metadata[0], options, peeks=True)).columns
    if layout.media.find(columns) and names_targets(columns, layout):
        return metadata
    sheets.notice(f"{metadata[0]} does not give files and their labels, so the folders' names are the classes.")
    return []


def _note_undescribed(files: Iterable[str], metadata: Sequence[str], sheets: Sheets, layout: Layout) -> None:
    described = tuple({f"{dirname(each)}/" for each in metadata})
    folders = sorted({dirname(file) for file in files if _is_media(file, layout)})
    if bare := [each for each in folders if not f"{each}/".startswith(described)]:
        sheets.notice(f"These folders have no metadata, so only what another's names is read: {listing(bare, 3)}.")


def _note_others(files: Sequence[str], sheets: Sheets, layout: Layout) -> None:
    if files:
        sheets.notice(f"Not read, since the extension names no {layout.noun}: {listing(files, 3)}.")


def _require_classes(folder: str, has_folders: bool, layout: Layout) -> None:
    if not layout.has_classes:
        column = layout.target.names[0]
        raise UserError(f"{folder} has no metadata.csv. Add one with the columns file_name and {column}.")
    if layout.labels and layout.labels.label_columns:
        raise UserError(f"{folder} has no metadata.csv. Add one, or leave out --label_columns for a folder per class.")
    if not has_folders:
        raise UserError(f"{folder} has no class folders. Put each class in a folder of its own, or add a metadata.csv.")


def _kinds_of_split(names: Sequence[str]) -> dict[int, str]:
    """The first folder for training (1), for validation (2) and for testing (3)."""
    return {found.lastindex or 0: name for name in reversed(names) if (found := _SPLIT_NAME.fullmatch(name))}


def _question_splits(
    folder: str, names: Sequence[str], is_nested: bool, sheets: Sheets, is_named: bool = False
) -> None:
    """One class may well be called train, and two test_positive and test_negative."""
    kinds, like = _kinds_of_split(names), list(filter(_SPLIT_NAME.fullmatch, names))
    are_all = len(like) == len(names)
    if (len(kinds) > 1 and (are_all or is_nested)) or (len(names) == 1 and like and not is_named):
        is_here = not is_remote(folder) and all(Path(folder, name).is_dir() for name in like)
        way = "Name each" if is_here else "Put them into plain folders on this machine, and name each"
        first, *rest = (join(folder if is_here else "", kinds[kind]) for kind in sorted(kinds))
        raise UserError(
            f"{folder} holds splits ({listing(like)}), not classes. {way}, as in --train_dir {first}"
            f"{f' --validation_dir {rest[0]}' if rest else ''}. If they are classes, list the files in a --train_file."
        )
    if len(kinds) > 1:
        sheets.notice(f"In {folder}, the folders {listing(like)} are taken for classes, and not for splits.")
