"""Streams and events. Work runs at once, so they only keep track of who would wait."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gaudi_sim.ledger import ledger
from gaudi_sim.recorder import recorder


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._is_timed = enable_timing
        self._host_time: float | None = None
        self._syncs_before = -1

    def record(self, stream: "Stream | None" = None) -> None:
        self._host_time, self._syncs_before = time.perf_counter(), ledger.totals["sync"]

    def wait(self, stream: "Stream | None" = None) -> None:
        """The device would wait, not the host."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        recorder.wait("Event.synchronize")

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds of the simulation on this host. They say nothing about a card."""
        if not (self._is_timed and end_event._is_timed):
            raise RuntimeError("Both events must be created with enable_timing=True")
        if self._host_time is None or end_event._host_time is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time")
        if end_event._syncs_before == ledger.totals["sync"]:  # nothing has waited for it yet
            recorder.wait("Event.elapsed_time")
        return (end_event._host_time - self._host_time) * 1000


class Stream:
    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.priority = priority

    def wait_event(self, event: Event) -> None:
        """The device would wait, not the host."""

    def wait_stream(self, stream: "Stream") -> None:
        """The device would wait, not the host."""

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        recorder.wait("Stream.synchronize")


_default = Stream()
_thread = threading.local()


def default_stream(device: object = None) -> Stream:
    return _default


def current_stream(device: object = None) -> Stream:
    return getattr(_thread, "stream", _default)


def set_stream(stream: Stream) -> None:
    _thread.stream = stream


@contextmanager
def stream(chosen: Stream | None) -> Iterator[None]:
    earlier = current_stream()
    _thread.stream = chosen or earlier
    try:
        yield
    finally:
        _thread.stream = earlier
