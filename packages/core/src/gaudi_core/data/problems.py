"""Whether the training labels are classes, several labels to a row, or measurements."""

from collections import Counter
from collections.abc import Sequence

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ProblemType
from gaudi_core.data.cells import SEPARATORS, are_marks, as_list, as_number
from gaudi_core.data.rows import Split

_FEW_CLASSES = 10


def find_problem(split: Split) -> ProblemType:
    """Raises where the labels can as well be read in two ways."""
    cells = [row.cells for row in split.rows if row.cells and not row.fault]
    if any(each.form == "columns" for each in cells):
        texts = [text for each in cells for text in each.items if text]
        are_numbers = _most([as_number(text, decimal_comma=True) is not None for text in texts])
        return REGRESSION if _are_measurements(texts) or (are_numbers and not are_marks(texts)) else MULTI_LABEL
    lists = [each.items for each in cells if each.form == "list"]
    if split.class_names is not None or not cells:  # declared classes, or folders
        return MULTI_LABEL if lists else SINGLE_LABEL
    texts = [each.items[0] for each in cells if each.form == "cell" and each.items[0]]
    # One bare word in brackets, such as [noise], is the name of a class.
    lists += [tuple(items) for text in set(texts) if (items := as_list(text)) not in (None, [text[1:-1]])]
    if lists:
        return REGRESSION if _are_measurements([item.strip() for items in lists for item in items]) else MULTI_LABEL
    if _are_measurements(texts):
        if comma := next((text for text in texts if as_number(text) != as_number(text, decimal_comma=True)), None):
            raise UserError(
                f"The label {comma!r} may be a number with a decimal comma, two labels, or the name of a class. "
                f"Say which with --problem_type {REGRESSION}, {MULTI_LABEL} or {SINGLE_LABEL}."
            )
        return REGRESSION
    _question_lists(sorted(set(texts)))
    _question_numbers(texts)
    return SINGLE_LABEL


def _most(answers: Sequence[bool]) -> bool:
    return 2 * sum(answers) > len(answers)


def _are_measurements(texts: Sequence[str]) -> bool:
    """Whole numbers are not: they are the ids of classes."""
    numbers = [as_number(text, decimal_comma=True) for text in texts]
    return _most([each is not None for each in numbers]) and any(each and not each.is_integer() for each in numbers)


def _question_lists(names: Sequence[str]) -> None:
    """A class's name may hold a comma or a space. It looks like a list if its parts come again in other labels."""
    for separator in (*SEPARATORS, " "):
        parts = {name: frozenset(filter(None, map(str.strip, name.split(separator)))) for name in names}
        uses, sets = Counter(part for each in parts.values() for part in each), Counter(parts.values())
        joined = {name: each for name, each in parts.items() if len(each) > 1}
        plain = [name for name, each in joined.items() if sets[each] > 1 or not each.isdisjoint(parts)]
        if plain and separator != " ":
            raise UserError(
                f"The label {plain[0]!r} may be several labels, or the name of one class. "
                f"Say which with --problem_type {MULTI_LABEL} or {SINGLE_LABEL}."
            )
        is_shared = all if separator == " " else any
        if doubtful := [name for name, each in joined.items() if is_shared(uses[part] > 1 for part in each)]:
            notice(
                f"A label such as {doubtful[0]!r} is one class. If it is several, add --label_separator {separator!r}."
            )
            return


def _question_numbers(texts: Sequence[str]) -> None:
    names = set(texts)
    numbers = {as_number(name) for name in names}
    are_ids = any(numbers == set(range(first, first + len(names))) for first in (0, 1))
    is_sparse = len(names) > 2 and 2 * len(names) > len(texts)
    has_digits = _most([any(map(str.isdecimal, name)) for name in names])
    if (has_digits and is_sparse) or (None not in numbers and len(names) > _FEW_CLASSES and not are_ids):
        notice(
            f"The {len(texts)} training labels make {len(names)} classes. "
            f"If they are measurements, give plain numbers and --problem_type {REGRESSION}."
        )
