"""Training a script's model on a task package's packed path, where that gives the loss of the model's own pass."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any, TypeVar

from torch import Tensor, nn

from gaudi_core.common.console import say
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.kernels.recompute import move_recompute_inside
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.batching import TrainingOrder
from gaudi_core.training.placement import place_module
from gaudi_core.training.stepcheck import Trial
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed, Task

__all__ = ["NotPacked", "PackedPath"]

# A package registers a subclass of `PackedPath`, under the kind of model that it covers.
_GROUP, _KIND = "gaudi_core.packed_paths", "causal-lm"
_PACKED = "a packed forward pass"

Inputs = Mapping[str, Any]
Value = TypeVar("Value")


class NotPacked(Exception):
    """Why a model or a batch needs the model's own forward pass."""


class PackedPath(ABC):
    """A pass without padding over the weights of a model, which it leaves as it is. `inputs` come from a collator."""

    module: nn.Module
    """As `Task.module`. `build` sets this and the next two."""
    blocks: Sequence[nn.Module]
    trial: Trial
    package: str

    @abstractmethod
    def __init__(self, model: Any) -> None:
        """Raises `NotPacked` for what shows at a glance."""

    @abstractmethod
    def measure(self, inputs: Inputs) -> list[Shape]:
        """The sizes of each row, of which the first is its tokens. Raises `NotPacked`."""

    @abstractmethod
    def check(self, sizes: Sequence[Shape]) -> None:
        """The self-check, for a run with such rows. Raises `NotPacked`."""

    @abstractmethod
    def build(self, runtime: Runtime) -> None:
        """All ranks call, once each has passed the check."""

    @abstractmethod
    def needs(self, sizes: Sequence[Shape]) -> Shape:
        """The smallest shape that holds such rows."""

    @abstractmethod
    def pack(self, inputs: Inputs, shape: Shape) -> Batch:
        """In a larger shape if need be. Raises `NotPacked`."""


def packed_task(task: Task, args: TrainingArguments, runtime: Runtime) -> tuple[Task, PackedPath] | None:
    """For a placed causal language model with its own loss: a task over the same weights. All ranks must call."""
    entry = next(iter(metadata.entry_points(group=_GROUP, name=_KIND)), None)
    stock, kernels = task.train_data, runtime.record.kernels
    if entry is None or stock is None:
        return None
    try:
        with runtime.keeping_generators():
            path: PackedPath = _on_all_ranks(lambda: entry.load()(task.model))
            own = _on_all_ranks(lambda: _measure(path, stock, args))
            sizes = {row: size for each in current_world().gather(own[0]) for row, size in each.items()}
            if not any(current_world().gather(own[1])):
                return None
            _on_all_ranks(lambda: path.check(list(sizes.values())))
            path.build(runtime)
    except NotPacked as reason:
        say(f"Training with the model's own forward pass, and not a packed one: {reason}")
        return None
    say("Training on packed batches. --use_packed_path False keeps the model's own forward pass")
    kernels["evaluation"] = "the model's own forward pass"
    place_module(path.module, None, path.blocks, runtime)
    move_recompute_inside(task.model, task.blocks)
    packed = copy.copy(task)
    packed.module, packed.blocks = _EitherPass(path.module, task.module), path.blocks
    packed.train_data = _PackedExamples(stock, path, sizes, runtime)
    return packed, path


def _on_all_ranks(work: Callable[[], Value]) -> Value:
    """What one rank cannot pack, none does."""
    try:
        result, reason = work(), None
    except NotPacked as error:
        reason = str(error)
    if reason := next(filter(None, current_world().gather(reason)), None):
        raise NotPacked(reason)
    return result


def _collated(stock: Examples, rows: Sequence[int], visit: StepSeed | None) -> tuple[Batch, Inputs]:
    batch = stock.collate(rows, stock.needs(rows), visit)
    return batch, batch.inputs["model"]


def _measure(path: PackedPath, stock: Examples, args: TrainingArguments) -> tuple[dict[int, Shape], bool]:
    """This rank's rows, in the batches where the run first meets them, and whether any of those has padding."""
    world, is_padded = current_world(), False
    sizes: dict[int, Shape] = {}
    seen: set[int] = set()
    for update in TrainingOrder(stock.lengths, args, world.size).updates():
        for rows in (each for each in update.batches[world.rank :: world.size] if not seen.issuperset(each)):
            batch, inputs = _collated(stock, rows, update.seed)
            found = path.measure(inputs)
            if len(found) != len(rows):
                raise NotPacked("the collator changes the number of rows")
            if not sizes and found != path.measure(_collated(stock, rows, update.seed)[1]):
                raise NotPacked("the rows change each time that they are collated")
            sizes |= zip(rows, found, strict=True)
            is_padded |= batch.tokens < batch.positions
        seen.update(*update.batches)
        if len(seen) == len(stock):
            break
    return sizes, is_padded


class _PackedExamples(Examples):
    """The collator still makes each batch. Rows keep their order, and checkpoints their fingerprint."""

    def __init__(self, stock: Examples, path: PackedPath, sizes: Mapping[int, Shape], runtime: Runtime) -> None:
        self._stock, self._path, self._sizes, self._record = stock, path, sizes, runtime.record
        self.lengths, self.fingerprint = stock.lengths, stock.fingerprint

    def loader_threads(self, workers: int) -> int:
        return self._stock.loader_threads(workers)

    def needs(self, rows: Sequence[int]) -> Shape:
        return self._path.needs([self._sizes[row] for row in rows])

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        batch, inputs = _collated(self._stock, rows, visit)
        try:
            packed = self._path.pack(inputs, shape)
        except NotPacked as reason:  # what the first look at each row did not show
            self._record.fall_back(_PACKED, "the model's own for some batches", str(reason))
            return batch
        return replace(packed, inputs={"packed": packed.inputs}, rows=rows)


class _EitherPass(nn.Module):
    def __init__(self, packed: nn.Module, stock: nn.Module) -> None:
        super().__init__()
        self.packed, self.stock = packed, stock

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        # An evaluation switches the stock pass alone.
        outputs: dict[str, Tensor] = self.packed(inputs["packed"]) if "packed" in inputs else self.stock.train()(inputs)
        return outputs
