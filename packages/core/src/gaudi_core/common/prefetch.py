"""Host work that runs ahead of the device."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

__all__ = ["one_ahead", "prefetch"]

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map(work, items)`, in order, computed a few items ahead in background threads.

    With no threads it is computed on demand. `work` must stay off the device: a flush from another thread
    breaks an HPU graph capture.
    """
    if threads == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="prefetch")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_background(items: Iterator[Item]) -> Generator[Item, None, None]:
    """A thread makes the next item while this one is in use."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        coming = pool.submit(lambda: list(islice(items, 1)))
        while made := coming.result():
            coming = pool.submit(lambda: list(islice(items, 1)))
            yield made.pop()


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Gives each item only once the next has been made."""
    items = iter(items)
    held = list(islice(items, 1))
    for item in items:
        held.append(item)
        yield held.pop(0)
    yield from held
