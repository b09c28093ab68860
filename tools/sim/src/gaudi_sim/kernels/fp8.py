"""The fp8 ops of `torch.ops.hpu`. They have no gradient."""

import math

import torch
from torch import Tensor

from gaudi_sim import settings
from gaudi_sim.kernels.define import check, define

Scale = Tensor | float | list[float] | None

# Gaudi 2 keeps e4m3's highest exponent for infinity and NaN, though torch.finfo says 448.
_LARGEST = {torch.float8_e4m3fn: 240.0 if settings.card() == "gaudi2" else 448.0, torch.float8_e5m2: 57344.0}
_WIDE = (torch.float32, torch.bfloat16)


def _scaled(values: Tensor, scale: Scale, shape: list[int] | None = None) -> Tensor:
    if scale is None:
        return values
    factor = scale.float() if isinstance(scale, Tensor) else values.new_tensor(scale)
    return values * (factor.reshape(shape) if shape else factor)


def _widen(tensor: Tensor, op: str) -> Tensor:
    check(tensor.dtype in _LARGEST, f"{op} needs float8_e4m3fn or float8_e5m2, got {tensor.dtype}")
    values = tensor.float()
    return values.masked_fill(values.abs() > _LARGEST[tensor.dtype], math.nan)


def _cast_to_fp8(
    input: Tensor,
    scale: Scale = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    check(input.dtype in _WIDE, f"cast_to_fp8_v2 needs fp32 or bf16, got {input.dtype}")
    if dtype not in _LARGEST or dtype is None:
        raise RuntimeError("cast_to_fp8_v2 needs dtype=torch.float8_e4m3fn or torch.float8_e5m2")
    values = _scaled(input.float(), scale, scale_shape)
    if stochastic_rounding:
        limits = torch.finfo(dtype)
        spacing = values.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * limits.eps
        values = (values / spacing + torch.rand_like(values)).floor() * spacing
    largest = input.float().abs().amax() if is_amax else values.new_full((), math.nan)
    return values.clamp(-_LARGEST[dtype], _LARGEST[dtype]).to(dtype), largest


def _cast_from_fp8(input: Tensor, scale: Scale, out_dtype: torch.dtype, scale_shape: list[int] | None = None) -> Tensor:
    check(out_dtype in _WIDE, f"cast_from_fp8 gives fp32 or bf16, not {out_dtype}")
    return _scaled(_widen(input, "cast_from_fp8"), scale, scale_shape).to(out_dtype)


def _gemm(
    a: Tensor,
    trans_a: bool,
    b: Tensor,
    trans_b: bool,
    d: Tensor | None,
    out_dtype: torch.dtype,
    a_scale_inv: Scale = None,
    b_scale_inv: Scale = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    b_scale_shape: list[int] | None = None,
) -> Tensor:
    check(out_dtype in _WIDE, f"fp8_gemm_v2 gives fp32 or bf16, not {out_dtype}")
    check(d is not None or not accumulate, "fp8_gemm_v2 needs D to accumulate")
    left, right = _widen(a, "fp8_gemm_v2"), _widen(b, "fp8_gemm_v2")
    product = (left.mT if trans_a else left) @ (right.mT if trans_b else right)
    result = _scaled(_scaled(product, a_scale_inv), b_scale_inv, b_scale_shape)
    for term in (bias, d if accumulate else None):
        result = result if term is None else result + term.float()
    return result.to(out_dtype)


def register() -> None:
    for overload, kind, default in (
        ("", "Tensor?", "=None"),
        (".scalar", "float", ""),
        (".scalar_list", "float[]", ""),
    ):
        define(
            f"cast_to_fp8_v2{overload}(Tensor input, {kind} scale{default}, bool stochastic_rounding=False, "
            "bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
            _cast_to_fp8,
            draws=lambda input, scale=None, stochastic_rounding=False, *_: stochastic_rounding,
        )
        define(
            f"cast_from_fp8{overload}(Tensor input, {kind} scale, ScalarType out_dtype, "
            "int[]? scale_shape=None) -> Tensor",
            _cast_from_fp8,
        )
        define(
            f"fp8_gemm_v2{overload}(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
            f"{kind} A_scale_inv{default}, {kind} B_scale_inv{default}, Tensor? bias=None, bool accumulate=False, "
            "int[]? B_scale_shape=None) -> Tensor",
            _gemm,
        )
