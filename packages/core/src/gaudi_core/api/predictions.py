"""Each evaluation batch's predictions and labels, and joining them in the data's order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import _pytree as pytree

from gaudi_core.training.task import NO_LABEL


class Kept(NamedTuple):
    """Of one batch or of all: NumPy arrays, nested as they came, or None."""

    predictions: Any
    label_ids: Any
    inputs: Any
    losses: Any


def as_arrays(tensors: Any) -> Any:
    return pytree.tree_map_only(
        Tensor, lambda each: (each.float() if each.is_floating_point() else each).numpy(), tensors
    )


def join(batches: Sequence[tuple[Sequence[int], Kept]], concatenates: bool) -> Kept:
    """From each batch's rows and values. Unless it `concatenates`, each field is a list of the batches'."""
    batches = sorted(batches, key=lambda batch: batch[0][0])
    order = np.argsort([row for rows, _ in batches for row in rows])

    def join_leaf(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        arrays = list(map(np.atleast_1d, parts))
        largest = np.max([each.shape for each in arrays], axis=0)
        padding = [[(0, 0), *((0, extra) for extra in (largest - each.shape)[1:])] for each in arrays]
        whole = np.concatenate([np.pad(*each, constant_values=NO_LABEL) for each in zip(arrays, padding, strict=True)])
        return whole[order] if len(whole) == len(order) else whole  # else it has no entry for each row

    fields = zip(*(kept for _, kept in batches), strict=True)
    if concatenates:
        return Kept(*(pytree.tree_map(join_leaf, *field) for field in fields))
    return Kept(*(None if field[0] is None else list(field) for field in fields))
