"""Processes that run one at a time. Each has the machine until it stops itself or ends."""

import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.1


class Usage(NamedTuple):
    seconds: float
    """Of its own turns."""
    resident_gb: float


def take_turns(commands: Mapping[str, list[str]], limit: float | None = None) -> dict[str, Usage | None]:
    """None for one that fails, or is ended after `limit` seconds."""
    running: dict[str, int] = {}
    seconds = dict.fromkeys(commands, 0.0)
    ended: dict[str, Usage | None] = {}
    try:
        while waiting := [name for name in commands if name not in ended]:
            for name in waiting:
                started, command = time.perf_counter(), commands[name]
                if name in running:
                    os.kill(running[name], signal.SIGCONT)
                else:
                    to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
                    running[name] = os.posix_spawn(command[0], command, os.environ, file_actions=to_stderr)
                status, resident_gb = _wait(running[name], None if limit is None else started + limit - seconds[name])
                seconds[name] += time.perf_counter() - started
                if not os.WIFSTOPPED(status):
                    del running[name]
                    if os.WIFSIGNALED(status):  # which leaves no message of its own
                        print(f"bench: {name} was ended by {signal.Signals(os.WTERMSIG(status)).name}", file=sys.stderr)
                    ended[name] = None if status else Usage(seconds[name], resident_gb)
    finally:
        for process in running.values():  # a stopped one would not hear of Ctrl-C
            kill_with_children(process)
    return ended


def _wait(process: int, deadline: float | None) -> tuple[int, float]:
    while not (found := os.wait4(process, os.WUNTRACED | (0 if deadline is None else os.WNOHANG)))[0]:
        time.sleep(_POLL_SECONDS)
        if deadline is not None and time.perf_counter() > deadline:
            kill_with_children(process)
            deadline = None
    return found[1], found[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30


def kill_with_children(pid: int) -> None:
    """A compiler's workers would go on into the next side's time."""
    with suppress(psutil.NoSuchProcess):  # it has just ended by itself
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
