"""The floating-point operations in an op's matrix products. A multiply-add counts as two."""

from collections.abc import Sequence
from typing import Any


def matrix_flops(name: str, args: Sequence[Any], result: Any) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        left = args[0] if name in ("mm", "bmm") else args[1]
        return int(2 * result.numel() * left.shape[-1])
    if name.startswith("hpu::fp8_gemm_v2"):
        return int(2 * result.numel() * args[0].shape[-2 if args[1] else -1])
    if name == "convolution":
        return _convolution(args[0], result, args[1], transposed=args[6])
    if name == "convolution_backward":
        return _convolution(args[1], args[0], args[2], transposed=args[7]) * sum(args[10][:2])
    if name in ("hpu::sdpa_fwd", "hpu::sdpa_bwd"):  # the whole square, also where it is causal
        (q, k, v), products = (args[:3], 2) if name.endswith("fwd") else (args[1:4], 4)
        return int(products * (q.numel() // q.shape[-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1]))
    return 0


def _convolution(source: Any, output: Any, weight: Any, transposed: bool) -> int:
    return int(2 * (source if transposed else output).numel() * (weight.numel() // weight.shape[0]))
