"""Our attention behind transformers' interface. It is the only layer that knows which tokens belong together."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.kernels.attention import Attention, masked_score
from gaudi_core.kernels.dropout import dropout
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.varlen import Runs
from gaudi_llm.models.obstacles import Unpackable

IMPLEMENTATION = "gaudi_packed"
_NOT_FOR_ATTENTION = ("position_ids", "cache_position")  # a block hands on whatever it was given


class Rule(NamedTuple):
    """How one layer attends."""

    kernel: Attention
    rate: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def needs_scores(self) -> bool:
        """No fused kernel has a place for these."""
        return self.softcap is not None or self.sinks is not None

    def mask(self, queries: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
        """`[1, 1, queries, keys]`, for the queries' positions."""
        distance = queries[:, None] - torch.arange(keys, device=queries.device)
        is_visible = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        return torch.where(is_visible, 0, masked_score(dtype)).to(dtype)[None, None]

    def mix(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """On `[rows, heads, width, size]`. Without a mask, the queries' positions count from 0."""
        width = q.shape[2]
        if mask is None and (self.needs_scores or (self.window or width) < width):
            mask = self.mask(torch.arange(width, device=q.device), width, q.dtype).expand(len(q), -1, -1, -1)
        if mask is None or not self.needs_scores:
            return self.kernel(q, k, v, mask, self.rate, mask is None)
        # The heads that share their keys go through one product.
        grouped = (q * (q.shape[-1] ** -0.5 / (self.softcap or 1))).reshape(*k.shape[:2], -1, q.shape[-1])
        scores = (grouped @ k.mT).view(*q.shape[:3], -1)
        scores = mask + (scores if self.softcap is None else scores.tanh() * self.softcap)
        if self.sinks is not None:  # a key that takes weight, and has no value
            scores = torch.cat([scores, self.sinks.to(scores.dtype).view(-1, 1, 1).expand(*q.shape[:3], 1)], dim=-1)
        weights = dropout(scores.softmax(dim=-1)[..., : k.shape[2]], self.rate).to(v.dtype)
        return (weights.reshape(*grouped.shape[:3], -1) @ v).view(q.shape)


class Context(Protocol):
    """Tells attention which tokens belong together."""

    def attend(self, layer: nn.Module, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Takes and returns `[tokens, heads, size]`."""


class Rows(NamedTuple):
    """Gives each example a row in which it sees only itself. Spare cells come last, where no causal query looks."""

    grids: Grids
    runs: Runs | None
    """With these, all examples lie end to end in one row. Only for a model whose rules are all plain."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Rows":
        return cls(Grids.of(inputs), Runs.of(inputs))

    def attend(self, layer: nn.Module, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def mix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if self.runs is not None:
                return self.runs.attend(query.squeeze(0), key.squeeze(0), value.squeeze(0), rule.rate, True)[None]
            return rule.mix(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).transpose(1, 2)

        return self.grids.map(mix, (q, k, v))


class Packing(NamedTuple):
    """The keyword argument `packing`, which a stock model hands down to its attention."""

    context: Context
    kernel: Attention
    dtype: torch.dtype


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[rows, heads, tokens, size]`, and returns `[rows, tokens, heads, size]`. Packed examples are one row."""
    if packing is None:
        raise Unpackable("the model's layers cannot tell its attention where each example ends")
    known = [options.pop(name, None) for name in ("sliding_window", "softcap", "s_aux")]
    for name, option in {"mask of its own": attention_mask, **options}.items():
        if isinstance(option, Tensor) and name not in _NOT_FOR_ATTENTION:
            raise Unpackable(f"the model's attention takes a {name}")
    size, spare = query.shape[-1], query.shape[-1] - value.shape[-1]
    if scaling is not None and abs(scaling * size**0.5 - 1) > 1e-9:
        query = query * (scaling * size**0.5)
    if spare:  # latent attention has narrower values, and the kernels want one size
        value = functional.pad(value, (0, spare))
    # Autocast does not reach fused kernels.
    q, k, v = (each.transpose(1, 2).flatten(0, 1).to(packing.dtype) for each in (query, key, value))
    mixed = packing.context.attend(layer, Rule(packing.kernel, dropout, *known), q, k, v).unflatten(0, (len(query), -1))
    return (mixed[..., :-spare] if spare else mixed).contiguous(), None


# With no mask function under this name, transformers builds no mask.
transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
