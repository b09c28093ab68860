"""`FusedSDPA`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gaudi_sim.kernels.define import PositionalOnly, check, check_on_device, define, require
from gaudi_sim.ledger import here, ledger

_switches = {"recompute": True}


def enable_recompute_sdp(enabled: bool) -> None:
    _switches["recompute"] = enabled


def recompute_sdp_enabled() -> bool:
    return _switches["recompute"]


@contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    earlier = recompute_sdp_enabled()
    enable_recompute_sdp(enable_recompute)
    try:
        yield
    finally:
        enable_recompute_sdp(earlier)


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.float().repeat_interleave(query.shape[-3] // tensor.shape[-3], dim=-3)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float,
    fast: bool,
    lengths: Tensor | None,
    pads_left: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = torch.einsum("...qd,...kd->...qk", q.float(), _per_query_head(k, q)) * scale
    keys = torch.arange(k.shape[-2], device=q.device)
    if mask is not None and mask.dtype not in (q.dtype, torch.bool):  # which optimum-habana gives under autocast
        ledger.count("doubt", here("an fp32 mask for FusedSDPA in bf16, see SDPAFwd in hpu_ops/backend/sdpa_gen.cpp"))
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.float()
    if causal:
        scores = scores.masked_fill(keys > keys[:, None], -math.inf)
    if lengths is not None:
        real = (keys.flip(0) if pads_left else keys) < lengths.view(-1, *[1] * (q.dim() - 1))
        scores = scores.masked_fill(~real & (keys != keys[:, None]), -math.inf)
    shifted = scores - scores.amax(dim=-1, keepdim=True)
    powers = shifted.bfloat16().exp().float() if fast else shifted.exp()
    weights = powers / powers.sum(dim=-1, keepdim=True)
    kept = torch.rand_like(weights) >= rate if rate > 0 else torch.ones_like(weights, dtype=torch.bool)
    output = torch.einsum("...qk,...kd->...qd", weights * _dropout_factor(kept, rate), _per_query_head(v, q))
    return output.to(q.dtype).contiguous(), weights.contiguous(), kept.contiguous()


def _dropout_factor(kept: Tensor, rate: float) -> Tensor:
    return kept.float() * (1 / (1 - rate) if rate < 1 else 0)


def _backward(
    upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, weights: Tensor, kept: Tensor, rate: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    factor = _dropout_factor(kept, rate)
    d_v = torch.einsum("...qk,...qd->...kd", weights * factor, upstream.float())
    d_weights = torch.einsum("...qd,...kd->...qk", upstream.float(), _per_query_head(v, q)) * factor
    d_scores = weights * (d_weights - (d_weights * weights).sum(dim=-1, keepdim=True)) * scale
    d_q = torch.einsum("...qk,...kd->...qd", d_scores, _per_query_head(k, q))
    d_k = torch.einsum("...qk,...qd->...kd", d_scores, q.float())
    d_k, d_v = (each.unflatten(-3, (k.shape[-3], -1)).sum(dim=-3) for each in (d_k, d_v))
    return d_q.to(q.dtype).contiguous(), d_k.to(q.dtype).contiguous(), d_v.to(q.dtype).contiguous()


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    scores = (*q.shape[:-1], k.shape[-2])
    output = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return output, q.new_empty(scores, dtype=torch.float32), q.new_empty(scores, dtype=torch.bool)


define(
    "sdpa_fwd(Tensor q, Tensor k, Tensor v, Tensor? mask, float rate, bool causal, float scale, bool fast, "
    "Tensor? lengths, bool pads_left) -> (Tensor, Tensor, Tensor)",
    _forward,
    _forward_shapes,
    draws=lambda q, k, v, mask, rate, *_: rate > 0,
)
define(
    "sdpa_bwd(Tensor upstream, Tensor q, Tensor k, Tensor v, Tensor weights, Tensor kept, float rate, float scale) "
    "-> (Tensor, Tensor, Tensor)",
    _backward,
    lambda upstream, q, k, v, *_: tuple(each.new_empty(each.shape) for each in (q, k, v)),
)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> None:
    check(q.dim() == k.dim() == v.dim() and q.dim() in (3, 4), "FusedSDPA needs q, k and v all 4-D or all 3-D")
    check(q.dtype == k.dtype == v.dtype, "FusedSDPA needs q, k and v in one dtype. Autocast does not cast them")
    check(q.dtype in (torch.float32, torch.bfloat16), "FusedSDPA needs fp32 or bf16")
    matching = q.shape[0] == k.shape[0] and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    check(matching and q.shape[-3] % k.shape[-3] == 0, "FusedSDPA got q, k and v whose shapes do not match")
    check(not is_causal or q.shape[-2] == k.shape[-2], "FusedSDPA's is_causal needs as many queries as keys")
    if mask is not None:
        check(not is_causal, "FusedSDPA takes is_causal or a mask, never both")
        check(mask.dtype in (q.dtype, torch.float32, torch.bool), "FusedSDPA needs the mask in q's dtype")
        check(mask.dim() != 3 or k.shape[-3] in (q.shape[-3], 1), "FusedSDPA takes no 3-D mask with grouped queries")
        require(mask.dim() != 2 or mask.shape == (q.shape[-2], k.shape[-2]), "A 2-D mask must be [queries, keys]")


class FusedSDPA(PositionalOnly):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,
        seq_padding_type: str = "left",
        return_dropout_mask: bool = False,
        return_attn_probs: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        sink: Tensor | None = None,
    ) -> Any:
        check_on_device("FusedSDPA", q, k, v, attn_mask, valid_seq_len)
        trains = q.requires_grad or k.requires_grad or v.requires_grad
        if not trains and 0 in (q.numel(), k.numel(), v.numel()):
            return q.new_empty((*q.shape[:-1], v.shape[-1]))
        _check_tensors(q, k, v, attn_mask, is_causal)
        if tuple(window_size) != (-1, -1) or sink is not None:
            # The bridge hands them to the recomputing forward kernel alone, and never to a backward one.
            raise NotImplementedError("The simulated FusedSDPA takes window_size only as (-1, -1), and no sink")
        softmax, padding = softmax_mode.lower(), seq_padding_type.lower()  # so None raises AttributeError, as on a card
        recomputes = recompute_sdp_enabled() if recompute_mode is None else recompute_mode
        if not trains:
            recomputes = (recomputes or q.shape[-2] == 1) and not return_attn_probs
        require(softmax in ("none", "fast", "fp32"), "softmax_mode must be 'None', 'fast' or 'fp32'")
        require(is_causal or not (trains and recomputes and softmax == "fast"), "The fast softmax needs is_causal here")
        require(softmax != "fp32" or q.dtype == torch.bfloat16, "The fp32 softmax needs q, k and v in bf16")
        require(valid_seq_len is None or (is_causal and not trains), "valid_seq_len needs is_causal and no gradient")
        require(valid_seq_len is None or padding in ("left", "right"), "seq_padding_type must be 'left' or 'right'")
        require(not (return_dropout_mask and recomputes), "return_dropout_mask needs recompute off")
        require(not (return_attn_probs and trains), "return_attn_probs is for inference only")

        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        output, weights, kept = torch.ops.hpu.sdpa_fwd(
            q,
            k,
            v,
            attn_mask,
            dropout_p,
            is_causal,
            scale,
            softmax == "fast",
            valid_seq_len,
            padding == "left",
        )
        ctx.rate, ctx.scale = dropout_p, scale
        ctx.save_for_backward(q, k, v, weights, kept)
        extras = ([weights.to(q.dtype)] if return_attn_probs else []) + ([kept] if return_dropout_mask else [])
        return (output, *extras) if extras else output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.hpu.sdpa_bwd(upstream, *ctx.saved_tensors, ctx.rate, ctx.scale)
        return *gradients, *[None] * 12  # the mask gets none
