"""Changing Gaudi's autocast after the bridge has read its op lists, as it has when a script imports torch first.

Unlike CUDA's, it lowers `mul`, and bf16 cannot count past 256. That ruins rotary angles, ALiBi slopes, sinusoids and
position buckets, and turns a mask's lowest value into -inf. So stock models are spared that, whatever the lists say.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from gaudi_core.common.console import notice
from gaudi_core.config.autocast_ops import DEFAULT_BF16_OPS, DEFAULT_FP32_OPS
from gaudi_core.config.environment import LIST_VARIABLES, late_lists, listed_ops

_SPARED = ("mul", "mean", "softmax", "log_softmax")
_FIRST_INPUT_ONLY = ("layer_norm", "group_norm", "instance_norm", "batch_norm")  # as the bridge lowers them
_late_library: list[torch.library.Library] = []  # at most one


def _casts(late: bool) -> dict[str, torch.dtype]:
    """What each listed op's inputs are cast to, by the lists that the bridge read or by those that are wanted."""
    lowered, raised = (
        late_lists[name] if late and name in late_lists else listed_ops(name, default)
        for name, default in zip(LIST_VARIABLES, (DEFAULT_BF16_OPS, DEFAULT_FP32_OPS), strict=True)
    )
    return dict.fromkeys(raised, torch.float32) | dict.fromkeys(lowered, torch.bfloat16)


def _override(casts: Mapping[str, torch.dtype | None]) -> torch.library.Library:
    """For as long as the library lives. With None, an op runs in its inputs' dtype."""
    key, library = f"Autocast{torch._C._dispatch_key_for_device('hpu')}", torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel
        for qualified in torch._C._dispatch_get_all_op_names():
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            if name not in casts:
                continue
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if (dtype := casts[name]) is not None and not op._schema.is_mutable:
                first_only = dtype == torch.bfloat16 and name in _FIRST_INPUT_ONLY
                library.impl(qualified, _casting(op, dtype, first_only, key), key)
            elif torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key):
                library.impl(qualified, torch.library.fallthrough_kernel, key)
    return library


def _casting(op: Any, dtype: torch.dtype, first_only: bool, key: str) -> Any:
    autocast = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key))

    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(each) for each in value]
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_float and value.device.type == "hpu" else value

    def kernel(first: Any, *rest: Any, **keywords: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            if first_only:
                return op(cast(first), *rest, **keywords)
            return op(*map(cast, (first, *rest)), **{name: cast(each) for name, each in keywords.items()})

    return torch.compiler.disable(kernel)  # a graph gets the casts from the dispatcher, as it gets the bridge's


def follow_late_lists() -> None:
    """Make the casts in which the wanted lists differ from those that the bridge read."""
    if not late_lists:
        return
    read, wanted = _casts(late=False), _casts(late=True)
    changes = {name: wanted.get(name) for name in read | wanted if read.get(name) != wanted.get(name)}
    was_spared = spare_fp32.cache_info().currsize
    for library in [*_late_library, *([spare_fp32()] if was_spared else [])]:  # an op takes one kernel from Python
        library._destroy()
    spare_fp32.cache_clear()
    _late_library[:] = [_override({k: v for k, v in changes.items() if k not in _SPARED or v != torch.bfloat16})]
    if was_spared:
        spare_fp32()
    if changes:
        notice(
            f"The bridge is already loaded, so the Gaudi config's op lists are followed from Python for {len(changes)} "
            "ops. Outside compile mode, gaudi_core.configure(gaudi_config) before importing torch saves host time."
        )


@cache  # which also keeps the library, and so its kernels, alive
def spare_fp32() -> torch.library.Library:
    """For the rest of the process, these ops run in their inputs' dtype, so bf16 activations stay in bf16."""
    lowered = {name for name, dtype in _casts(late=True).items() if dtype == torch.bfloat16}
    spared = [name for name in _SPARED if name in lowered]
    if spared and lowered != set(DEFAULT_BF16_OPS):
        notice(f"The bf16 op list names {', '.join(spared)}. In a stock model, fp32 inputs of these stay in fp32.")
    return _override(dict.fromkeys(spared))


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
