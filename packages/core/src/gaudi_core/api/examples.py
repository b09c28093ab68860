"""A user's data set and collator as `Examples`."""

import copy
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gaudi_core.api.inputs import ModelInputs
from gaudi_core.api.widths import Inputs, Lengths, Widths
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed

_SAMPLED_ROWS = 32

Weigh = Callable[[Inputs, int, bool], tuple[int, dict[str, Any]]]
"""From a batch, its rows and whether it trains: its loss's terms, and what the module needs beside the batch."""


@dataclass(frozen=True)
class Collating:
    """A collator that gets only the `columns` of each row, or with None all of them."""

    collator: Callable[[list[Any]], Inputs]
    columns: Collection[str] | None = None

    def kept(self, row: Any) -> Any:
        is_whole = self.columns is None or not isinstance(row, Mapping)
        return row if is_whole else {key: row[key] for key in row if key in (self.columns or ())}

    def __call__(self, rows: Sequence[Any]) -> Inputs:
        return self.collator([self.kept(row) for row in rows])


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, torch.utils.data.IterableDataset) or not is_indexed


def check_dataset(dataset: Any, name: str) -> None:
    if dataset is None:
        raise UserError(f"GaudiTrainer needs {name} for this. Pass one.")
    if isinstance(dataset, Mapping):
        raise UserError(f"GaudiTrainer does not support a dict as {name}. Pass one of {', '.join(map(str, dataset))}.")
    if not is_stream(dataset) and len(dataset) == 0:
        raise UserError(f"{name} has no rows. Pass one with at least one.")


class CollatedExamples(Examples):
    """A short batch keeps its own number of rows, since not every loss can ignore a row."""

    widths: Widths | None = None
    """None where batches keep the collator's shapes."""
    has_threads = False
    by_script = False

    def __init__(self, dataset: Any, name: str, collating: Collating, model: ModelInputs, weigh: Weigh) -> None:
        check_dataset(dataset, name)
        self._is_table = getattr(dataset, "format", {"type": "custom"})["type"] != "custom"  # a datasets.Dataset
        if self._is_table and (kept := list(collating.kept(dict.fromkeys(dataset.column_names)))):
            dataset = dataset.select_columns(kept)  # or each read would decode the others too
        self._dataset, self._name, self._collating, self._model, self._weigh = dataset, name, collating, model, weigh
        if isinstance(first := self._row(0), Mapping) and not first:
            raise UserError(
                f"No column of {name} is an input of the model. Tokenise it first, or set remove_unused_columns=False."
            )
        self._measured: Lengths = {}
        self.lengths = self._measure("input_ids")
        self.fingerprint = hashlib.sha256(self.lengths.tobytes() + self._sample_content()).hexdigest()

    def over(self, rows: Sequence[Any]) -> "CollatedExamples":
        """Other rows, treated like these."""
        other = copy.copy(self)
        other._dataset, other._is_table = rows, False
        other.lengths = other._measure("input_ids")
        other._measured = {column: other._measure(column) for column in self._measured}
        return other

    def collated_by(self, collating: Collating) -> "CollatedExamples":
        other = copy.copy(self)
        other._collating = collating
        return other

    def measure_main_input(self) -> None:
        """For grouping by length, where the rows hold no tokens."""
        if "input_ids" not in self._model.sides:
            self.lengths = self._measure(next(iter(self._model.sides)))

    def plan_widths(self, agree: Callable[[Inputs, Inputs], bool], runtime: Runtime) -> None:
        """`agree` tells whether a batch and its padded form give the same results."""
        is_cheap = self._is_table or isinstance(self._dataset, list)  # others may decode a file for each row
        columns = [column for column in self._model.sides if is_cheap or "input_ids" in self._model.sides]
        measured = {column: self.lengths if column == "input_ids" else self._measure(column) for column in columns}
        if varying := {column: each for column, each in measured.items() if each.min() < each.max()}:
            widths = Widths(self._model, varying, lambda row: self.collated([row]))
            if widths.are_fixed:
                return
            if widths.is_safe(agree):
                self.widths, self._measured = widths, varying
            else:
                reason = f"{self._name} cannot safely be padded further"
                runtime.record.fall_back("planned shapes", "each batch's own", reason)

    def _row(self, index: int) -> Any:
        return self._collating.kept(self._dataset[index])

    def _sample_content(self) -> bytes:
        """The tokens and labels of some rows, or nothing if the data set changes them on each read."""

        def read() -> bytes:
            rows = map(self._row, np.unique(np.linspace(0, len(self._dataset) - 1, _SAMPLED_ROWS, dtype=int)).tolist())
            keys = ("input_ids", "label", "labels")
            cells = [row[key] for row in rows if isinstance(row, Mapping) for key in keys if key in row]
            return repr([cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]).encode()

        return content if (content := read()) == read() else b""

    def _measure(self, column: str) -> Any:
        first = self._row(0)
        if not isinstance(first, Mapping) or np.ndim(first.get(column, 0)) != 1:
            return np.ones(len(self._dataset), np.int64)
        if self._is_table:  # whose columns read far faster than its rows
            chunks = self._dataset.with_format("arrow", columns=[column]).iter(batch_size=1000)
            lengths = [len(values) for chunk in chunks for values in chunk[column]]
        else:
            lengths = [len(self._dataset[index][column]) for index in range(len(self._dataset))]
        return np.array(lengths, np.int64)

    def loader_threads(self, workers: int) -> int:
        return super().loader_threads(workers) if self.has_threads else 0

    def needs(self, rows: Sequence[int]) -> Shape:
        return self.widths.needs(self._measured, rows) if self.widths else (1,)

    def collated(self, rows: Sequence[int]) -> dict[str, Any]:
        """As the script's collator gives them. Like a `DataLoader`, it reads them at once where it can."""
        at_once = getattr(self._dataset, "__getitems__", None)
        return dict(self._collating(at_once(list(rows)) if at_once else [self._dataset[row] for row in rows]))

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        inputs = self.widths.pad(self.collated(rows), shape) if self.widths else self.collated(rows)
        count, beside = self._weigh(inputs, len(rows), visit is not None)
        positions = inputs["input_ids"].numel() if "input_ids" in inputs else len(rows)
        tokens = int(inputs["attention_mask"].sum()) if {"input_ids", "attention_mask"} <= set(inputs) else positions
        return Batch({"model": inputs, **beside}, rows, count, min(tokens, positions), positions)
