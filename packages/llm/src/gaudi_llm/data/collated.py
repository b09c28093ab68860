"""The padded batches of a script's own collator, without their padding."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gaudi_core.api.packing import NotPacked
from gaudi_core.training.task import Shape
from gaudi_llm.data.batches import Indices, PackedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.data.tokens import COLUMNS

_NO_LABEL = -100


class Row(NamedTuple):
    example: Example
    targets: Indices
    """The labels of the scored tokens, which need not be their ids."""
    start: int
    """The padding on its left, which a stock model counts in its positions."""


def unpadded_rows(inputs: Mapping[str, Any]) -> list[Row]:
    """Raises `NotPacked` if they would not give the loss of the padded batch."""
    if others := sorted(set(inputs) - set(COLUMNS)):
        raise NotPacked(f"the batches hold {', '.join(others)}")
    tensors = [inputs.get(name) for name in COLUMNS]
    arrays = [each.cpu().numpy() for each in tensors if isinstance(each, Tensor) and not each.is_floating_point()]
    if len(arrays) < len(COLUMNS) or arrays[0].ndim != 2 or len({each.shape for each in arrays}) > 1:
        raise NotPacked(f"the batches need {', '.join(COLUMNS)} as whole numbers of one shape")
    rows = []
    for ids, labels, mask in zip(*arrays, strict=True):
        real, is_scored = np.flatnonzero(mask), labels != _NO_LABEL
        if not len(real) or real[-1] - real[0] >= len(real) or (mask[real] != 1).any():
            raise NotPacked("an attention_mask is not one run of ones")
        start, end = int(real[0]), int(real[-1]) + 1
        is_scored[0] = False  # nothing comes before it
        if is_scored[:start].any() or is_scored[end:].any():
            raise NotPacked("labels on padding are scored")
        if is_scored[start]:
            raise NotPacked("a row's first token is predicted from the padding on its left")
        rows.append(Row(Example(ids[start:end].astype(np.int32), is_scored[start:end]), labels[is_scored], start))
    return rows


class PackedRows(PackedExamples):
    """Those of one batch. `options` are `PackedExamples`', and must share no prefixes."""

    def __init__(self, rows: Sequence[Row], **options: Any) -> None:
        super().__init__([row.example for row in rows], **options)
        self._rows = rows

    @classmethod
    def shape_for(cls, sizes: Sequence[Sequence[int]], **options: Any) -> Shape:
        """For any rows with these numbers of tokens and of scored ones."""
        blank = [Example(np.zeros(tokens, np.int32), np.arange(tokens) < scored) for tokens, scored in sizes]
        return PackedExamples(blank, **options).needs(range(len(blank)))

    def _arrays(self, rows: Sequence[int], places: Sequence[Indices], tokens: int, scored: int) -> dict[str, Any]:
        arrays = super()._arrays(rows, places, tokens, scored)
        for row, place in zip(rows, places, strict=True):
            arrays["positions"][place] += self._rows[row].start
        targets = np.concatenate([self._rows[row].targets for row in rows])
        arrays["targets"][: len(targets)] = targets
        return arrays
