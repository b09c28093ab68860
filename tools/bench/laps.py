"""`python -m bench.laps FILE PARENT -m MODULE ...` runs a side, times its updates, and stops itself after each.

The parent then lets another side take an update, so all meet the same drifts in the machine's speed.
"""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


class Laps:
    def __init__(self, parent: int) -> None:
        self.seconds: list[float | None] = []
        """None for an update that compiled."""
        self.stopped_seconds = 0.0
        self._parent, self._graphs, self._since = parent, 0, time.perf_counter()

    def end(self, *_: object) -> None:
        ended, dynamo = time.perf_counter(), sys.modules.get("torch._dynamo.utils")
        graphs = dynamo.counters["stats"]["unique_graphs"] if dynamo else 0
        self.seconds.append(ended - self._since if graphs == self._graphs else None)
        if os.getppid() == self._parent:  # nobody else would continue it
            os.kill(os.getpid(), signal.SIGSTOP)  # which also holds the threads that load batches
        self._graphs, self._since = graphs, time.perf_counter()
        self.stopped_seconds += self._since - ended


def main(file: str, parent: str, _: str, module: str, *words: str) -> None:
    laps, sys.argv = Laps(int(parent)), [module, *words]
    register_optimizer_step_post_hook(laps.end)
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        Path(file).write_text(json.dumps({"laps": laps.seconds, "stopped_seconds": laps.stopped_seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
