"""Messages for people. They go to standard error, so that standard output holds results alone."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

from gaudi_core.common.errors import Stopped, UserError

__all__ = ["notice", "say", "show"]

# Terminal escapes, and the marks that reorder text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")
_SHORTEST_SECRET = 8  # hiding a word such as "True" would garble messages
_secrets: set[str] = set()
_held: ContextVar[list[str] | None] = ContextVar("held", default=None)


def keep_secret(value: str) -> None:
    """No later message will show it, not even inside a library's error."""
    if len(value.strip()) >= _SHORTEST_SECRET:
        _secrets.add(value.strip())


def is_main_process() -> bool:
    """Of several ranks, the first speaks for all."""
    launched = os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    return not launched or (os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or "0") == "0"


def say(message: str, on_any_rank: bool = False) -> None:
    """Print to standard error, on the main rank, with secrets hidden and control characters escaped."""
    if on_any_rank or is_main_process():
        for secret in _secrets:
            message = message.replace(secret, "***")
        write(_CONTROLS.sub(lambda found: repr(found[0])[1:-1], _HUB_TOKEN.sub("***", message)), sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """A line. A run outlives its reader, such as a `tee` that Ctrl-C has ended, and a log on a full disk."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        _discard(stream)


def show(text: str, end: str = "\n") -> None:
    """A command's result, on standard output. The command ends with its reader, such as `head`."""
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise Stopped(signal.SIGPIPE) from None
        raise UserError(f"Cannot write the results: {error.strerror}. Send them elsewhere.") from error


def _discard(stream: TextIO) -> None:
    """Later writes would fail too, also a library's and Python's last flush."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def notice(message: str) -> None:
    """Announce something that differs from what the user asked for or might assume."""
    if (held := _held.get()) is None:
        say(f"note: {message}")
    else:
        held.append(message)


@contextmanager
def holding_notices() -> Iterator[list[str]]:
    """Within it, this thread's notices go into the list, for work that is repeated too often to print them all."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
