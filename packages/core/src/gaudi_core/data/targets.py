"""Which columns of a table hold its rows' targets, and what their cells say."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.cells import are_marks
from gaudi_core.data.rows import Cells, Column, Layout, Row, Sheet, as_text


def _named(names: Sequence[str], layout: Layout) -> list[Column]:
    """What `--label_columns` asks for, with spaces or commas between the names."""
    given = (layout.labels.label_columns or []) if layout.labels else []
    if given and layout.target.is_given:
        raise UserError(f"Both --label_columns and {layout.target.flag} are given. Keep one.")
    parts = [part for each in given for part in ([each] if Column((each,), "").find(names) else each.split(","))]
    return [Column((part,), "--label_columns") for part in dict.fromkeys(parts) if part.strip()]


def target_columns(names: Sequence[str], layout: Layout) -> list[str]:
    """Those of `names` that the flags or the usual names point to."""
    return [found for column in _named(names, layout) or [layout.target] if (found := column.find(names))]


def target_column(names: Sequence[str], layout: Layout) -> str | None:
    found = target_columns(names, layout)
    return found[0] if len(found) == 1 else None


def names_targets(header: Sequence[str], layout: Layout) -> bool:
    """Whether a line that names the media's column can be the header."""
    return bool(target_columns(header, layout) or (layout.labels and sum(map(bool, header)) > 2))


def with_targets(rows: Sequence[Row], sheet: Sheet, spare: Sequence[str], layout: Layout) -> list[Row]:
    """`spare` are the columns that hold neither media nor times."""
    wanted = _named(sheet.columns, layout)
    if not wanted and layout.labels and not (layout.target.is_given or layout.target.find(sheet.columns)):
        wanted = sheet.once("marked", lambda: _marked(sheet, spare))
    hint = ", or several with --label_columns" if layout.labels else ""
    wanted = wanted or [replace(layout.target, flag=layout.target.flag + hint)]
    found = list(dict.fromkeys(column.require(sheet.columns, sheet.source) for column in wanted))
    names, cells = tuple(map(as_text, found)), zip(*map(sheet.read, found), strict=True)
    return [_with_target(row, names, values, layout) for row, values in zip(rows, cells, strict=True)]


def _marked(sheet: Sheet, spare: Sequence[str]) -> list[Column]:
    """The columns that say yes or no, if there are several."""
    texts = {name: [as_text(cell) for cell in sheet.read(name)] for name in spare if name.strip()}
    marked = [name for name, cells in texts.items() if are_marks(cells) or not any(cells)]
    if sum(any(texts[name]) for name in marked) < 2:
        return []
    others = [name for name in texts if name not in marked]
    if classes := [name for name in others if 1 < len(set(texts[name])) <= len(texts[name]) / 2]:
        raise UserError(
            f"In {sheet.source}, the labels may be the classes in {listing(classes)}, or the yes and no in "
            f"{listing(marked)}. Name one with --label_column_name, or several with --label_columns."
        )
    if others:
        notice(f"These columns of {sheet.source} are not taken for labels (--label_columns): {listing(others)}.")
    return [Column((name,), "--label_columns") for name in marked]


def _with_target(row: Row, names: tuple[str, ...], values: Sequence[Any], layout: Layout) -> Row:
    is_list = layout.labels is not None and len(values) == 1 and isinstance(values[0], list)
    items = values[0] if is_list else values
    if any(isinstance(item, list | dict) for item in items):
        allowed = "a value or a list of values" if layout.labels else "a single value"
        return replace(row, fault=row.fault or f"its {layout.target.names[0]} is not {allowed}")
    texts = tuple(map(as_text, items))
    if is_list or len(names) > 1:
        return replace(row, cells=Cells("list" if is_list else "columns", names, texts))
    return replace(row, target=texts[0], cells=Cells("cell", names, texts) if layout.labels else None)
