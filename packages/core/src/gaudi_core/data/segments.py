"""The columns that select part of a recording."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from gaudi_core.common.console import notice
from gaudi_core.common.errors import listing
from gaudi_core.data.cells import as_number, has_decimal_commas
from gaudi_core.data.rows import Column, Layout, Media, Row, Segment, Sheet, as_text
from gaudi_core.data.targets import target_columns

__all__ = ["ROUNDING_SECONDS"]

Role = Literal["start", "end", "duration"]

ROUNDING_SECONDS = 0.05
"""How far rounded times may lie from each other, or past a recording's end."""

_ROLES: dict[str, Role] = {"offset": "start", "start": "start", "end": "end", "duration": "duration"}
_EVENT_ROLES: dict[str, Role] = {"onset": "start", "offset": "end"}  # as annotations of sound events have them
_LOOKS_LIKE_START = re.compile(
    r"((segment|seg|time)[\W_]*)?(start|begin|offset|onset)([\W_]*(time|s|sec|secs|seconds|ms|sample|frame)\W*)?", re.I
)
_CLOCK = re.compile(r"(?:([0-9]{1,3}):)?([0-9]{1,4}):([0-5]?[0-9](?:[.,][0-9]+)?)")


def timing_columns(sheet: Sheet, spare: Sequence[str], layout: Layout) -> dict[str, Role]:
    """Empty where no column gives a start: a `duration` alone describes the whole recording."""
    if not layout.has_segments:
        return {}
    targets = target_columns(sheet.columns, layout)
    names = [name for name in spare if name not in targets]
    roles = _ROLES | (_EVENT_ROLES if all(Column((each,), "").find(names) for each in _EVENT_ROLES) else {})
    wanted = {Column((name,), ""): role for name, role in roles.items()}
    found = {column.require(names, sheet.source): role for column, role in wanted.items() if column.find(names)}
    if "start" in found.values():
        unused = [name for name in names if name not in found and _LOOKS_LIKE_START.fullmatch(name.strip())]
    else:
        unused, found = [name for name in names if name in found or _LOOKS_LIKE_START.fullmatch(name.strip())], {}
    if unused:
        sheet.notice(
            f"In {sheet.source}, nothing is selected by {listing([repr(name) for name in unused])}. Part of a "
            "recording is selected by the columns offset and duration, or start and end, in seconds."
        )
    return found


def with_segments(rows: list[Row], sheet: Sheet, timing: Mapping[str, Role]) -> list[Row]:
    if not timing:
        return rows
    texts = {name: [as_text(cell) for cell in sheet.read(name)] for name in timing}
    comma = has_decimal_commas(text for cells in texts.values() for text in cells)
    comma = sheet.once("decimal commas", lambda: comma) or comma
    filled = [{name: cells[at] for name, cells in texts.items() if cells[at]} for at in range(len(rows))]

    def sides(names: Iterable[str]) -> set[bool]:
        return {timing[name] == "start" for name in names}

    gaps = [row.name for row, own in zip(rows, filled, strict=True) if not row.fault and sides(own) != sides(timing)]
    if gaps:
        message = f"An empty time means the recording's own start or end, in {listing(gaps, 3, '; ')}."
        sheet.once("gaps", lambda: notice(message))
    return [_with_segment(row, own, timing, comma) for row, own in zip(rows, filled, strict=True)]


def _with_segment(row: Row, cells: Mapping[str, str], timing: Mapping[str, Role], decimal_comma: bool) -> Row:
    if row.fault or not cells:
        return row
    times: dict[Role, list[float]] = {"start": [], "end": [], "duration": []}
    for name, text in cells.items():
        if (seconds := _seconds(text, decimal_comma)) is None or seconds < 0:
            return replace(row, fault=f"its {name} {text!r} is not a time in seconds, such as 2.5 or 0:02.5")
        times[timing[name]].append(seconds)
    start = next(iter(times["start"]), 0.0)
    ends = times["end"] + [start + duration for duration in times["duration"]]
    given = listing([f"{name} {text}" for name, text in cells.items()])
    if _differ(times["start"]) or _differ(ends):
        return replace(row, fault=f"its times contradict each other ({given})")
    end = next(iter(ends), None)
    if end is not None and end <= start:
        return replace(row, fault=f"its segment does not end after it starts ({given})")
    part = f"from {start:.10g} s" if end is None else f"{start:.10g} to {end:.10g} s"
    return replace(row, load=partial(_load, row.load, start, end), part=part)


def _differ(times: Sequence[float]) -> bool:
    return bool(times) and max(times) - min(times) > ROUNDING_SECONDS


def _seconds(text: str, decimal_comma: bool) -> float | None:
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return as_number(text, decimal_comma)


def _load(recording: Callable[[], Media], start: float, end: float | None) -> Media:
    return Segment(recording=recording(), start=start, end=end)
