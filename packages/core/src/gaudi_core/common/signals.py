"""Requests to stop, and saying where a process is that does not heed one."""

import faulthandler
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gaudi_core.common.console import say

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SECONDS_TO_HEED = 5  # `docker stop` kills after 10, and Slurm and Kubernetes after 30
_SECONDS_TO_SAVE = 20
_FRAMES = 12
_STANDARD_ERROR = 2


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _tell() -> None:
    faulthandler.register(signal.SIGTERM, _STANDARD_ERROR, all_threads=False, chain=True)


@contextmanager
def telling_where() -> Iterator[None]:
    """Within it, SIGTERM prints the stack before it ends the process, also if that is stuck outside Python."""
    with ExitStack() as stack:
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            _tell()
            stack.callback(faulthandler.unregister, signal.SIGTERM)
        yield


class StopRequest:
    """A second Ctrl-C interrupts at once. SIGTERM may come twice, from a scheduler and from a launcher."""

    number = 0
    """Of the last signal."""
    is_heeded = False

    @contextmanager
    def listening(self, who: str) -> Iterator[None]:
        """Within it, a signal is only noted."""
        with ExitStack() as stack:
            if _is_main_thread():
                if faulthandler.unregister(signal.SIGTERM):  # type: ignore[func-returns-value]
                    stack.callback(_tell)
                for number in (each for each in STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN):
                    stack.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
                # A handler waits for the main thread, which may be what hangs. This is written to at once.
                reader, writer = map(stack.enter_context, socket.socketpair())
                writer.setblocking(False)
                watcher = threading.Thread(target=self._watch, args=(reader, who), daemon=True, name="signals")
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(writer.shutdown, socket.SHUT_WR)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            yield

    def _note(self, number: int, _: object) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number

    def _watch(self, reader: socket.socket, who: str) -> None:
        while (number := reader.recv(1)) and number[0] not in STOP_SIGNALS:
            pass
        for seconds in (_SECONDS_TO_HEED, _SECONDS_TO_SAVE):
            while select.select([reader], [], [], seconds)[0]:
                if not reader.recv(1024):
                    return
            if not self.is_heeded:
                break
        say(f"{who} got {signal.Signals(number[0]).name}, and has not stopped yet.\n{_stacks()}", on_any_rank=True)


def _stacks() -> str:
    """Of the main thread, and of those that are making a batch."""
    frames, parts = sys._current_frames(), []
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        is_loading = thread.name.startswith("prefetch") and frame and frame.f_code.co_name != "_worker"
        if is_loading or thread is threading.main_thread():
            parts += [f"{thread.name} is here:\n", *traceback.format_stack(frame, _FRAMES)]
    return "".join(parts).rstrip()
