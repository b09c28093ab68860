"""Making one rank's error that of all, so that they can still act together. Importing it loads no torch."""

import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar
from unittest import mock

from gaudi_core.common.errors import Diverged, FullDisk, UserError
from gaudi_core.runtime.world import alone, current_world

Item = TypeVar("Item")

_SHARED = "_is_raised_on_all_ranks"
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")
_SECONDS_FOR_THE_MAIN_RANK = 2


def is_shared(error: BaseException) -> bool:
    """Whether every rank is raising, from the same place."""
    return current_world().size == 1 or getattr(error, _SHARED, getattr(error.__cause__, _SHARED, False))


def is_lost_peer(error: BaseException) -> bool:
    """That is only ever a symptom."""
    is_theirs = isinstance(error, RuntimeError) and not getattr(error, _SHARED, False)
    return is_theirs and any(phrase in str(error) for phrase in _LOST_PEER)


def share(error: Exception | None) -> None:
    """All ranks must call. If one has an error, all raise."""
    told = None
    if error is not None:
        kind = next((each for each in (FullDisk, Diverged, UserError) if isinstance(error, each)), RuntimeError)
        told = kind, "".join(traceback.format_exception(error)) if kind is RuntimeError else str(error)
    for rank, theirs in enumerate(current_world().gather(told)):
        if theirs:
            error = theirs[0](f"On rank {rank}: {theirs[1]}") if error is None else error
            setattr(error, _SHARED, True)
            raise error


@contextmanager
def failing_together(*kinds: type[Exception]) -> Iterator[None]:
    """All ranks must enter, and none may wait within it for one that has raised one of `kinds`."""
    try:
        yield
    except kinds as error:
        if hasattr(error, _SHARED) or is_lost_peer(error):
            raise
        share(error)
    share(None)


@contextmanager
def failing_apart() -> Iterator[None]:
    """The other ranks may be waiting on their devices for this one, so it must not wait for them with an error."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_SHARED, False)
        raise


def in_step(items: Iterable[Item], count: int) -> Iterator[Item]:
    """No rank gets its next item unless all do."""
    items = iter(items)
    for _ in range(count):
        with failing_together(Exception):
            item = next(items)
        yield item


def by_one_rank(name: str, work: Callable[[], str], timeout: int) -> str:
    """Of the ranks that call, one on the first machine does `work`, alone. The others wait, and get its result too."""
    from torch.distributed.distributed_c10d import _get_default_store

    world, store = current_world(), _get_default_store()
    key = f"gaudi/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"
    time.sleep(0 if world.is_main else _SECONDS_FOR_THE_MAIN_RANK)
    may = world.rank == world.local_rank
    if not (claims := store.add(key, int(may))):
        return ""
    if may and claims == 1:
        result = ""
        try:
            # transformers would write nothing on a rank other than the first.
            with alone(), mock.patch("torch.distributed.is_initialized", return_value=False):
                result = work()
        finally:
            store.set(f"{key}/done", result)
        return result
    store.wait([f"{key}/done"], timedelta(seconds=timeout))
    return store.get(f"{key}/done").decode()
