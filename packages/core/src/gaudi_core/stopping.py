"""Turning SIGTERM and Ctrl-C into a request that the loop meets between two steps. Nothing here imports torch."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Stopped(KeyboardInterrupt):
    """Training has ended early, on request, and its checkpoint is written."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = 128 + number


@dataclass
class StopRequest:
    number: int = 0
    """Of the signal, once one has come."""


@contextmanager
def stop_requests(has_peers: bool) -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once. SIGTERM may come twice, from a scheduler and from a launcher."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if request.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = number

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, note) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield request
    except RuntimeError:
        if has_peers and request.number:  # a launcher's answer to another rank's failure, of which this is the symptom
            os._exit(128 + request.number)
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
