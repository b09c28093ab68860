"""Turning examples into the inputs of a forward pass. This runs on the host, in loader threads, and so in NumPy."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gaudi_core.kernels.grids import GridLayout, cut_grids, narrower_widths
from gaudi_core.kernels.varlen import run_inputs
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed
from gaudi_llm.data.encoding import Example

Indices = NDArray[np.int64]


class PaddedExamples(Examples):
    """Each example in a row of its own, padded on the right. A shape is (tokens, examples, width, scored tokens)."""

    def __init__(self, examples: Sequence[Example], scored_multiple: int = 1, details: bool = False) -> None:
        """With `details`, a batch also says of each place how many real tokens lie there, and how long their row is."""
        self.examples = examples
        self._details = details
        self._scored_multiple = scored_multiple
        self.lengths = np.array([len(example.ids) for example in examples], np.int64)
        digest = hashlib.sha256(self.lengths.tobytes())
        for example in examples:
            digest.update(example.ids.tobytes() + example.scored.tobytes())
        self.fingerprint = digest.hexdigest()

    def needs(self, rows: Sequence[int]) -> Shape:
        width = int(self.lengths[list(rows)].max())
        scored = sum(np.count_nonzero(self.examples[row].scored) for row in rows)
        return (
            len(rows) * width,
            len(rows),
            width,
            max(1, -(-int(scored) // self._scored_multiple)) * self._scored_multiple,
        )

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        _, examples, width, scored = shape
        places = [index * width + np.arange(self.lengths[row]) for index, row in enumerate(rows)]
        arrays = self._arrays(rows, places, examples * width, scored)
        arrays["ids"] = arrays["ids"].reshape(examples, width)
        arrays["positions"] = np.tile(np.arange(width), examples)
        scores = int(np.square(self.lengths[list(rows)]).sum()), examples * width**2
        return self._batch(rows, arrays, {"grids": ((examples, width),)}, scores)

    def _arrays(self, rows: Sequence[int], places: Sequence[Indices], tokens: int, scored: int) -> dict[str, Any]:
        """`places` says where each row's tokens lie. Spare scored slots read place 0, and weigh nothing."""
        ids, positions = np.zeros((2, tokens), np.int64)
        sources, targets = [], []
        for row, place in zip(rows, places, strict=True):
            example = self.examples[row]
            ids[place], positions[place] = example.ids, np.arange(len(place))
            sources.append(place[:-1][example.scored[1:]])
            targets.append(example.ids[example.scored])
        count = sum(map(len, targets))
        details = {}
        if self._details:
            token_count, row_length = np.zeros(tokens, np.float32), np.ones(tokens, np.float32)
            for place in places:
                token_count[place] += 1
                row_length[place] = len(place)
            details = {"token_count": token_count, "row_length": row_length}
        return details | {
            "ids": ids,
            "positions": positions,
            "scored_token": np.pad(np.concatenate(sources), (0, scored - count)),
            "targets": np.pad(np.concatenate(targets, dtype=np.int64), (0, scored - count)),
            "is_scored": np.arange(scored) < count,
        }

    def _batch(
        self,
        rows: Sequence[int],
        arrays: dict[str, Any],
        others: dict[str, Any],
        scores: tuple[int, int],
        shared: int = 0,
    ) -> Batch:
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()} | others
        count, tokens = int(arrays["is_scored"].sum()), int(self.lengths[list(rows)].sum())
        return Batch(inputs, rows, count, tokens, positions=arrays["ids"].size, shared_tokens=shared, scores=scores)


class PackedExamples(PaddedExamples):
    """The examples end to end, with the indices by which attention gives each a row of its own.

    A shape ends in the `narrower_widths`.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        scored_multiple: int,
        share_prefixes: bool,
        varlen: bool = False,
        details: bool = False,
    ) -> None:
        super().__init__(examples, scored_multiple, details)
        self._share_prefixes = share_prefixes
        self._varlen = varlen

    def needs(self, rows: Sequence[int]) -> Shape:
        return self._lay_out(rows)[1], *super().needs(rows)[1:], *narrower_widths(self.lengths[list(rows)].tolist())

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        tokens, examples, width, scored = shape[:4]
        places, used = self._lay_out(rows)
        arrays = self._arrays(rows, places, tokens, scored)
        lengths = [len(place) for place in places]
        layout = GridLayout(lengths, cut_grids(examples, width, shape[4:]))
        runs, scores = dict[str, Any](), layout.scores
        if self._varlen:  # the gather stays, to give each row its own copy of a shared beginning
            runs, scores = run_inputs(lengths, layout.cell_count, examples, width)
            layout = GridLayout([sum(lengths)], ((1, layout.cell_count),))
        # A shared token gets the same result in each of its cells.
        indices = layout.inputs(np.concatenate(places), tokens) | {"shares_tokens": self._share_prefixes}
        return self._batch(rows, arrays, indices | runs, scores, shared=sum(lengths) - used)

    def _lay_out(self, rows: Sequence[int]) -> tuple[list[Indices], int]:
        """Where each row's tokens lie, and how many places that takes.

        A token's state depends only on what comes before it, so rows that begin alike can share those places.
        """
        ids = [self.examples[row].ids for row in rows]
        places: dict[int, Indices] = {}
        used, previous = 0, None
        for index in sorted(range(len(rows)), key=lambda index: ids[index].tobytes()):
            shared = np.zeros(0, np.int64)
            if self._share_prefixes and previous is not None:
                shared = places[previous][: _common_length(ids[previous], ids[index])]
            own = len(ids[index]) - len(shared)
            places[index] = np.concatenate([shared, used + np.arange(own)])
            used, previous = used + own, index
        return [places[index] for index in range(len(rows))], used


def _common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    return int(np.append(first[: len(second)] == second[: len(first)], False).argmin())
