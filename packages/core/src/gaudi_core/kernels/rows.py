"""Gathering and summing rows by an index that may repeat.

On a Gaudi `index_add`, which is also the backward pass of `index_select`, loses the updates of a repeated index, and
Intel does not test `scatter_add` with one. An embedding's kernels are made for it.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["sum_rows", "take_rows"]


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows.index_select(0, index)`."""
    if rows.device.type != "hpu" or not rows.requires_grad:
        return rows.index_select(0, index)
    with torch.autocast("hpu", enabled=False):  # which would widen all rows
        return functional.embedding(index, rows.reshape(len(rows), -1)).view(-1, *rows.shape[1:])


def move_rows(rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """`take_rows`, where of all copies of a row only the one that `inverse` names gets a gradient.

    So the backward pass can gather, where it would fill and add. That takes more ops, which only a graph fuses.
    """
    if not torch.compiler.is_compiling():
        return take_rows(rows, index)
    return cast(Tensor, _Move.apply(rows, index, inverse))  # type: ignore[no-untyped-call]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(index, inverse)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        index, inverse = ctx.saved_tensors
        is_taken = index.index_select(0, inverse) == torch.arange(len(inverse), device=index.device)
        return (
            torch.where(is_taken.view(-1, *[1] * (upstream.dim() - 1)), upstream.index_select(0, inverse), 0),
            None,
            None,
        )


def sum_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """`[count, size]`: each of `rows` added to the row that `index` names."""
    if rows.device.type != "hpu":
        return rows.new_zeros(count, rows.shape[1]).index_add(0, index, rows)
    sums: Tensor = torch.ops.aten.embedding_dense_backward(rows.contiguous(), index, count, -1, False)
    return sums
