"""WavLM's attention bias: a value for each head and distance, which each query scales. Its twin is the stock module."""

from typing import Any

import torch
from torch import Tensor, nn


def has_distance_bias(attention: nn.Module) -> bool:
    return hasattr(attention, "gru_rel_pos_linear")


class DistanceTable(nn.Module):
    """The buckets are found once and on the host, since a device may round their logarithms another way."""

    buckets: Tensor

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.reach: int = attention.max_distance  # all that lie further share the last bucket
        buckets = attention._relative_positions_bucket(torch.arange(-self.reach, self.reach + 1))
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(self, embedding: nn.Module, width: int) -> Tensor:
        """`[heads, 2 * width]`, for the distances from `1 - width` to `width`."""
        distances = torch.arange(1 - width, width + 1, device=self.buckets.device).clamp(-self.reach, self.reach)
        values: Tensor = embedding(self.buckets.index_select(0, distances + self.reach))
        return values.t().contiguous()


def square_bias(table: Tensor, width: int) -> Tensor:
    """`[heads, queries, keys]`. Rows that are read one short shift by one, so no gradient needs a scatter."""
    middle = table.shape[1] // 2
    rows = table[:, middle - width : middle + width].repeat(1, width)[:, width - 1 : 2 * width**2 - 1]
    return rows.reshape(len(table), width, -1)[..., :width]


def query_gates(attention: Any, hidden: Tensor) -> Tensor:
    """`[tokens, heads]`."""
    terms = attention.gru_rel_pos_linear(hidden.unflatten(-1, (attention.num_heads, -1)))
    first, second = terms.unflatten(-1, (2, -1)).sum(dim=-1).sigmoid().unbind(-1)
    gates: Tensor = first * (second * attention.gru_rel_pos_const.view(-1) - 1) + 2
    return gates
