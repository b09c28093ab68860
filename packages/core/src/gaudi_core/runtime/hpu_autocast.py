"""Keeping Gaudi's autocast from narrowing what stock models compute in fp32 on purpose.

Unlike CUDA's, it lowers `mul`, and bf16 cannot count past 256. That ruins rotary angles, ALiBi slopes, sinusoids and
position buckets, and turns a mask's lowest value into -inf. The op lists cannot mend it, as a script that imports torch
first has already loaded them.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from gaudi_core.common.console import notice
from gaudi_core.config.autocast_ops import DEFAULT_BF16_OPS
from gaudi_core.config.environment import LIST_VARIABLES, listed_ops

_SPARED = ("mul", "mean", "softmax", "log_softmax")


@cache  # which also keeps the library, and so its kernels, alive
def spare_fp32() -> torch.library.Library:
    """For the rest of the process, these ops run in their inputs' dtype, so bf16 activations stay in bf16."""
    lowered = listed_ops(LIST_VARIABLES[0], DEFAULT_BF16_OPS)
    spared = [name for name in _SPARED if name in lowered]
    if spared and set(lowered) != set(DEFAULT_BF16_OPS):
        notice(f"The bf16 op list names {', '.join(spared)}. In a stock model, fp32 inputs of these stay in fp32.")
    key, library = f"Autocast{torch._C._dispatch_key_for_device('hpu')}", torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel
        for op in torch._C._dispatch_get_all_op_names():
            is_spared = op.removeprefix("aten::").partition(".")[0] in spared
            if is_spared and torch._C._dispatch_has_kernel_for_dispatch_key(op, key):
                library.impl(op, torch.library.fallthrough_kernel, key)
    return library


@contextmanager
def keeping_autocast() -> Iterator[None]:
    """Undoes a `spare_fp32` that comes first within it."""
    was_spared = spare_fp32.cache_info().currsize
    try:
        yield
    finally:
        if spare_fp32.cache_info().currsize > was_spared:
            spare_fp32()._destroy()
            spare_fp32.cache_clear()
