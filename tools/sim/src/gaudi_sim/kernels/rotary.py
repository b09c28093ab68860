"""The three rotary position embedding helpers. Only `p` gets a gradient."""

from typing import Any

import torch
from torch import Tensor

from gaudi_sim.kernels.define import FLOATS, PositionalOnly, check, check_on_device, define


def _rotate(p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None, interleaved: bool, transposed: bool) -> Tensor:
    """Turn each pair of channels, or apply the transpose of that turn. `cos` and `sin` have one value a channel."""
    if ids is not None:  # they are tables
        cos, sin = (each[0, 0][ids].unsqueeze(1) for each in (cos, sin))
    half = p.shape[-1] // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(0, half), slice(half, None))
    x, y, c, s = p.float()[..., first], p.float()[..., second], cos.float(), sin.float()
    from_y, from_x = (s[..., second], -s[..., first]) if transposed else (-s[..., first], s[..., second])
    turned = torch.stack([x * c[..., first] + y * from_y, y * c[..., second] + x * from_x], -1 if interleaved else -2)
    # One fp32 input makes the result fp32.
    return turned.flatten(-2).to(torch.promote_types(p.dtype, torch.promote_types(cos.dtype, sin.dtype)))


define(
    "rotary_pos_embedding(Tensor p, Tensor cos, Tensor sin, Tensor? ids, bool interleaved, bool transposed) -> Tensor",
    _rotate,
)


def _forward(
    ctx: Any, p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None = None, interleaved: bool = False
) -> Any:
    check(p.dim() == 4 and p.dtype in FLOATS, "The rotary kernels need p as a 4-D float tensor")
    check(p.shape[-1] % 2 == 0 and cos.shape[-1] == p.shape[-1], "cos and sin must cover p's last dimension")
    ctx.save_for_backward(cos, sin, ids)
    ctx.dtype = p.dtype
    return torch.ops.hpu.rotary_pos_embedding(p, cos, sin, ids, interleaved, False)


def _backward(ctx: Any, upstream: Tensor, interleaved: bool = False) -> Any:
    return torch.ops.hpu.rotary_pos_embedding(upstream, *ctx.saved_tensors, interleaved, True).to(ctx.dtype)


class RotaryPosEmbeddingHelperV1(PositionalOnly):
    @staticmethod
    def forward(ctx: Any, p: Tensor, cos: Tensor, sin: Tensor, offset: int) -> Any:
        check_on_device("RotaryPosEmbeddingHelperV1", p, cos, sin)
        end = offset + p.shape[0]
        fits = cos.dim() == 4 and cos.shape == sin.shape and cos.shape[1:3] == (1, 1) and cos.shape[0] >= end
        check(fits, "RotaryPosEmbeddingHelperV1 needs p as [S, B, H, D], and cos and sin as [S, 1, 1, D]")
        return _forward(ctx, p, cos[offset:end], sin[offset:end])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, upstream), None, None, None


class RotaryPosEmbeddingHelperV2(PositionalOnly):
    @staticmethod
    def forward(ctx: Any, p: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor) -> Any:
        check_on_device("RotaryPosEmbeddingHelperV2", p, cos, sin, position_ids)
        are_tables = cos.dim() == 4 and cos.shape == sin.shape and cos.shape[:2] == (1, 1)
        check(are_tables, "RotaryPosEmbeddingHelperV2 needs cos and sin as tables of [1, 1, positions, D]")
        fits = position_ids.dtype == torch.int64 and position_ids.shape in ((len(p), p.shape[-2]), (1, p.shape[-2]))
        check(fits, "RotaryPosEmbeddingHelperV2 needs p as [B, H, S, D], and position_ids as [B or 1, S] in int64")
        return _forward(ctx, p, cos, sin, position_ids)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, upstream), None, None, None


class RotaryPosEmbeddingHelperV3(PositionalOnly):
    @staticmethod
    def forward(ctx: Any, p: Tensor, rope_cache: Tensor) -> Any:
        """`p` is `[S, B, H, D]`, and `rope_cache` is `[S, B or 1, D / 2, 2]`: a cosine and a sine for each pair."""
        check_on_device("RotaryPosEmbeddingHelperV3", p, rope_cache)
        check(rope_cache.dim() == 4 and rope_cache.shape[-1] == 2, "rope_cache must be [S, B, D / 2, 2]")
        cos, sin = rope_cache[: p.shape[0], :, None].repeat_interleave(2, dim=-2).unbind(-1)
        return _forward(ctx, p, cos, sin, interleaved=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, upstream, interleaved=True), None
