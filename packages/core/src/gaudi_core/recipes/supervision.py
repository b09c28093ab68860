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
from pathlib import Path
from typing import NamedTuple, NoReturn

from gaudi_core.common.console import is_main_process, say, write
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import write_json
from gaudi_core.common.signals import STOP_SIGNALS
from gaudi_core.runtime.failures import is_lost_peer
from gaudi_core.runtime.world import World

WORDS_VARIABLE = "GAUDI_LAUNCH_WORDS"
OUTCOME_VARIABLE = "GAUDI_LAUNCH_OUTCOME"
_POLL_SECONDS = 0.05
_SECONDS_TO_STOP = 10
_SECONDS_FOR_THE_MAIN_RANK = 4
_SECONDS_FOR_THE_CAUSE = 15


class Child(NamedTuple):
    """A process for the launcher to start and watch."""

    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    order: str = ""
    """Sent to its standard input, which then stays open for as long as the launcher lives."""


def module_command(module: str) -> list[str]:
    """As `python -m`, but a random.py in the working folder is not imported. Python 3.10 has no -P for that."""
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); import runpy; {run}"]


def workers(module: str, ranks: Sequence[Mapping[str, str]], variables: Mapping[str, str]) -> list[Child]:
    """One process for each rank on this machine. `ranks` holds each one's own variables."""
    return [Child(f"Rank {rank['RANK']}", module_command(module), {**variables, **rank}) for rank in ranks]


def supervise(children: Sequence[Child]) -> int:
    """Returns the exit code of the first child that fails, or 0."""
    running: dict[subprocess.Popen[bytes], str] = {}
    request = 0

    def pass_on(number: int, _: object) -> None:
        nonlocal request
        if request == number == signal.SIGINT:
            raise KeyboardInterrupt
        request = number
        for process in running:
            _send(process, "stop\n")

    numbers = [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    earlier = {number: signal.signal(number, pass_on) for number in numbers if is_main}
    try:
        for child in children:
            # In a session of its own, as ssh and mpirun would answer the terminal's Ctrl-C by killing the ranks.
            variables = {**os.environ, **child.variables}
            process = subprocess.Popen(child.command, 0, stdin=subprocess.PIPE, env=variables, start_new_session=True)
            _send(process, child.order)
            running[process] = child.name
        while True:
            codes = {process: process.poll() for process in running}
            for process, code in codes.items():
                if code:
                    if request and code in (-signal.SIGTERM, 128 + signal.SIGTERM):
                        return 128 + request
                    if code != 2:  # a user's mistake has been explained
                        cause = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
                        write(f"{running[process]} {cause}, so the job stops.", sys.stderr)
                    return code if code > 0 else 128 - code
            if None not in codes.values():
                return 0
            time.sleep(_POLL_SECONDS)
    finally:
        _stop(list(running))
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _send(process: "subprocess.Popen[bytes]", text: str) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError, ValueError):  # it has ended, and its exit code says why
        process.stdin.write(text.encode())


def _stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        assert process.stdin is not None
        process.stdin.close()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()


def launched_words() -> list[str] | None:
    """The command line, if our launcher started this process. From then on it ends when the launcher does."""
    words: list[str] | None = json.loads(os.environ.pop(WORDS_VARIABLE, "null"))
    if words and os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0":  # mpirun gives its input to one rank
        _hold_lifeline()
    return words


def _hold_lifeline() -> None:
    """A line on standard input asks for a stop. It closes when the job has failed, or the launcher is gone."""

    def watch() -> None:
        while os.read(0, 1024):
            os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True, name="lifeline").start()


def tell_caller(**outcome: object) -> None:
    """If a Python function has launched this rank. On another machine its folder does not exist."""
    path = os.environ.get(OUTCOME_VARIABLE)
    if path and (is_main_process() or "error" in outcome):
        with suppress(OSError):
            write_json(Path(path), outcome)


def end_rank(program: str, world: World, error: Exception) -> NoReturn:
    """Report a failure once. The launcher stops a rank that is waiting here as soon as another has ended.

    Most mistakes hit all ranks, so the main one speaks first. A lost connection is only ever a symptom.
    """
    time.sleep(_SECONDS_FOR_THE_CAUSE if is_lost_peer(error) else 0 if world.is_main else _SECONDS_FOR_THE_MAIN_RANK)
    is_mistake = isinstance(error, UserError)
    text = str(error) if is_mistake else "\n" + "".join(traceback.format_exception(error))
    tell_caller(error=text)
    say(f"{program}: error{f' on rank {world.rank}' * (not world.is_main)}: {text}", on_any_rank=True)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(2 if is_mistake else 1)  # an orderly exit may wait for the other ranks


def _serve_machine() -> int:
    order = json.loads(sys.stdin.readline())
    _hold_lifeline()
    try:
        os.chdir(order["folder"])
    except OSError:
        print(f"{os.uname().nodename} has no folder {order['folder']}. Every machine needs it.", file=sys.stderr)
        return 2
    return supervise(workers(order["module"], order["ranks"], order["variables"]))


if __name__ == "__main__":
    sys.exit(_serve_machine())
