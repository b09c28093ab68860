"""Messages for people. They go to standard error, so that standard output holds results alone."""

import os
import sys


def is_heard() -> bool:
    """Of several ranks, the first speaks for all."""
    launched = os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    return not launched or (os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or "0") == "0"


def say(message: str) -> None:
    if is_heard():
        print(message, file=sys.stderr, flush=True)


def notice(message: str) -> None:
    """Announce something that differs from what the user asked for or might assume."""
    say(f"note: {message}")
