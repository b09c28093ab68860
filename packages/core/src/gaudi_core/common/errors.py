"""The error for a mistake that the user can mend, and help in wording one."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

__all__ = ["FullDisk", "UserError", "first_line", "is_out_of_memory", "listing", "suggestion"]

# CUDA's words, the CPU's, and a Gaudi's for a tensor and for a graph's workspace.
_NO_MEMORY = ("out of memory", "can't allocate memory", "Allocation failed for size", "workspace Allocation of size")


class UserError(ValueError):
    """Bad input. The message names the cause and the cure; commands print it and exit with code 2."""


class FullDisk(UserError):
    """A write failed for lack of space."""


class Diverged(UserError):
    """Training has ruined the weights, so nothing may save them."""


class Stopped(KeyboardInterrupt):
    """Training has ended early, on a signal, and its checkpoint is written."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = 128 + number


_postponed: ContextVar[list[str] | None] = ContextVar("postponed", default=None)


def refuse(message: str) -> None:
    """Raise `UserError`: now, or at the end of `postponing`. The caller must be able to go on."""
    if (messages := _postponed.get()) is None:
        raise UserError(message)
    messages.append(message)


@contextmanager
def postponing() -> Iterator[None]:
    """So that a dry run shows its plan, and all that would stop it."""
    token = _postponed.set(messages := list[str]())
    try:
        yield
    except UserError as error:
        raise UserError("\n".join([*messages, str(error)])) from error
    finally:
        _postponed.reset(token)
    if messages:
        raise UserError("\n".join(messages))


def is_out_of_memory(error: BaseException) -> bool:
    """A Gaudi has no error class for it, and may wrap the words in those of the thread that failed."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the closest known word, or nothing when none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def listing(items: Sequence[str], most: int = 10, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside one of our messages."""
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
