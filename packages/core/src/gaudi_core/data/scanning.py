"""Opening every row's media once, before any training, so that all faults are named together."""

import os
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

from gaudi_core.common.errors import UserError
from gaudi_core.common.prefetch import prefetch
from gaudi_core.common.progress import track
from gaudi_core.data.rows import Fault, Row, list_faults

__all__ = ["scan_files", "scan_rows"]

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


def scan_files(scan: Callable[[Sequence[Row]], tuple[list[Usable], list[Fault]]], files: Sequence[str]) -> list[Usable]:
    """One result for each file, or an error that names every faulty one."""
    usable, faults = scan([Row.of_file(Path(file), name=file) for file in files])
    if faults:
        raise UserError(f"Some files cannot be used:\n  {list_faults(faults)}\nMend them or leave them out.")
    return usable
