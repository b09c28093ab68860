"""A GPU's flash attention over examples that lie end to end, which needs no grid and no mask."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from gaudi_core.kernels.attention import demanding_flag, plain_attention
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, check_kernel

__all__ = ["Runs", "choose_varlen", "run_inputs"]

_NAME = "variable-length flash attention"
_SPARE_RUN = 128
_LARGEST_HEAD = 256


def run_inputs(
    lengths: Sequence[int], tokens: int, examples: int, width: int
) -> tuple[dict[str, Any], tuple[int, int]]:
    """For `Runs.of`, and `Batch.scores`. Spare tokens get short runs, as the kernel leaves any other's result unset."""
    spare = min(width, _SPARE_RUN)
    runs = [0, *lengths, *[spare] * (examples - len(lengths) + tokens // spare + 1)]
    bounds = np.minimum(np.cumsum(runs), tokens).astype(np.int32)
    scores = sum(int(each) ** 2 for each in lengths), int(np.square(np.diff(bounds), dtype=np.int64).sum())
    return {"run_bounds": torch.from_numpy(bounds), "longest_run": width}, scores


class Runs(NamedTuple):
    bounds: Tensor
    longest: int

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Runs | None":
        return cls(inputs["run_bounds"], inputs["longest_run"]) if "run_bounds" in inputs else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rate: float, causal: bool) -> Tensor:
        """On `[tokens, heads, size]`. torch's `varlen_attn` calls the same op, but offers no dropout."""
        kernel, (bounds, longest) = torch.ops.aten._flash_attention_forward, self
        return cast(Tensor, kernel(q, k, v, bounds, bounds, longest, longest, rate, causal, False)[0])


def plain_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], causal: bool) -> Tensor:
    runs = zip(*(each.transpose(0, 1)[None].split(list(lengths), dim=2) for each in (q, k, v)), strict=True)
    return torch.cat([plain_attention(query, key, value, None, 0.0, causal) for query, key, value in runs], dim=2)[
        0
    ].transpose(0, 1)


def choose_varlen(runtime: Runtime, head_size: int, causal: bool = False) -> bool:
    """Only with CUDA graphs, since neither has run on a GPU yet."""
    fits = runtime.dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= _LARGEST_HEAD
    if runtime.device.type != "cuda" or not runtime.replays_training or not fits or demanding_flag(runtime):
        return False
    query, key, value = torch.randn(3, 28, 4, head_size, generator=torch.Generator().manual_seed(0))
    heads = 2 if causal else 4
    runs = Runs.of(runtime.to_device(run_inputs([16, 9], 28, 3, 16)[0]))
    assert runs is not None
    mismatch = check_kernel(
        lambda q, k, v: runs.attend(q, k, v, 0.0, causal),
        lambda q, k, v: plain_varlen(q, k, v, [16, 9, 3], causal),
        runtime,
        {"query": query, "key": key[:, :heads], "value": value[:, :heads]},
    )
    if is_used := accept(runtime, _NAME, mismatch, fallback="attention in grids"):
        runtime.record.kernels["attention"] = _NAME
    return is_used
