"""Where graphs begin and end, and which of them are new.

Ops run at once. What is recorded is only the identity that decides whether a Gaudi would compile.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch

from gaudi_sim import settings
from gaudi_sim.ledger import Site, here, ledger


class Capture(Protocol):
    """An HPU graph that is being captured."""

    def check_stream(self) -> None: ...

    def append(self, rerun: Callable[[], object]) -> None: ...


class Recorder:
    def __init__(self) -> None:
        # Read once, on load, as the bridge does.
        self.is_lazy = settings.asks_for_lazy_mode()
        self._most_ops = int(os.environ.get("PT_HPU_MAX_COMPOUND_OP_SIZE") or 2**63)
        self.has_dynamic_shapes = settings.is_on("PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES")
        """Only reported. Graphs are counted as with static shapes."""
        self.capture: Capture | None = None
        self.optimizer_step: int | None = None
        """The number of the optimizer step that is running."""
        self._is_compiled = False
        self._graphs: set[int] = set()
        self._prefixes: set[int] = set()
        self._begin()

    def _begin(self) -> None:
        self._identity, self._ops = 0, 0
        self._slots: dict[int, int] = {}
        self._first_difference: Site | None = None
        self._phase: tuple[str, int] | None = None

    def slot(self, serial: int) -> int:
        """A storage's number within this graph, which is how data flow enters the identity."""
        return self._slots.setdefault(serial, len(self._slots))

    def record(self, name: str, signature: Hashable) -> None:
        self._identity = hash((self._identity, signature))
        self._ops += 1
        if self._identity not in self._prefixes:
            self._prefixes.add(self._identity)
            self._first_difference = self._first_difference or here(name)
        if self.is_lazy:
            self._check_phase()
        if self._ops >= self._most_ops if self.is_lazy else not self._is_compiled:
            self.flush()

    def _check_phase(self) -> None:
        """Each backward pass and each optimizer step must be launched before the next begins."""
        if (backward := torch._C._current_graph_task_id()) >= 0:
            phase = "backward()", backward
        elif self.optimizer_step is not None:
            phase = "optimizer.step()", self.optimizer_step
        else:
            return
        if self._phase is not None and self._phase != phase:
            ledger.count("missing_mark_step", here(f"an earlier {self._phase[0]} is still queued"))
        self._phase = phase

    def flush(self) -> None:
        """End the graph: compile it if it is new, and launch it."""
        if not self._ops:
            return
        if self.capture is not None:
            self.capture.check_stream()
        if self._identity not in self._graphs:
            self._graphs.add(self._identity)
            ledger.count("graph", self._first_difference or here("the graph ends earlier than before"))
        self.launch(not self._is_compiled)
        self._begin()

    def launch(self, count: int = 1) -> None:
        """A replay launches again whatever its capture did."""
        launch = partial(ledger.count, "launches", amount=count)
        launch()
        if self.capture is not None:
            self.capture.append(launch)

    def mark_step(self, device_str: str = "", sync: bool = False) -> None:
        if self.is_lazy:
            self.flush()

    def wait(self, cause: str) -> None:
        """The host waits for work that has been launched."""
        ledger.count("sync", here(cause))

    def read(self, cause: str) -> None:
        """The host needs a value, so the graph ends and is waited for."""
        self.flush()
        self.wait(cause)

    @contextmanager
    def compiled(self, graph: Hashable, launches: int) -> Iterator[None]:
        """In eager mode each op is a graph of its own, but for those of a compiled region, which takes `launches`."""
        ledger.count("compiled_call")
        self._is_compiled, self._identity = True, hash(("compiled", graph))
        try:
            yield
            self.flush()
            self.launch(launches)
        finally:
            self._is_compiled = False
            self._begin()


recorder = Recorder()
