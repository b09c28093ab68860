"""Where packed examples meet attention: each gets a row in one of a few right-padded grids of different widths.

`GridLayout` is the host's side, and `Grids` the device's.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaudi_core.kernels.rows import move_rows, take_rows

__all__ = ["GridLayout", "Grids", "cut_grids", "narrower_widths"]

Sizes = tuple[tuple[int, int], ...]
"""The rows and the width of each grid, widest first."""

_RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_GRIDS = 3
_SCORES_PER_CALL = 2**14  # an estimate of what an accelerator computes for each head in the time that a call costs
_SCORES_PER_CELL = 256  # the same for a cell's gathers, and for Wav2Vec2's positional convolution on it


def narrower_widths(lengths: Sequence[int]) -> tuple[int, ...]:
    """The width that a batch needs without its longest row, without its two longest, and so on.

    As part of a shape, they let it hold every batch that needs no more in each place.
    """
    longest_first = sorted(map(int, lengths), reverse=True)
    return tuple(longest_first[rank] if rank < len(lengths) else 0 for rank in _RANKS)


@lru_cache(maxsize=64)
def cut_grids(examples: int, width: int, narrower: tuple[int, ...]) -> Sizes:
    """The cheapest grids for a shape."""
    widths = {0: width} | {rank: max(1, each) for rank, each in zip(_RANKS, narrower, strict=True) if rank < examples}
    choices = [
        tuple((end - start, widths[start]) for start, end in pairwise((0, *cuts, examples)))
        for count in range(_MOST_GRIDS)
        for cuts in combinations(list(widths)[1:], count)
    ]
    return min(choices, key=_cost)


def _cost(sizes: Sizes) -> int:
    return sum(rows * width * (width + _SCORES_PER_CELL) + _SCORES_PER_CALL for rows, width in sizes)


class GridLayout:
    """Gives the longest rows the first places."""

    def __init__(self, lengths: Sequence[int], sizes: Sizes) -> None:
        self.sizes = sizes
        widths = np.repeat([width for _, width in sizes], [rows for rows, _ in sizes])
        starts = (np.cumsum(widths) - widths)[np.argsort(np.argsort(np.negative(lengths), kind="stable"))]
        self.cells = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
        """Those of each row in turn."""
        self.cell_count = int(widths.sum())
        self.scores = sum(int(length) ** 2 for length in lengths), int(np.square(widths).sum())
        """See `Batch.scores`."""

    def inputs(self, places: NDArray[np.int64], tokens: int) -> dict[str, Any]:
        """For `Grids.of`. `places` says where among the packed `tokens` the content of each of `cells` lies.

        Spare tokens and cells point at index 0. Nothing that is scored reads them, so their gradient is zero.
        """
        cell_token, token_cell = np.zeros(self.cell_count, np.int64), np.zeros(tokens, np.int64)
        cell_token[self.cells], token_cell[places] = places, self.cells
        return {
            "grids": self.sizes,
            "cell_token": torch.from_numpy(cell_token),
            "token_cell": torch.from_numpy(token_cell),
        }


class Grids(NamedTuple):
    sizes: Sizes
    cell_token: Tensor | None = None
    token_cell: Tensor | None = None
    """Both are None where the tokens already lie in rows."""
    shares_tokens: bool = True
    """Whether a token may lie in several rows."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Grids":
        return cls(
            inputs["grids"], inputs.get("cell_token"), inputs.get("token_cell"), inputs.get("shares_tokens", True)
        )

    def cut(self, cells: Tensor) -> list[Tensor]:
        """From `[cells, ...]` to `[rows, width, ...]` for each grid."""
        parts = cells.split([rows * width for rows, width in self.sizes]) if len(self.sizes) > 1 else [cells]
        return [part.unflatten(0, size) for part, size in zip(parts, self.sizes, strict=True)]

    def map(self, function: Callable[..., Tensor], packed: Sequence[Tensor], *others: Sequence[Any]) -> Tensor:
        """Call `function` with each grid of the `packed` tensors and its item of `others`, and pack the results."""
        if self.cell_token is None or len(packed) == 1 or packed[0].is_cpu:
            grids = list(zip(*[self.cut(self._cells(each)) for each in packed], strict=True))
        else:  # one gather for all
            joined, sizes = self._cells(torch.cat(list(packed), dim=1)), [each.shape[1] for each in packed]
            grids = [each.split(sizes, dim=2) for each in self.cut(joined)]
        results = [function(*grid, *items).flatten(0, 1) for grid, *items in zip(grids, *others, strict=True)]
        cells = torch.cat(results) if len(results) > 1 else results[0]
        if self.cell_token is None or self.token_cell is None:
            return cells
        return move_rows(cells, self.token_cell, self.cell_token)

    def _cells(self, packed: Tensor) -> Tensor:
        if self.cell_token is None or self.token_cell is None:
            return packed
        if self.shares_tokens:
            return take_rows(packed, self.cell_token)
        return move_rows(packed, self.cell_token, self.token_cell)
