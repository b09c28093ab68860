"""Declaring an op of `torch.ops.hpu`, and the checks that the kernels share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gaudi_sim.device import KEY
from gaudi_sim.execution import DeviceOp
from gaudi_sim.native import native

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("hpu", "FRAGMENT")


def define(
    schema: str,
    on_host: Callable[..., Any],
    shapes: Callable[..., Any] | None = None,
    draws: Callable[..., object] | None = None,
) -> None:
    """`shapes` gives empty results for tracing. Without it `on_host` is traced, and must not read values."""
    name = schema.partition("(")[0]
    _library.define(schema)  # as in the bridge, with no tag that would tell torch of its random numbers
    _library.impl(name, DeviceOp(f"hpu::{name}", on_host, draws), KEY)
    torch.library.register_fake(f"hpu::{name}", shapes or on_host, lib=_library)


def require(condition: object, message: str) -> None:
    """For what the bridge asserts in Python."""
    if not condition:
        raise AssertionError(message)


def check(condition: object, message: str) -> None:
    """For what fails below Python."""
    if not condition:
        raise RuntimeError(message)


def check_on_device(kernel: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        is_there = tensor is None or (isinstance(tensor, Tensor) and tensor.device.type == "hpu")
        check(is_there, f"{kernel} needs tensors, all on the HPU")


class PositionalOnly(torch.autograd.Function):
    """Gaudi's releases of torch take no keywords in `apply`, though newer ones do."""

    @classmethod
    @native
    def apply(cls, *args: Any) -> Any:
        return super().apply(*args)  # type: ignore[no-untyped-call]
