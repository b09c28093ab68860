"""Gaudi's autocast: two lists that are read once, on load, and a fixed promote list."""

import os
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaudi_sim.native import native

# Kept apart from gaudi-core's copies on purpose: a slip in either then shows in the tests.
_LOWER = """addmm addbmm batch_norm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
dot dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear matmul mean mm mul mv softmax
log_softmax scaled_dot_product_attention"""
_FP32 = """acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp expm1
hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh smooth_l1_loss
soft_margin_loss softplus tan topk triplet_margin_loss truediv true_divide"""
_PROMOTE = "add addcmul addcdiv cat div exp mul pow sub iadd truediv stack"
_LOWER_FIRST_ARGUMENT_ONLY = ("layer_norm", "group_norm", "instance_norm", "batch_norm")

_KEY = "AutocastPrivateUse1"
_KEY_SET = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
_fallback = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    _fallback.fallback(torch.library.fallthrough_kernel, _KEY)  # an op in no list is left alone
    policies = dict.fromkeys(_PROMOTE.split(), "promote")
    policies |= dict.fromkeys(_read_list("PT_HPU_AUTOCAST_FP32_OPS_LIST", _FP32), "fp32")
    policies |= dict.fromkeys(_read_list("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", _LOWER), "lower")
    for qualified_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified_name.removeprefix("aten::").partition(".")
        if name in policies:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op._schema.is_mutable:
                _library.impl(op, _casting(op, name, policies[name]), _KEY)
    # The bridge registers these in C++, so Python's guard against registering twice does not know of them.
    torch.library._impls.difference_update(_library._op_impls)
    _library._op_impls.clear()


def _read_list(variable: str, default: str) -> list[str]:
    """A file replaces the default. Its lines are matched exactly, so one that ends in CR matches nothing."""
    if variable in os.environ:
        try:
            return Path(os.environ[variable]).read_bytes().decode(errors="replace").split("\n")
        except OSError as error:
            print(f"gaudi-sim: cannot read {variable} ({error}); the default list applies", file=sys.stderr)
    return default.split()


def _casting(op: Any, name: str, policy: str) -> Callable[..., Any]:
    @native
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if policy == "promote":
            dtypes = [each.dtype for arg in args for each in (arg if isinstance(arg, list) else [arg]) if _casts(each)]
            dtype = reduce(torch.promote_types, dtypes, dtypes[0] if dtypes else torch.float32)
        else:
            dtype = torch.float32 if policy == "fp32" else torch.get_autocast_dtype("hpu")
        with torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
            if policy == "lower" and name in _LOWER_FIRST_ARGUMENT_ONLY:
                return op(_cast(args[0], dtype), *args[1:], **kwargs)
            return op(*_cast(list(args), dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})

    return kernel


def _casts(value: Any) -> bool:
    floats = (torch.float32, torch.bfloat16, torch.float16)
    return isinstance(value, Tensor) and value.dtype in floats and value.device.type == "hpu"


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _casts(value) else value
