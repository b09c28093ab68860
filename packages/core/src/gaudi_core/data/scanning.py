"""Opening every row's media once, before any training, so that all faults are named together."""

import os
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.prefetch import prefetch
from gaudi_core.common.progress import track
from gaudi_core.data.rows import Fault, Row, list_faults

__all__ = ["report_faulty_inputs", "scan_files", "scan_rows"]

Usable = TypeVar("Usable")

_LEAST_TURNS = 64
_MOST_ROWS_PER_TURN = 32


def scan_rows(
    inspect: Callable[[Row], Usable | Fault], rows: Sequence[Row], label: str, threads: int | None, hidden: bool
) -> tuple[list[Usable], list[Fault]]:
    """Inspect every row in threads, and sort the results into usable and faulty."""

    def check(row: Row) -> Usable | Fault:
        return Fault(row.name, row.fault) if row.fault else inspect(row)

    threads = threads or min(16, os.cpu_count() or 1)
    # Handing a thread its work costs as much as recalling a row. Few rows may be long ones, and go one by one.
    size = min(max(len(rows) // (_LEAST_TURNS * threads), 1), _MOST_ROWS_PER_TURN)
    groups = (rows[start : start + size] for start in range(0, len(rows), size))
    results = prefetch(lambda group: [check(row) for row in group], groups, threads)
    checked = list(track(chain.from_iterable(results), label, len(rows), hidden=hidden))
    faults = [each for each in checked if isinstance(each, Fault)]
    return [each for each in checked if not isinstance(each, Fault)], faults


def scan_files(
    scan: Callable[[Sequence[Row]], tuple[list[Usable], list[Fault]]], files: Sequence[str | Row], skips: bool = False
) -> list[Usable]:
    """One result for each file, or an error that names the faulty ones. With `skips`, those are left out."""
    usable, faults = scan([Row.of_file(Path(each), name=each) if isinstance(each, str) else each for each in files])
    report_faulty_inputs(faults, len(usable), skips, "files")
    return usable


def report_faulty_inputs(faults: Sequence[Fault], usable: int, skips: bool, noun: str) -> None:
    """For a command that has no output folder, and so no skipped.csv: the notice names every one."""
    if faults and skips and usable:
        lines = "".join(f"\n  {fault.row}: {fault.reason}" for fault in faults)
        notice(f"Leaving out {len(faults)} of {len(faults) + usable} {noun}:{lines}")
    elif faults:
        cure = "Mend them, leave them out, or add --skip_bad_samples." if usable else "Mend them, or give others."
        raise UserError(f"{'Some' if usable else 'The'} {noun} cannot be used:\n  {list_faults(faults)}\n{cure}")
