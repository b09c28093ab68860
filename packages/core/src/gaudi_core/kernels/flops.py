"""Counting the matrix work that training needs, forward and backward. A multiply-add counts as two."""

from collections.abc import Iterable

from torch import Tensor

__all__ = ["score_flops", "weight_flops"]


def weight_flops(weights: Iterable[Tensor]) -> float:
    """For one token. A frozen matrix takes two products, and a trained one three."""
    shapes = ((getattr(each, "ds_shape", each.shape), each.requires_grad) for each in weights)  # a shard looks empty
    return sum((4.0 + 2 * is_trained) * shape.numel() for shape, is_trained in shapes if len(shape) > 1)


def score_flops(channels: int) -> float:
    """For one query and one key, in an attention whose heads together are this wide."""
    return 12.0 * channels
