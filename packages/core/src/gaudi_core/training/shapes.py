"""Planning the few shapes that a run's batches are padded to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import ge

import numpy as np

from gaudi_core.training.task import Shape

__all__ = ["plan_shapes"]

_TOKEN_MULTIPLE = 8
_CLOSE_SHARE = 0.75
_MOST_CUTS = 256  # bounds the planning time, whatever the size of the data


@dataclass(frozen=True)
class ShapePlan:
    """The shapes that a run's batches are padded to."""

    shapes: tuple[Shape, ...] = ()
    """Fewest tokens first. With none, every batch keeps its own shape."""

    def fit(self, need: Shape) -> Shape:
        """The cheapest planned shape that holds `need`."""
        if not self.shapes:
            return tuple(map(int, need))  # Dynamo takes NumPy's for variables
        return next(shape for shape in self.shapes if all(map(ge, shape, need)))


def plan_shapes(needs: Iterable[Shape], most: int | None, cheap: Sequence[int] = ()) -> ShapePlan:
    """At most `most` shapes that hold all `needs` with the fewest padded tokens. None plans nothing.

    The sizes at the indices `cheap` are made equal where they are close, so that the shapes share compiled ops.
    """
    if most is None:
        return ShapePlan()
    counts = Counter((-(-need[0] // _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE, *need[1:]) for need in needs)
    sizes = np.array(sorted(counts))
    batches_below = np.cumsum([0, *(counts[size] for size in sorted(counts))])

    # A shape serves a run of the sorted needs, and a run may end wherever the token count changes.
    cuts = np.flatnonzero(np.diff(sizes[:, 0], prepend=-1, append=-1))
    cuts = np.unique(cuts[np.linspace(0, len(cuts) - 1, _MOST_CUTS).round().astype(int)])
    run_cost = (batches_below[cuts] - batches_below[cuts, None]) * sizes[cuts - 1, 0].astype(float)
    run_cost[np.tril_indices(len(cuts))] = np.inf

    # cost[j] is the least that the needs before cut j cost with the shapes placed so far.
    cost = np.where(cuts == 0, 0, np.inf)
    starts = []
    for _ in range(min(most, len(cuts) - 1)):
        totals = cost[:, None] + run_cost
        starts.append(totals.argmin(axis=0))
        cost = totals.min(axis=0)
    chosen = [len(cuts) - 1]
    for start in reversed(starts):
        chosen.insert(0, start[chosen[0]])
    shapes = np.array([sizes[low:high].max(axis=0) for low, high in pairwise(cuts[chosen])])
    for index in cheap:
        largest = shapes[:, index].max()
        shapes[shapes[:, index] >= _CLOSE_SHARE * largest, index] = largest
    return ShapePlan(tuple(map(tuple, shapes.tolist())))
