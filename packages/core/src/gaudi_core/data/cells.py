"""Numbers, marks for yes and no, and lists, as the cells of a table spell them."""

import ast
import json
import re
from collections.abc import Iterable

SEPARATORS = (",", ";", "|")
"""What usually stands between the labels in a cell."""

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
# 1,250.5 or 1.250,5 or 1 250,5: with both marks, neither is in doubt.
_GROUPED = re.compile(r"([-+]?[1-9][0-9]{0,2}([,. '])[0-9]{3}(?:\2[0-9]{3})*)(?!\2)[.,]([0-9]+)")
_LARGEST = 1e18  # its square still fits a float32
_YES, _NO = ("true", "yes", "y", "x"), ("false", "no", "n")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_LIST = re.compile(rf"[\[({{] ?(?:(?:{_QUOTED}) ?,? ?)+[\])}}]")


def as_number(text: str, decimal_comma: bool = False) -> float | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED.fullmatch(text):
        text = f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
    text = text.replace(",", ".") if decimal_comma else text
    return float(text) if _NUMBER.fullmatch(text) and abs(float(text)) < _LARGEST else None


def has_decimal_commas(texts: Iterable[str]) -> bool:
    """Only if some cell shows it: 1,250 alone may as well be over a thousand."""
    numbers = [
        text for text in texts if as_number(text, decimal_comma=True) is not None and not _GROUPED.fullmatch(text)
    ]
    shows_it = any("," in text and not _THOUSANDS.fullmatch(text) for text in numbers)
    return shows_it and not any("." in text for text in numbers)


def as_mark(text: str) -> float | None:
    """1 for yes and 0 for no. Any other number stays as it is."""
    return 1.0 if text.casefold() in _YES else 0.0 if text.casefold() in _NO else as_number(text)


def are_marks(texts: Iterable[str]) -> bool:
    """Whether most of the filled cells say yes or no. A mistake in the others is then named, row by row."""
    marks = [as_mark(text) in (-1, 0, 1) for text in texts if text]
    return 2 * sum(marks) > len(marks)


def as_list(text: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy prints one, or as `[a, b]`."""
    if text in ("()", "{}", "set()"):
        return []
    try:
        if _QUOTED_LIST.fullmatch(text):  # item by item, as Python would join the items of NumPy's ['a' 'b']
            return [
                json.loads(each) if each[0] == '"' else ast.literal_eval(each) for each in re.findall(_QUOTED, text)
            ]
    except (ValueError, SyntaxError):
        return None
    if not (inner := re.fullmatch(r"\[([^\[\]]*)\]", text)):
        return None
    words = inner[1].split()
    return words if all(as_mark(word) is not None for word in words) else re.split("[,;]", inner[1])
