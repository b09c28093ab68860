"""Our kernels in place of a stock model's norms and rotary embedding. Only instances change."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.attention import Attention, plain_attention
from gaudi_llm.kernels.pointwise import Norm, Rope, plain_norm, plain_rope

_ROTATE = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Kernels:
    """The forms that the forward pass runs with. The defaults are the plain twins."""

    attention: Attention = plain_attention
    norm: Norm = plain_norm
    rope: Rope = plain_rope
    dtype: torch.dtype = torch.float32
    adapter_dtype: torch.dtype = torch.float32
    """See `Runtime.linear_dtype`."""


def _replace_forward(module: nn.Module, forward: Any, **attributes: Any) -> None:
    vars(module).update(forward=MethodType(forward, module), **attributes)


def _epsilon(module: nn.Module) -> float | None:
    return vars(module).get("variance_epsilon", vars(module).get("eps"))


@torch.no_grad()
def find_rms_norms(model: nn.Module) -> dict[type, int]:
    """The classes that compute RMSNorm, each with what it adds to its weight. `model` has random weights."""
    offsets: dict[type, set[int | None]] = {}
    for module in model.modules():
        weights, eps = dict(module.named_parameters()), _epsilon(module)
        takes_one = len(inspect.signature(module.forward).parameters) == 1
        if eps and takes_one and list(weights) == ["weight"] and (weight := weights["weight"]).dim() == 1:
            hidden = torch.randn(1, 3, len(weight)) * eps**0.5  # so small that epsilon matters
            output = module(hidden)
            fits = (each for each in (0, 1) if output.allclose(plain_norm(hidden, weight + each, eps), 1e-4, 1e-5))
            offsets.setdefault(type(module), set()).add(next(fits, None))
    return {kind: offset for kind, (offset, *others) in offsets.items() if offset is not None and not others}


def swap_norms(model: nn.Module, offsets: Mapping[type, int], kernels: Kernels) -> None:
    for module in model.modules():
        if type(module) in offsets:
            _replace_forward(module, _normalize, _kernels=kernels, _offset=offsets[type(module)], _eps=_epsilon(module))


def _normalize(norm: Any, hidden: Tensor) -> Tensor:
    kernels: Kernels = norm._kernels
    # An offset is added in fp32, as bf16 would round most of a small weight away.
    weight = norm.weight.float() + norm._offset if norm._offset else norm.weight.to(kernels.dtype)
    return kernels.norm(hidden.to(weight.dtype), weight, norm._eps).to(kernels.dtype)


def rotary_tables(rotary: Any, positions: int) -> dict[str, Tensor]:
    """Cosines and sines as `[2, 1, 1, positions, size]`, by type of layer, or under "" for all.

    From the stock module, which knows every kind of scaling, and on the host, where no autocast rounds the angles.
    """
    kinds = [[kind] for kind in rotary.rope_type] if isinstance(rotary.rope_type, dict) else [[]]
    given = torch.zeros(()), torch.arange(positions)[None]
    return {"".join(kind): torch.stack(copy.deepcopy(rotary)(*given, *kind))[:, None] for kind in kinds}


def swap_rope(decoder: Any, kernels: Kernels, positions: int) -> None:
    """Attention gets whole tables and positions where it expects cosines and sines, and gives them to our kernel."""
    for kind, tables in rotary_tables(decoder.rotary_emb, positions).items():
        for name, table in zip(("cos", "sin"), tables, strict=True):
            decoder.rotary_emb.register_buffer(f"{name}_{kind}", table.to(kernels.dtype, copy=True), persistent=False)
    _replace_forward(decoder.rotary_emb, _give_tables)
    twins: dict[type, FunctionType] = {}
    for module in decoder.modules():
        forward = inspect.unwrap(type(module).forward)
        if _ROTATE in forward.__code__.co_names:
            if type(module) not in twins:
                twins[type(module)] = _calling(forward, partial(_rotate, kernels.rope))
            _replace_forward(module, twins[type(module)])


def _calling(stock: FunctionType, rotate: Any) -> FunctionType:
    """The same code, with another function under that one global name. transformers has no registry for it."""
    # Dynamo would look a global up in the module that `__name__` names.
    names = {name: each for name, each in stock.__globals__.items() if name != "__name__"} | {_ROTATE: rotate}
    twin = FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    twin.__kwdefaults__ = stock.__kwdefaults__
    return twin


def _give_tables(rotary: Any, x: Tensor, position_ids: Tensor, layer_type: str = "") -> tuple[Any, Tensor]:
    return (getattr(rotary, f"cos_{layer_type}"), getattr(rotary, f"sin_{layer_type}")), position_ids


def _rotate(rope: Rope, q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor], positions: Tensor) -> list[Tensor]:
    (cos, sin), size = tables, tables[0].shape[-1]
    q, k = q.to(cos.dtype), k.to(cos.dtype)
    if size == q.shape[-1]:
        return [rope(each, cos, sin, positions) for each in (q, k)]
    return [torch.cat([rope(each[..., :size], cos, sin, positions), each[..., size:]], dim=-1) for each in (q, k)]
