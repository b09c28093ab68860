"""Frozen linear layers whose weights are stored in fp8, with a scale for each row."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, check_kernel

Product = Callable[..., Tensor]
"""Takes the input `[rows, in]`, the fp8 weight `[out, in]` and its scales `[out]`."""

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# 240 is Gaudi 2's largest e4m3. Others reach 448, which adds range and no precision, so all store the same bytes.
_LARGEST = {_E4M3: 240.0, _E5M2: 57344.0}
_SMALLEST_PEAK = 1e-20  # keeps the scale of a row of zeros invertible
_GAUDI_PRODUCT = "fp8_gemm_v2"
_last_narrowed: Any = WeakTensorKeyDictionary()


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in e4m3, and its scales, which are exact in bf16."""
    wide = weight.detach().float()
    scale = _row_scale(wide, _E4M3).bfloat16().float()
    return (wide / scale).clamp_(-_LARGEST[_E4M3], _LARGEST[_E4M3]).to(_E4M3), scale.squeeze(-1)


def _row_scale(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.abs().amax(dim=-1, keepdim=True).float().clamp(min=_SMALLEST_PEAK) / _LARGEST[dtype]


def plain_product(hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return functional.linear(hidden, weight.to(hidden.dtype) * scale.to(hidden.dtype).unsqueeze(-1))


class _Widened(torch.autograd.Function):
    """Widens the weight again in the backward pass, where autograd would keep every layer's wide copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return functional.linear(hidden, weight.to(hidden.dtype)).mul_(scale.to(hidden.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        weight, scale = ctx.saved_tensors
        return (upstream * scale.to(upstream.dtype)) @ weight.to(upstream.dtype), None, None


class _OnGaudi(torch.autograd.Function):
    """Each token has a scale of its own, found on the device, so its result does not depend on its batch."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, narrow: Tensor, row_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scale)
        gemm = torch.ops.hpu.fp8_gemm_v2
        return cast(Tensor, gemm(narrow, False, weight, True, None, hidden.dtype, row_scale, scale.float()))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        # Here the product sums over the weight's rows, so their scales go in first.
        narrow, row_scale = _narrow(upstream * scale.to(upstream.dtype), _E5M2)
        gradient = torch.ops.hpu.fp8_gemm_v2(narrow, False, weight, False, None, upstream.dtype, row_scale, None)
        return gradient, None, None, None, None


def _narrow(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In fp8, and the scale of each row."""
    row_scale = _row_scale(values, dtype)
    return torch.ops.hpu.cast_to_fp8_v2(values, row_scale.reciprocal(), False, False, dtype)[0], row_scale


def widened_product(hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """For devices without an fp8 product: the weight is widened for each use."""
    return cast(Tensor, _Widened.apply(hidden, weight, scale))  # type: ignore[no-untyped-call]


def gaudi_product(hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return cast(Tensor, _OnGaudi.apply(hidden, *_narrow_once(hidden), weight, scale))  # type: ignore[no-untyped-call]


def _narrow_once(hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Projections that follow each other with one input share its fp8 form. A compiler sees that by itself."""
    if torch.compiler.is_compiling():
        return _narrow(hidden.detach(), _E4M3)
    source = hidden if hidden._base is None else hidden._base
    place = hidden.shape, hidden.stride(), hidden.storage_offset(), hidden._version
    if _last_narrowed.get(source, [None])[0] != place:
        _last_narrowed.clear()
        _last_narrowed[source] = place, _narrow(hidden.detach(), _E4M3)
    return cast(tuple[Tensor, Tensor], _last_narrowed[source][1])


class Fp8Linear(nn.Linear):
    """An `nn.Linear`, so that PEFT adapts it like any other."""

    compute_dtype = torch.float32
    """In which PEFT makes the adapter. It would otherwise round it to the weight's dtype."""

    def __init__(self, stock: nn.Linear, product: Product, dtype: torch.dtype, as_bytes: bool = False) -> None:
        """`as_bytes` holds the weight as uint8, for collectives that move no fp8.

        A Gaudi's do, and it must not get bytes: its bridge lowers a view as another dtype to a mere reshape.
        """
        nn.Module.__init__(self)  # not nn.Linear's, which draws a random weight
        self.in_features, self.out_features = stock.in_features, stock.out_features
        weight, scale = quantize(stock.weight)
        self.weight = nn.Parameter(weight.view(torch.uint8) if as_bytes else weight, requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.bias = stock.bias
        self._product = product
        self._dtype = dtype

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.view(_E4M3) if self.weight.dtype == torch.uint8 else self.weight
        with torch.autocast(input.device.type, enabled=False):
            output = self._product(input.to(self._dtype).reshape(-1, self.in_features), weight, self.scale)
        output = output.view(*input.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias


def choose_product(runtime: Runtime) -> Product:
    if runtime.device.type != "hpu":
        notice(f"Without a Gaudi, --fp8 only stores weights in fp8. Each product widens them to {runtime.precision}.")
        runtime.record.kernels["linear"] = f"fp8 weights, widened to {runtime.precision}"
        return widened_product
    if not (verdicts := check_product(runtime)):
        raise UserError(f"--fp8 needs a Gaudi 2 or newer, and this card is a {runtime.device_name()}. Remove the flag.")
    accept(runtime, _GAUDI_PRODUCT, verdicts[_GAUDI_PRODUCT], fallback="wider weights", demanded_by="--fp8")
    runtime.record.kernels["linear"] = _GAUDI_PRODUCT
    return gaudi_product


def check_product(runtime: Runtime) -> dict[str, str | None]:
    """Nothing where the device has no fp8 product."""
    if runtime.device.type != "hpu" or not runtime.device_name().upper().removeprefix("GAUDI")[:1].isdigit():
        return {}
    hidden, weight = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0))
    spread = torch.linspace(0.5, 2, 32).unsqueeze(-1)  # so that a scale applied to the wrong rows shows
    stored = runtime.to_device(list(quantize(weight * spread)))
    inputs = {"input": hidden * spread}
    return {_GAUDI_PRODUCT: check_kernel(gaudi_product, plain_product, runtime, inputs, *stored, precision=_E5M2)}
