"""A user's data set and collator as `Examples`, with token batches padded to the planned widths."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import NO_LABEL, Batch, Examples, Shape, StepSeed

_SAMPLED_ROWS = 32

Collator = Callable[[list[Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class ModelInputs:
    """What we know of the inputs that a model takes."""

    columns: Collection[str] | None
    """Those to keep, or None for all."""
    labels: Sequence[str]
    loss_terms: Literal["labels", "shifted labels", "rows"]
    pad_values: Mapping[str, int]
    """The inputs that may be padded on the right, and with what."""
    agree: Callable[[Mapping[str, Any], Mapping[str, Any]], bool]
    """Whether the model gives the same results for a batch and for its padded form."""

    def count(self, inputs: Mapping[str, Any], rows: int) -> int:
        """The number of terms in the model's loss."""
        labels = inputs.get("labels")
        if (
            self.loss_terms == "rows"
            or not isinstance(labels, Tensor)
            or labels.is_floating_point()
            or not labels.dim()
        ):
            return rows
        return int(((labels[..., 1:] if self.loss_terms == "shifted labels" else labels) != NO_LABEL).sum())

    def pad(self, inputs: Mapping[str, Any], width: int) -> dict[str, Any]:
        return {
            key: functional.pad(value, (0, max(0, width - value.shape[1])), value=self.pad_values[key])
            if key in self.pad_values and value.dim() == 2
            else value
            for key, value in inputs.items()
        }


class CollatedExamples(Examples):
    """A shape is (width,). A short batch keeps its own number of rows, since not every loss can ignore a row."""

    def __init__(
        self, dataset: Any, name: str, collator: Collator, model: ModelInputs, runtime: Runtime, keeps_outputs: bool
    ) -> None:
        _check_dataset(dataset, name)
        self._dataset = dataset
        self._collator = collator
        self._model = model
        self._keeps_outputs = keeps_outputs
        self._is_on_cpu = runtime.device.type == "cpu"
        if not self._row(0):
            raise UserError(
                f"No column of {name} is an input of the model. Tokenise it first, or set remove_unused_columns=False."
            )
        self.lengths = self._measure()
        self.fingerprint = hashlib.sha256(self.lengths.tobytes() + self._sample_content()).hexdigest()
        self._widths: dict[int, int] | None = None
        if runtime.max_shapes is not None and len(set(self.lengths)) > 1:
            self._widths = self._collated_widths()
            if self._widths is None:
                runtime.record.fall_back(
                    "planned shapes", "each batch's own", f"{name} cannot safely be padded further"
                )

    def _row(self, index: int) -> Any:
        row, columns = self._dataset[index], self._model.columns
        return {key: row[key] for key in row if key in columns} if columns and isinstance(row, Mapping) else row

    def _sample_content(self) -> bytes:
        """The tokens and labels of some rows, or nothing if the data set changes them on each read."""

        def read() -> bytes:
            rows = map(self._row, np.unique(np.linspace(0, len(self._dataset) - 1, _SAMPLED_ROWS, dtype=int)).tolist())
            keys = ("input_ids", "label", "labels")
            cells = [row[key] for row in rows if isinstance(row, Mapping) for key in keys if key in row]
            return repr([cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]).encode()

        return content if (content := read()) == read() else b""

    def _measure(self) -> Any:
        first = self._row(0)
        if not isinstance(first, Mapping) or np.ndim(first.get("input_ids", 0)) != 1:
            return np.ones(len(self._dataset), np.int64)
        is_plain_table = getattr(self._dataset, "format", {"type": "custom"})["type"] != "custom"
        if is_plain_table:  # a datasets.Dataset, whose columns read far faster than its rows
            chunks = self._dataset.with_format("arrow", columns=["input_ids"]).iter(batch_size=10_000)
            lengths = [len(ids) for chunk in chunks for ids in chunk["input_ids"]]
        else:
            lengths = [len(self._dataset[index]["input_ids"]) for index in range(len(self._dataset))]
        return np.array(lengths, np.int64)

    def _collated_widths(self) -> dict[int, int] | None:
        """The width that the collator gives each length, which it may round up. None if we cannot add to it."""
        lengths, rows = np.unique(self.lengths, return_index=True)
        widths = {}
        with torch.random.fork_rng(devices=[]):
            for length, row in zip(lengths.tolist(), rows.tolist(), strict=True):
                inputs = self._collator([self._row(row)])
                wide = {key: value.shape for key, value in inputs.items() if np.ndim(value) > 1}
                if "attention_mask" not in wide or not set(wide) <= set(self._model.pad_values):
                    return None
                if set(wide.values()) != {(1, wide["attention_mask"][1])}:
                    return None
                widths[length] = wide["attention_mask"][1]
            # Some models read the last position or mix positions past the mask, and only a trial shows it.
            shortest = self._collator([self._row(int(rows[0]))])
            return widths if self._model.agree(shortest, self._model.pad(shortest, max(widths.values()))) else None

    def loader_threads(self, workers: int) -> int:
        # A collator may draw from torch's generator, which on a CPU is also the one that dropout uses.
        return 0 if self._is_on_cpu else super().loader_threads(workers)

    def needs(self, rows: Sequence[int]) -> Shape:
        return (self._widths[int(self.lengths[list(rows)].max())] if self._widths else 1,)

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        inputs = dict(self._collator([self._row(row) for row in rows]))
        if self._widths:  # a planned width is rounded up, and may pass the model's last position
            inputs = self._model.pad(inputs, min(shape[0], max(self._widths.values())))
        count = self._model.count(inputs, len(rows))
        positions = inputs["input_ids"].numel() if "input_ids" in inputs else len(rows)
        tokens = int(inputs["attention_mask"].sum()) if {"input_ids", "attention_mask"} <= set(inputs) else positions
        wrapped = {"model": inputs, "count": torch.tensor(float(count)), "keeps_outputs": self._keeps_outputs}
        return Batch(wrapped, rows, count, tokens, positions)


def _check_dataset(dataset: Any, name: str) -> None:
    if dataset is None:
        raise UserError(f"GaudiTrainer needs {name} for this. Pass one.")
    if isinstance(dataset, Mapping):
        raise UserError(f"GaudiTrainer does not support a dict as {name}. Pass one of {', '.join(map(str, dataset))}.")
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(f"GaudiTrainer does not support an iterable {name}. Pass one with a length and indexing.")
    if len(dataset) == 0:
        raise UserError(f"{name} has no rows. Pass one with at least one.")
