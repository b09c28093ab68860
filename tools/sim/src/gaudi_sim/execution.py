"""Running one op for the device: check it, run it on the host's view of its tensors, and record it."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_sim import doubts, rng, rules
from gaudi_sim.arithmetic import matrix_flops
from gaudi_sim.ledger import here, ledger
from gaudi_sim.native import native
from gaudi_sim.recorder import recorder
from gaudi_sim.storage import allocation, rebind, to_device, to_host

_CPU = torch.device("cpu")


class _Operands:
    """One call's arguments as the CPU needs them. A class, as closures would form cycles that keep tensors alive."""

    def __init__(self) -> None:
        self.on_device: list[Tensor] = []
        self.on_host: list[Tensor] = []
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}
        self.fresh: list[Tensor] = []

    def lower(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu:
                self.on_host.append(value)
                return value if recorder.capture is None else value.clone()  # frozen at capture
            view = to_host(value)
            self.on_device.append(value)
            self.originals[id(view)] = value, view
            return view
        if isinstance(value, list | tuple):
            return [self.lower(item) for item in value]
        if isinstance(value, torch.device):
            rng.check_index(value)
            return _CPU
        return value

    def lift(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self.originals:
                return self.originals[id(value)][0]
            self.fresh.append(value)
            return to_device(value)
        return type(value)(self.lift(item) for item in value) if isinstance(value, list | tuple) else value

    def adopt_resized(self) -> None:
        """An `out=` argument may have been given new memory."""
        for original, view in self.originals.values():
            if original.shape != view.shape:
                rebind(original, view)


class DeviceOp:
    """The device's kernel for an op whose CPU form is `function`. `draws` says whether a call takes random numbers."""

    def __init__(self, name: str, function: Callable[..., Any], draws: Callable[..., object] | None = None) -> None:
        self.name = name
        self._function = function
        self._draws = draws

    @native
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, operands = self.name, _Operands()
        host_args = operands.lower(args)
        host_kwargs = {key: operands.lower(value) for key, value in kwargs.items() if key != "pin_memory"}
        if name == "copy_" and args[0].is_cpu:
            recorder.read("a copy to the host")
            return self._run([args[0], *host_args[1:]], host_kwargs)
        if name in rules.HOST_READS or (name == "_to_copy" and kwargs.get("device") == _CPU):
            recorder.read("a copy to the host" if name == "_to_copy" else "reading a value")
            return self._run(host_args, host_kwargs)
        self._check_devices(operands, args, kwargs)

        result = operands.lift(self._run(host_args, host_kwargs))
        operands.adopt_resized()
        if name in rules.ALLOCATIONS:
            return result
        waited_for = self._cause_of_wait(operands, args, kwargs)
        is_transfer = name in rules.COPIES and bool(operands.on_host)
        if is_transfer:
            is_queued = kwargs.get("non_blocking") or (name == "copy_" and args[2:] and args[2])
            amounts = {"copies": 1, "blocking_copies": not is_queued, "bytes_to_device": operands.on_host[0].nbytes}
        else:
            copied = result.nbytes if name in rules.DEVICE_COPIES else 0
            amounts = {
                "ops": 1,
                "matrix_flops": matrix_flops(name, host_args, result),
                "bytes_copied_on_device": copied,
            }
        work = partial(_count_work, amounts)
        work()
        if recorder.capture is not None:
            recorder.capture.append(partial(self._rerun, host_args, host_kwargs, operands.fresh))
            recorder.capture.append(work)
        if is_transfer:
            return result  # no part of a graph
        if waited_for == "fallback":
            ledger.count("fallback", here(name))
            ledger.fallback_ops[name] += 1
            recorder.read(f"CPU fallback of {name}")
            return result
        if recorder.is_lazy and name in rules.NUMBER_AS_TENSOR and _is_number(args[1]):
            args = args[0], "a number", *args[2:]
        # A value-dependent shape is not known yet. It enters the next graph with the tensor.
        outputs = None if waited_for else _describe(result)
        recorder.record(name, (id(self), _describe(args), _describe(list(kwargs.items())), outputs))
        if waited_for:
            recorder.read(f"the value-dependent shape of {name}")
        return result

    def _check_devices(self, operands: _Operands, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.name in rules.COPIES:
            return
        indices = args[1] if self.name in rules.INDEXING else ()
        strays = [tensor for tensor in operands.on_host if tensor.dim() and not any(tensor is each for each in indices)]
        written = kwargs.get("out", args[0] if self.name.endswith("_") else None)
        if strays or (isinstance(written, Tensor) and written.is_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found hpu:0 and cpu in {self.name}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected an 'hpu' generator in {self.name}, but found 'cpu'")

    def _cause_of_wait(self, operands: _Operands, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if rules.falls_back(self.name, operands.on_device + operands.fresh):
            rules.check_fallback_allowed(self.name)
            return "fallback"
        if not rules.has_value_dependent_shape(self.name, args, kwargs):
            return None
        if recorder.capture is not None:
            raise RuntimeError(f"{self.name} has a value-dependent shape, which an hpu graph cannot capture")
        return "shape"

    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        with (
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            rng.device_stream() if self._draws and self._draws(*args, **kwargs) else nullcontext(),
        ):
            if self.name in doubts.SUMS:
                args = [*args[:3], doubts.SUMS[self.name](*args[:4]), *args[4:]]
            if self.name in rules.MATRIX_PRODUCTS and "out" not in kwargs and _all_bf16(args):
                return _accumulate_in_fp32(self._function, args, kwargs)
            result = self._function(*args, **kwargs)
            is_narrowed = not rules.HAS_INT64 and isinstance(result, Tensor) and result.dtype == torch.int64
            if is_narrowed and not torch.equal(result, result.int().long()):
                result.copy_(result.int())  # the device holds int64 as int32
            return result

    def _rerun(self, args: list[Any], kwargs: dict[str, Any], buffers: list[Tensor]) -> None:
        """Replay: the same op with the same Python numbers, from and into the same memory."""
        inputs = {id(tensor) for tensor in _tensors([args, list(kwargs.values())])}
        results = [tensor for tensor in _tensors(self._run(args, kwargs)) if id(tensor) not in inputs]
        for buffer, result in zip(buffers, results, strict=True):
            buffer.copy_(result)


def _count_work(amounts: dict[Any, int]) -> None:
    for kind, amount in amounts.items():
        ledger.count(kind, amount=amount)


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if value.is_cpu:
            return value.shape if value.dim() else repr(value.item())
        # Eager kernels are given an address, where a graph has a view's offset baked in.
        offset = value.storage_offset() if recorder.is_lazy else 0
        return recorder.slot(allocation(value).serial), value.dtype, value.shape, value.stride(), offset
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return "device" if isinstance(value, torch.device) else repr(value)  # as text, since hash(-1) == hash(-2)


def _is_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.is_cpu


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _all_bf16(args: list[Any]) -> bool:
    return all(tensor.dtype == torch.bfloat16 for tensor in _tensors(args))


def _accumulate_in_fp32(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """As a card's matrix engine does. It is also far faster on a CPU without bf16."""
    result = function(*(value.float() if isinstance(value, Tensor) else value for value in args), **kwargs)
    if isinstance(result, Tensor):
        return result.bfloat16()
    return tuple(None if each is None else each.bfloat16() for each in result)
