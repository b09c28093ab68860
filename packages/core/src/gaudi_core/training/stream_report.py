"""What a streamed run says of its later rows: their faults in `skipped.csv`, and the notices of their check."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.errors import FullDisk, listing
from gaudi_core.common.files import append_to_table, write_table
from gaudi_core.data.rows import Fault

SKIPPED_NAME = "skipped.csv"
_COLUMNS = ("row", "reason")
_LETTERS_OF_A_KIND = 24


class StreamReport:
    """Its memory does not grow with the stream."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._kinds: Counter[str] = Counter()
        self._unshown = 0
        self.failure: Exception | None = None
        """Of the main rank alone, which must not leave the others at a window."""

    def open(self, output: Path, known: Sequence[Fault], earlier: Path | None, count: int) -> None:
        """On the main rank. `count` more rows were listed in the folder `earlier` up to the checkpoint."""
        self._path = output / SKIPPED_NAME
        names = {each.row for each in known}
        listed = (row for row in _listed(earlier) if row and not {row[0], row[0].removeprefix("'")} & names)
        kept = list(islice(listed, count))
        if len(kept) < count:
            notice(
                f"{count - len(kept)} rows that were left out before the checkpoint are no longer in {SKIPPED_NAME}."
            )
        if known or kept:
            write_table(self._path, _COLUMNS, chain(known, kept))
        else:
            self._path.unlink(missing_ok=True)

    def add(self, skipped: Sequence[Fault], notices: Sequence[tuple[str, str]]) -> None:
        """Of one window. A kind of notice is shown for its 1st window, its 2nd, its 4th and so on."""
        if skipped:
            if self._path:
                try:
                    append_to_table(self._path, _COLUMNS, skipped)
                except (OSError, FullDisk) as error:
                    self.failure = error
            lines = listing([f"{each.row}: {each.reason}" for each in skipped], 3, "\n  ")
            notices = [*notices, ("the stream", f"Leaving out rows, which {SKIPPED_NAME} lists:\n  {lines}")]
        kinds = [re.sub(r"[\W\d]", "", text)[:_LETTERS_OF_A_KIND] for _, text in notices]
        self._kinds.update(set(kinds))
        for index, (kind, (place, text)) in enumerate(zip(kinds, notices, strict=True)):
            if kinds.index(kind) == index and self._kinds[kind].bit_count() == 1:
                notice(f"In {place}: {text}")
            else:
                self._unshown += 1

    def close(self) -> None:
        if self._unshown:
            notice(f"{self._unshown} more notes on the stream's rows, of the kinds above, were not shown.")


def _listed(folder: Path | None) -> Iterator[list[str]]:
    if folder and (folder / SKIPPED_NAME).exists():
        with (folder / SKIPPED_NAME).open(encoding="utf-8", errors="replace", newline="") as file:
            yield from islice(csv.reader(file), 1, None)
