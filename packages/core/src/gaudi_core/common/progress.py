"""A progress bar with the time left, or a line now and then where there is no terminal."""

import time
from collections.abc import Generator, Iterable
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from gaudi_core.common.console import is_main_process, say

__all__ = ["track"]

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 30
_console = Console(stderr=True)  # one console, so that an evaluation's bar nests under the training bar


def track(
    items: Iterable[Item], label: str, total: int, done: int = 0, hidden: bool = False
) -> Generator[Item, None, None]:
    """Pass the items on, and show the progress on the main rank."""
    if hidden or not is_main_process():
        yield from items
    elif _console.is_terminal:
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "so far,", TimeRemainingColumn(), "left")
        with Progress(
            TextColumn(label, markup=False),
            *columns,
            console=_console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=300,
        ) as bar:
            job = bar.add_task(label, total=total, completed=done)
            for item in items:
                yield item
                bar.advance(job)
    else:
        started = last_line = time.monotonic()
        for count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - last_line >= _SECONDS_BETWEEN_LINES:
                left = timedelta(seconds=round((now - started) / count * (total - done - count)))
                say(f"{label} {done + count}/{total}, {left} left")
                last_line = now
