"""Which ops make the host wait, fall back to the CPU, or take their Python numbers as tensors."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gaudi_sim import settings
from gaudi_sim.recorder import recorder

ALLOCATIONS = frozenset(["empty", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided"])
COPIES = frozenset(["copy_", "_to_copy"])
DEVICE_COPIES = COPIES | {"clone", "cat", "stack"}
"""They compute nothing but, perhaps, a cast."""
INDEXING = frozenset(["index", "index_put", "index_put_", "_index_put_impl_"])
"""Their indices may be on the host."""
HOST_READS = frozenset(["_local_scalar_dense", "equal", "allclose"])
NUMBER_AS_TENSOR = frozenset(["add", "add_", "mul", "mul_"])
"""In lazy mode, the second operand of these is not baked into the graph."""
MATRIX_PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"])

_VALUE_DEPENDENT = frozenset(
    ["nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "bincount", "repeat_interleave"]
)
_NO_KERNEL = frozenset(["unique_consecutive", "unique_dim_consecutive"])
_NO_FP16_KERNEL = (INDEXING - {"index"}) | {"roll", "constant_pad_nd", "masked_select", "nonzero"}

HAS_INT64 = settings.is_on("PT_ENABLE_INT64_SUPPORT", default=not recorder.is_lazy)
_MAY_FALL_BACK = [name for name in os.environ.get("PT_HPU_PLACE_ON_CPU", "").split(",") if name]


def has_value_dependent_shape(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name in INDEXING:  # a mask is turned into indices by nonzero
        return any(
            index is not None and index.dtype in (torch.bool, torch.uint8) and not index.is_cpu for index in args[1]
        )
    return name in _VALUE_DEPENDENT and kwargs.get("output_size") is None


def falls_back(name: str, tensors: Sequence[Tensor]) -> bool:
    if name in _NO_KERNEL:
        return True
    if name in _NO_FP16_KERNEL and tensors[0].dtype == torch.float16:
        return True
    return name not in COPIES and any(tensor.dtype == torch.float64 or tensor.dtype.is_complex for tensor in tensors)


def check_fallback_allowed(name: str) -> None:
    if recorder.capture is not None:
        raise RuntimeError(f"cpu fallback is not supported during hpu graph capturing ({name})")
    if _MAY_FALL_BACK and name not in _MAY_FALL_BACK:
        raise RuntimeError(f"{name} has no HPU kernel for these inputs, and PT_HPU_PLACE_ON_CPU forbids its fallback")
