"""Functions as CUDA graphs, one for each form of the argument."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_core.runtime.base import Event, Runtime
from gaudi_core.runtime.parcel import Parcel

_MOST_QUEUED = 8  # each holds a batch in pinned memory, and delays a request to stop

Function = Callable[[Any], None]


class _Call(NamedTuple):
    function: Function
    parcel: Parcel
    buffers: list[Tensor]
    """Where its graph reads the argument."""

    def run(self) -> None:
        self.function(self.parcel.opened(self.buffers))


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    collects, mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    gc.disable()  # freeing an earlier run's graph would spoil the capture
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")  # raises before a wait can leave CUDA in a broken capture
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
    finally:
        if collects:
            gc.enable()


class CudaGraphs:
    """The graphs share their memory, so a function must write its results into tensors that were there before."""

    def __init__(self, runtime: Runtime, calls: Iterable[tuple[Function, Any]]) -> None:
        """Each of `calls` is a function, and an argument on the host."""
        self._runtime = runtime
        self._calls: dict[object, _Call] = {}
        for function, argument in calls:
            parcel = Parcel(argument)
            self._calls[function, parcel.form()] = _Call(function, parcel, runtime.to_device(parcel.tensors))
        self._graphs: dict[object, torch.cuda.CUDAGraph] = {}
        self._queued: deque[Event] = deque()
        self._stream = torch.cuda.Stream()

    def warm_up(self) -> None:
        """Really makes the calls, in their order. Libraries choose their kernels then, which a capture forbids."""
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                for call in self._calls.values():
                    call.run()
        finally:
            torch.cuda.synchronize()

    def capture(self) -> None:
        """Runs nothing on the device. Raises `RuntimeError` for a function that cannot be captured."""
        pool = torch.cuda.graph_pool_handle()
        # The others then fit in the largest one's blocks.
        for key, call in sorted(self._calls.items(), key=lambda item: -sum(map(torch.numel, item[1].buffers))):
            self._graphs[key] = torch.cuda.CUDAGraph()
            with _capturing(self._graphs[key], pool, self._stream):
                call.run()

    def replay(self, function: Function, argument: Any) -> bool:
        """Launch the graph for this call, if there is one. It draws new random numbers."""
        parcel = Parcel(argument)
        if (key := (function, parcel.form())) not in self._graphs:
            return False
        for buffer, tensor in zip(self._calls[key].buffers, parcel.tensors, strict=True):
            buffer.copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
        self._graphs[key].replay()
        self._queued.append(self._runtime.event())
        if len(self._queued) > _MOST_QUEUED:
            self._queued.popleft().synchronize()
        return True
