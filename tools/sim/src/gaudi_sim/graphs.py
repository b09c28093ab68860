"""HPU graphs. A replay reruns the captured ops on the captured memory, and no Python of the model."""

import weakref
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_sim import streams
from gaudi_sim.recorder import recorder

SUBMODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""In lazy mode the bridge puts naming hooks on each of these."""


class HPUGraph:
    def __init__(self) -> None:
        if not recorder.is_lazy:
            raise RuntimeError("HPU graphs need PT_HPU_LAZY_MODE=1")
        self._tape: list[Callable[[], object]] = []
        self._stream: streams.Stream | None = None

    def capture_begin(self, dry_run: bool = False) -> None:
        recorder.flush()
        if recorder.capture is not None:
            raise RuntimeError("graph Capture already in progress")
        self._tape, self._stream = [], streams.current_stream()
        recorder.capture = self

    def capture_end(self) -> None:
        if recorder.capture is not self:
            raise RuntimeError("capture_end was called on a graph that is not being captured")
        self.check_stream()
        recorder.flush()
        recorder.capture = None

    def replay(self, asynchronous: bool = False) -> None:
        if self._stream is None or recorder.capture is self:
            raise RuntimeError("replay was called on a graph that has not been captured")
        recorder.flush()
        for rerun in self._tape:
            rerun()
            if recorder.capture is not None:
                recorder.capture.append(rerun)

    def reset(self) -> None:
        self._tape, self._stream = [], None

    def check_stream(self) -> None:
        if streams.current_stream() is not self._stream:
            raise RuntimeError("Capture must end on the same stream it began on")

    def append(self, rerun: Callable[[], object]) -> None:
        self._tape.append(rerun)


_SIDE_STREAM = streams.Stream()


@contextmanager
def graph(hpu_graph: HPUGraph, stream: streams.Stream | None = None, dry_run: bool = False) -> Iterator[None]:
    recorder.wait("the start of a graph capture")
    with streams.stream(stream or _SIDE_STREAM):
        hpu_graph.capture_begin(dry_run)
        try:
            yield
        finally:
            hpu_graph.capture_end()


def cache_key(value: Any) -> Hashable:
    """Shapes, view layouts, other values and whether autocast is on. Neither dtypes nor a tensor's values."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), torch.is_autocast_enabled("hpu")
    if isinstance(value, dict | UserDict):
        return cache_key(list(value.items()))
    return tuple(map(cache_key, value)) if isinstance(value, list | tuple) else hash(value)


def tensors_in(value: Any) -> list[Tensor]:
    """Those that a replay refreshes. It does not look into a `UserDict`."""
    if isinstance(value, dict | list | tuple):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def wrap_in_hpu_graph_func(
    func: Callable[..., Any],
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool | None = None,
    max_graphs: int | None = None,
    free_inplace: bool = True,
    verbose: bool = False,
    log_frequency: int = 100,
) -> Callable[..., Any]:
    captured: dict[Hashable, tuple[HPUGraph, list[Tensor], Any]] = {}

    @wraps(func)
    def graphed(*args: Any, **kwargs: Any) -> Any:
        warms_up = kwargs.pop("warmup_mode", False)
        if kwargs.pop("bypass_hpu_graphs", False):
            return func(*args, **kwargs)
        key, inputs = cache_key((args, kwargs)), tensors_in((args, kwargs))
        if key in captured:
            hpu_graph, buffers, outputs = captured[key]
            if warms_up:  # the outputs are then those of the call before
                recorder.mark_step()
                return outputs
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor)
            hpu_graph.replay()
            return outputs
        if len(captured) == max_graphs:
            return func(*args, **kwargs)
        with streams.stream(streams.default_stream()):
            hpu_graph = HPUGraph()
            hpu_graph.capture_begin()
            outputs = func(*args, **kwargs)  # an exception leaves the capture open, as on a card
            hpu_graph.capture_end()
        captured[key] = hpu_graph, inputs, outputs
        return outputs

    vars(graphed)["clear_cache"] = captured.clear
    return graphed


def wrap_in_hpu_graph(
    module: nn.Module,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool | None = None,
    max_graphs: int | None = None,
    free_inplace: bool = True,
    verbose: bool = False,
    log_frequency: int = 100,
) -> nn.Module:
    graphed = wrap_in_hpu_graph_func(module.forward, max_graphs=max_graphs)
    # clear_inputs only frees memory on a card.
    vars(module).update(forward=graphed, clear_cache=vars(graphed)["clear_cache"], clear_inputs=lambda: None)
    return module
