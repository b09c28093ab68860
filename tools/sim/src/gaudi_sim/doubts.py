"""Ops that the bridge's source leaves in doubt. Each is listed and, where the source suggests how, goes wrong."""

import torch
from torch import Tensor

from gaudi_sim.ledger import here, ledger
from gaudi_sim.native import native
from gaudi_sim.recorder import recorder
from gaudi_sim.storage import CPU_KEYS

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _doubt(cause: str) -> None:
    ledger.count("doubt", here(cause))


def index_add(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The source that a card would add. Lazy mode reads, adds and writes back, so of a repeated index one survives."""
    places = index.flatten()
    if len(places.unique()) == len(places) or (recorder.is_lazy and len(places) > target.shape[dim]):
        return source
    _doubt("index_add with a repeated index, see index_add_hpu_lazy_out in habana_kernels/lazy_kernels.cpp")
    if not recorder.is_lazy:
        return source
    order = torch.arange(len(places))
    last = order.new_zeros(target.shape[dim]).scatter_reduce(0, places.long(), order, "amax")
    return source.index_fill(dim, order[last[places] != order], 0)


def scatter_add(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Intel tests repeated indices only with deterministic algorithms on."""
    repeats = index.dim() and (index.sort(dim).values.diff(dim=dim) == 0).any()
    if repeats and not torch.are_deterministic_algorithms_enabled():
        _doubt("scatter_add with a repeated index, see tests/cpp/hpu_ops/scatter_add.cpp")
    return source


SUMS = {"index_add": index_add, "index_add_": index_add, "scatter_add": scatter_add, "scatter_add_": scatter_add}
"""Each takes the op's first four arguments, on the host."""


@native
def view_as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Lazy mode lowers it as a reshape, which keeps the numbers and not their bits."""
    if tensor.dtype != dtype and (tensor.dtype in _FP8 or dtype in _FP8):
        _doubt(f"a view of {tensor.dtype} as {dtype}, see kStridedOpViewDtype in habana_lazy/view_utils.cpp")
        if recorder.is_lazy and tensor.dtype.itemsize == dtype.itemsize:
            return tensor.to(dtype)
    view: Tensor = torch.ops.aten.view.dtype.redispatch(CPU_KEYS, tensor, dtype)
    return view
