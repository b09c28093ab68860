"""Device memory: plain tensors on `torch.device("hpu")` whose bytes live on the host."""

import itertools
from typing import Any

import torch
from torch import Tensor

from gaudi_sim.native import native

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
_empty = torch.ops.aten.empty.memory_format.redispatch


class Usage:
    """Bytes of live tensors when ops run one by one. A card's graphs need other amounts."""

    in_use = peak = allocations = frees = largest = 0
    cleared = (0, 0)
    """The allocations and frees when their counts were last reset."""


class Allocation:
    """Hangs on a device storage. It keeps the host's bytes alive and names them in a graph's data flow."""

    __slots__ = ("host", "serial", "size")
    _serials = itertools.count()

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.host, self.serial, self.size = host, next(self._serials), host.nbytes()
        Usage.in_use += self.size
        Usage.peak = max(Usage.peak, Usage.in_use)
        Usage.largest = max(Usage.largest, self.size)
        Usage.allocations += 1

    @native
    def __del__(self, usage: type[Usage] = Usage) -> None:  # the global may be gone at exit
        usage.in_use -= self.size
        usage.frees += 1


def allocation(tensor: Tensor) -> Allocation:
    found: Allocation = tensor.untyped_storage()._allocation  # type: ignore[attr-defined]
    return found


def _labelled(host: torch.UntypedStorage) -> Any:
    return torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device("hpu", 0), host.nbytes())


@native
def resize_storage(storage: Any, size: int) -> Any:
    """All its tensors follow, which is how FSDP frees a block's weights and brings them back. New bytes are NaN."""
    old, host = storage._allocation.host, torch.full((size,), 255, dtype=torch.uint8)
    kept = min(size, old.nbytes())
    host[:kept] = host.new_empty(0).set_(old)[:kept]
    for each in (torch.UntypedStorage(0), host.untyped_storage()):  # torch swaps only with an empty one
        storage._swap_data_ptr_(_labelled(each))
    storage._allocation = Allocation(host.untyped_storage())
    return storage


def to_device(tensor: Tensor) -> Tensor:
    """The same bytes, labelled as the device's."""
    storage = _labelled(host := tensor.untyped_storage())
    storage._allocation = Allocation(host)
    return _view(torch._C._acc.create_empty_tensor((0,), tensor.dtype), storage, tensor)


def to_host(tensor: Tensor) -> Tensor:
    """The same bytes, labelled as the host's."""
    found = allocation(tensor)
    if not found.size and tensor.numel():
        raise RuntimeError("This hpu tensor's storage was resized to nothing, so a card would read freed memory")
    return _view(_empty(CPU_KEYS, (0,), dtype=tensor.dtype), found.host, tensor)


def rebind(tensor: Tensor, host: Tensor) -> Tensor:
    """Give a device tensor the bytes and shape of `host`."""
    return _view(tensor, to_device(host).untyped_storage(), host)


def _view(blank: Tensor, storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    view: Tensor = _set_storage(CPU_KEYS, blank, storage, like.storage_offset(), like.shape, like.stride())
    return view
