"""Keeping a job's processes together: when one fails, or the launcher dies, all stop.

Run as a module, it starts one machine's ranks from an order on standard input.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from gaudi_core.distributed.world import World
from gaudi_core.errors import UserError

WORDS_VARIABLE = "GAUDI_LAUNCH_WORDS"
_LIFELINE_VARIABLE = "GAUDI_LAUNCH_LIFELINE"
_POLL_SECONDS = 0.05
_SECONDS_TO_STOP = 10
_SECONDS_FOR_THE_MAIN_RANK = 4
_SECONDS_FOR_THE_CAUSE = 15
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")


class Child(NamedTuple):
    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    order: str = ""
    """Sent to its standard input, which then stays open for as long as the launcher lives."""


def workers(module: str, ranks: Sequence[Mapping[str, str]], variables: Mapping[str, str]) -> list[Child]:
    command = [sys.executable, "-m", module]
    return [Child(f"Rank {rank['RANK']}", command, {**variables, **rank, _LIFELINE_VARIABLE: "1"}) for rank in ranks]


def supervise(children: Sequence[Child]) -> int:
    """Returns the exit code of the first child that fails, or 0."""
    running: dict[subprocess.Popen[bytes], str] = {}
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for child in children:
            process = subprocess.Popen(
                child.command, stdin=subprocess.PIPE, env={**os.environ, **child.variables}, bufsize=0
            )
            running[process] = child.name
            assert process.stdin is not None
            with suppress(BrokenPipeError):  # its exit code follows
                process.stdin.write(child.order.encode())
        while True:
            codes = {process: process.poll() for process in running}
            for process, code in codes.items():
                if code:
                    if code != 2:  # a user's mistake has been explained
                        cause = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
                        print(f"{running[process]} {cause}, so the job stops.", file=sys.stderr)
                    return code if code > 0 else 128 - code
            if None not in codes.values():
                return 0
            time.sleep(_POLL_SECONDS)
    finally:
        _stop(list(running))
        signal.signal(signal.SIGTERM, earlier)


def _stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.communicate()


def launched_words() -> list[str] | None:
    """The command line, if our launcher started this process. From then on it ends when the launcher does."""
    if os.environ.pop(_LIFELINE_VARIABLE, None):
        _hold_lifeline(signal.SIGKILL)
    words: list[str] | None = json.loads(os.environ.pop(WORDS_VARIABLE, "null"))
    return words


def _hold_lifeline(number: int) -> None:
    """Standard input closes when the launcher, or the connection to it, is gone."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True, name="lifeline").start()


def end_rank(program: str, world: World, error: Exception) -> NoReturn:
    """Report a failure once. The launcher stops a rank that is waiting here as soon as another has ended.

    Most mistakes hit all ranks, so the main one speaks first. A lost connection is only ever a symptom.
    """
    is_symptom = any(phrase in str(error) for phrase in _LOST_PEER)
    time.sleep(_SECONDS_FOR_THE_CAUSE if is_symptom else 0 if world.is_main else _SECONDS_FOR_THE_MAIN_RANK)
    is_mistake = isinstance(error, UserError)
    text = str(error) if is_mistake else "\n" + "".join(traceback.format_exception(error))
    print(f"{program}: error{f' on rank {world.rank}' * (not world.is_main)}: {text}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(2 if is_mistake else 1)  # an orderly exit may wait for the other ranks


def _serve_machine() -> int:
    order = json.loads(sys.stdin.readline())
    _hold_lifeline(signal.SIGTERM)
    try:
        os.chdir(order["folder"])
    except OSError:
        print(f"{os.uname().nodename} has no folder {order['folder']}. Every machine needs it.", file=sys.stderr)
        return 2
    return supervise(workers(order["module"], order["ranks"], order["variables"]))


if __name__ == "__main__":
    sys.exit(_serve_machine())
