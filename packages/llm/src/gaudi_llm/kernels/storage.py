"""The narrow formats of frozen weights, behind one interface."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_llm.kernels import fp8, nf4


class Storage(ABC):
    """A weight `[..., out, in]` is stored as two tensors, values and scales, that both begin with `[..., out]`.

    So one expert of a stack is widened from `values[index]` and `scale[index]`.
    """

    flag: str
    name: str
    row_multiple = 1
    """A weight whose `in` is no multiple of this cannot be stored."""

    @abstractmethod
    def narrow(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """On the host."""

    @abstractmethod
    def widen(self, values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """On the device, in static ops. Autograd would keep the result, so widen again in a backward pass."""

    @abstractmethod
    def linear(self, stock: nn.Linear) -> nn.Linear:
        """A frozen layer that stands for `stock`, with a `weight` and a `scale`."""


class _Fp8(Storage):
    flag, name = "--fp8", "fp8"

    def __init__(self, runtime: Runtime, as_bytes: bool) -> None:
        if runtime.precision == "fp16":
            raise UserError("--fp8 has scales that fp16 cannot hold. Use --bf16 with it.")
        self._product, self._dtype, self._as_bytes = fp8.choose_product(runtime), runtime.dtype, as_bytes

    def narrow(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        values, scale = fp8.quantize(weight)
        return values.view(torch.uint8) if self._as_bytes else values, scale

    def widen(self, values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        values = values.view(torch.float8_e4m3fn) if self._as_bytes else values
        with torch.autocast(values.device.type, enabled=False):
            return values.to(dtype) * scale.to(dtype).unsqueeze(-1)

    def linear(self, stock: nn.Linear) -> nn.Linear:
        return fp8.Fp8Linear(stock, self._product, self._dtype, self._as_bytes)


class _Nf4(Storage):
    flag, name, row_multiple = "--load_in_4bit", "NF4", 2

    def __init__(self, runtime: Runtime) -> None:
        self._widen, self._dtype = nf4.choose_widen(runtime), runtime.dtype

    def narrow(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return nf4.quantize(weight)

    def widen(self, values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return self._widen(values, scale, dtype)

    def linear(self, stock: nn.Linear) -> nn.Linear:
        return nf4.Nf4Linear(stock, self._widen, self._dtype)


def choose_storage(runtime: Runtime, in_fp8: bool, in_4bit: bool, fp8_as_bytes: bool = False) -> Storage | None:
    """None where the weights stay wide. See `Fp8Linear` for `fp8_as_bytes`."""
    if in_fp8:
        return _Fp8(runtime, fp8_as_bytes)
    return _Nf4(runtime) if in_4bit else None


def narrowing_flag(module: nn.Module) -> str | None:
    """The flag that has narrowed a layer of `module`, if one has."""
    flags = {fp8.Fp8Linear: _Fp8.flag, nf4.Nf4Linear: _Nf4.flag}
    return next((flag for each in module.modules() for kind, flag in flags.items() if isinstance(each, kind)), None)
