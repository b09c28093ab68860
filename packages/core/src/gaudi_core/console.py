"""Messages for people. They go to standard error, so that standard output holds results alone."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def notice(message: str) -> None:
    """Announce something that differs from what the user asked for or might assume."""
    say(f"note: {message}")
