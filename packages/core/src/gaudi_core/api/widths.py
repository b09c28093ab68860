"""Padding a collator's batches further, to the planned widths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from gaudi_core.api.inputs import ModelInputs
from gaudi_core.training.task import Shape

Inputs = Mapping[str, Any]
Lengths = Mapping[str, NDArray[np.int64]]
"""Of each row, in each column whose length varies."""

_MOST_TRIED = 512


class Widths:
    """How wide the collator makes a row of each length, which it may round up. A shape has a width for each column."""

    def __init__(self, model: ModelInputs, lengths: Lengths, collate: Callable[[int], Inputs]) -> None:
        self._model, self._tried = model, {}
        self._is_regular = True
        others = set()
        with torch.random.fork_rng(devices=[]):
            for column, of_rows in lengths.items():
                distinct, rows = np.unique(of_rows, return_index=True)
                tried = np.unique(np.linspace(0, len(rows) - 1, _MOST_TRIED, dtype=int))
                widths = []
                for row in rows[tried].tolist():
                    wide = {key: each.shape[1:] for key, each in collate(row).items() if getattr(each, "ndim", 0) > 1}
                    own = {wide[key] for key in model.sides[column] if key in wide}
                    widths.append(wide.get(column, (0,))[0])
                    self._is_regular &= own == {(widths[-1],)} and (column == "labels" or "attention_mask" in wide)
                    others.add(tuple(wide[key] for key in wide if not any(key in model.sides[at] for at in lengths)))
                self._tried[column] = distinct[tried], np.maximum.accumulate(widths)
            self._shortest = collate(int(np.argmin(next(iter(lengths.values())))))
        self._has_fixed_others = len(others) == 1
        self._is_regular &= self._has_fixed_others  # no input that we cannot pad follows the length
        self.limits: Sequence[float] = [int(widths[-1]) for _, widths in self._tried.values()]
        """A planned width is rounded up, and must not pass the model's last position."""

    @property
    def are_fixed(self) -> bool:
        """Whether the collator already gives every batch one shape."""
        return self._has_fixed_others and all(0 < widths[0] == widths[-1] for _, widths in self._tried.values())

    def is_safe(self, agree: Callable[[Inputs, Inputs], bool]) -> bool:
        """Some models read the last position or mix positions past the mask, and only a trial shows it."""
        return self._is_regular and agree(self._shortest, self.pad(self._shortest, tuple(map(int, self.limits))))

    def needs(self, lengths: Lengths, rows: Sequence[int]) -> Shape:
        needs = []
        for column, (tried, widths) in self._tried.items():
            at = np.searchsorted(tried, length := lengths[column][list(rows)].max())
            needs.append(int(widths[at] if at < len(tried) else max(widths[-1], length)))
        return tuple(needs)

    def pad(self, inputs: Inputs, shape: Shape) -> dict[str, Any]:
        padded = dict(inputs)
        for column, width, limit in zip(self._tried, shape, self.limits, strict=True):
            for key, value in self._model.sides[column].items():
                if isinstance(each := inputs.get(key), Tensor) and each.dim() == 2:
                    padded[key] = functional.pad(each, (0, max(0, int(min(width, limit)) - each.shape[1])), value=value)
        return padded
