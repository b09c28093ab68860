"""From the cells of a split's rows to their targets, once the kind of problem is known."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelArguments, ProblemType
from gaudi_core.data.cells import SEPARATORS, are_marks, as_list, as_mark, as_number, has_decimal_commas
from gaudi_core.data.labels import class_names, note_twins
from gaudi_core.data.rows import Cells, Column, Row, Split, as_text, in_order

Values = dict[str, float]

_BROKEN_LIST = re.compile(r"""\[ ?['"]|['"] ?\]""")


class _Unusable(Exception):
    """Why a row's labels cannot be used."""


def read_targets(
    split: Split, problem: ProblemType, args: LabelArguments, names: Sequence[str] | None = None
) -> tuple[Split, list[str]]:
    """The split with its rows' targets, and the names of the outputs: `names`, or else those that the split has."""
    if problem == SINGLE_LABEL and all(row.cells is None or row.cells.form == "cell" for row in split.rows):
        return split, list(names or class_names(split))
    separator = args.label_separator or (_find_separator(split, names) if problem == MULTI_LABEL else None)
    cells = {at: _cells(row, separator, names) for at, row in enumerate(split.rows) if not row.fault}
    filled = [each for each in cells.values() if each.form != "cell" or each.items[0]]
    if problem == REGRESSION or (split.class_names is None and _have_places(filled, names)):
        found, read = _by_place(filled, problem, args, names)
    else:
        found, read = list(names or split.class_names or in_order(_labels(filled))), _by_name
    if not found:
        faults = [f" {row.name}: {row.fault}." for row in split.rows if row.fault]
        raise UserError(f"The training data has no labels. Give some.{''.join(faults[:1])}")
    known = dict.fromkeys(found)

    def complete(row: Row, own: Cells) -> Row:
        try:
            if own.form == "cell" and not own.items[0]:
                raise _Unusable("it has no label" + "; write [] if none applies" * (problem == MULTI_LABEL))
            if any(_BROKEN_LIST.search(item) for item in own.items):
                raise _Unusable(f"its labels {row.target or listing(own.items)!r} are not a whole list")
            values = {name: value for name, value in read(own).items() if value}
            if unknown := [name for name in values if name not in known]:
                raise _Unusable(f"its label {unknown[0]!r} is not among the classes ({listing(found, 5)})")
            if problem != SINGLE_LABEL:
                return replace(row, values=tuple(values.items()))
            if list(values.values()) != [1]:
                raise _Unusable(f"it has {len(values)} labels, where --problem_type {SINGLE_LABEL} takes one")
            return replace(row, target=next(iter(values)))
        except _Unusable as error:
            return replace(row, fault=str(error))

    rows = [complete(row, cells[at]) if at in cells else row for at, row in enumerate(split.rows)]
    if names is None and problem == SINGLE_LABEL:
        return Split(rows, found), class_names(Split(rows, found))
    if names is None:
        note_twins(found)
        spaced = [name for name in found if " " in name and set(name.split()) & set(found)]
        if problem == MULTI_LABEL and spaced and not separator and all(each.form == "cell" for each in filled):
            raise UserError(
                f"{spaced[0]!r} may be one label or several. Add --label_separator ' ', or ';' if it is one."
            )
    return replace(split, rows=rows), found


def _find_separator(split: Split, names: Sequence[str] | None) -> str | None:
    texts = {row.target for row in split.rows if row.cells and not row.fault} - {*(names or split.class_names or ())}
    found = [each for each in SEPARATORS if any(each in text and as_list(text) is None for text in texts)]
    if len(found) > 1:
        raise UserError(
            f"The labels hold {' and '.join(map(repr, found))}. Say which parts them with --label_separator."
        )
    return next(iter(found), None)


def _cells(row: Row, separator: str | None, names: Sequence[str] | None) -> Cells:
    """With a list that is written as text taken apart."""
    cells = row.cells or Cells("cell", ("score",), (row.target,))
    if cells.form != "cell" or row.target in (names or ()):
        return cells
    items = as_list(row.target)
    if separator and separator in row.target and (items is None or items == [row.target[1:-1]]):
        items = (items or [row.target])[0].split(separator)
    return cells if items is None else Cells("list", cells.columns, tuple(map(as_text, items)))


def _labels(cells: Iterable[Cells]) -> Iterable[str]:
    return (item for each in cells for item in each.items if item and not _BROKEN_LIST.search(item))


def _by_name(cells: Cells) -> Values:
    return dict.fromkeys(_labels([cells]), 1.0)


def _have_places(cells: Sequence[Cells], names: Sequence[str] | None) -> bool:
    """Whether a cell's place names its label, as in [0, 1, 1], and not its text, as in [2, 5]."""
    texts = list(_labels(cells))
    numbers = [as_number(text, decimal_comma=True) for text in texts]
    if any(each.form == "columns" for each in cells):
        return not texts or are_marks(texts) or 2 * numbers.count(None) < len(numbers)
    lengths = {len(each.items) for each in cells}
    is_even = len(lengths) == 1 and min(lengths) > 1 and (names is None or lengths == {len(names)})
    if is_even and all(each is not None and 0 <= each <= 1 for each in numbers):
        return True
    repeats = [len(set(each.items)) < len(each.items) for each in cells]
    are_booleans = {text.casefold() for text in texts} == {"true", "false"}
    return are_booleans or (are_marks(texts) and 2 * sum(repeats) > len(repeats))


def _by_place(
    cells: Sequence[Cells], problem: ProblemType, args: LabelArguments, names: Sequence[str] | None
) -> tuple[list[str], Callable[[Cells], Values]]:
    """The outputs' names, and how to read a row that has a value for each."""
    texts = {item for each in cells for item in each.items}
    comma = has_decimal_commas(texts)
    found = list(names or _own_names(cells, args))
    # Some tables say no with -1 or an empty cell. Beside a 0, these mean "not known".
    marks = set(map(as_mark, texts))
    other_no = None if 0 in marks else -1 if -1 in marks else ""

    def value(name: str, text: str) -> float:
        number = as_number(text, comma)
        if problem == REGRESSION:
            if number is None:
                raise _Unusable(f"its {name} {text!r} is not a plain number, such as 1250 or 1.25")
            return number
        number = as_mark(text) if number is None else number
        if other_no is not None and other_no in (text, number):
            return 0.0
        if number is None or not 0 <= number <= 1:
            raise _Unusable(f"its {name} is {text!r}, not 0 or 1; for scores, add --problem_type {REGRESSION}")
        return number

    headers = {each.columns for each in cells if each.form == "columns"}
    places = {header: _match(header, found, says_unused=names is not None) for header in headers}
    numbered = [str(index) for index in range(len(found))]
    listed = numbered if set(numbered) == set(found) else found

    def read(own: Cells) -> Values:
        if own.form == "columns":
            return {name: value(name, own.items[at]) for name, at in places[own.columns].items()}
        if len(own.items) != len(found):
            raise _Unusable(f"it has {len(own.items)} values, not {len(found)}")
        return {name: value(own.columns[0], text) for name, text in zip(listed, own.items, strict=True)}

    return found, read


def _own_names(cells: Sequence[Cells], args: LabelArguments) -> list[str]:
    if not cells:
        return []
    if cells[0].form == "columns":
        filled = {name for each in cells for name, item in zip(each.columns, each.items, strict=False) if item}
        empty = [] if args.label_columns else [name for name in cells[0].columns if name not in filled]
        if empty:
            notice(f"These columns are empty, and not taken for labels (--label_columns): {listing(empty)}.")
        return [name for name in cells[0].columns if name not in empty]
    ((width, _),) = Counter(len(each.items) for each in cells).most_common(1)
    return list(cells[0].columns) if width == 1 else [str(index) for index in range(width)]


def _match(columns: Sequence[str], names: Sequence[str], says_unused: bool) -> dict[str, int]:
    """Where each output's column is. A head without names takes them in order."""
    if len(columns) == len(names) and list(names) == [f"LABEL_{index}" for index in range(len(names))]:
        return {name: index for index, name in enumerate(names)}
    found = {name: Column((name,), "").find(columns) for name in names}
    if missing := [name for name, column in found.items() if column is None]:
        raise UserError(
            f"A table has no column for the label {missing[0]!r}. Its label columns are {listing(columns)}. "
            "Give every split a column for each of the model's labels, and name them with --label_columns."
        )
    if says_unused and (unused := [column for column in columns if column not in found.values()]):
        notice(f"The model has no output for these columns, which are not scored: {listing(unused)}.")
    return {name: columns.index(column) for name, column in found.items() if column}
