"""Which rows share a batch and an update. Shapes are planned afterwards and never change this."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.training.task import StepSeed

# --group_by_length sorts within pools of this many updates, so that epochs still differ.
__all__ = ["TrainingOrder"]

_UPDATES_PER_POOL = 50


@dataclass(frozen=True)
class UpdateRows:
    """The row numbers in each batch of one update."""

    seed: StepSeed
    batches: list[list[int]]
    """With several ranks, the first of each rank, then the second of each, and so on. Some may be empty."""


class TrainingOrder:
    """The rows of every update, as a function of the seed alone."""

    def __init__(self, lengths: NDArray[np.int64], args: TrainingArguments, ranks: int = 1) -> None:
        self._ranks = ranks
        self._lengths = lengths
        self._args = args
        self._update_size = args.per_device_train_batch_size * ranks * args.gradient_accumulation_steps
        side_by_side = args.asked_batch_size * ranks  # so that smaller batches leave out the same rows
        self._rows_per_epoch = len(lengths) - (len(lengths) % side_by_side if args.dataloader_drop_last else 0)
        if self._rows_per_epoch == 0:
            raise UserError(
                f"{len(lengths)} training rows do not fill one batch of {side_by_side}. "
                "Remove --dataloader_drop_last, or lower --per_device_train_batch_size."
            )
        self.steps_per_epoch = math.ceil(self._rows_per_epoch / self._update_size)
        self.total_steps = args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * self.steps_per_epoch)

    def updates(self, steps_done: int = 0) -> Iterator[UpdateRows]:
        order: list[int] = []
        for step in range(steps_done, self.total_steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or not order:
                order = self._epoch_order(epoch)
            rows = order[position * self._update_size : (position + 1) * self._update_size]
            yield UpdateRows(
                StepSeed(self._args.seed, epoch, step), cut_update(rows, self._lengths, self._args, self._ranks)
            )

    def _epoch_order(self, epoch: int) -> list[int]:
        return shuffled(self._lengths, self._args, self._update_size, (0, epoch), self._rows_per_epoch)


def shuffled(
    lengths: NDArray[np.int64], args: TrainingArguments, update_size: int, key: tuple[int, ...], most: int | None = None
) -> list[int]:
    """The first `most` rows of the order that the seed and `key` give."""
    seed = args.seed if args.data_seed is None else args.data_seed
    order: list[int] = np.random.default_rng([seed, *key]).permutation(len(lengths))[:most].tolist()
    if not args.group_by_length:
        return order
    pools = _split(order, _UPDATES_PER_POOL * update_size)
    return [row for pool in pools for row in sorted(pool, key=lambda row: -lengths[row])]


def cut_update(rows: list[int], lengths: NDArray[np.int64], args: TrainingArguments, ranks: int) -> list[list[int]]:
    """The batches of an update, as in `UpdateRows`."""
    if ranks == 1 and not args.deepspeed:
        return _split(rows, args.per_device_train_batch_size)
    each = math.ceil(len(rows) / (args.per_device_train_batch_size * ranks))
    if args.deepspeed:  # it counts the batches to find the end of an update
        each = args.gradient_accumulation_steps
    return _deal(sorted(rows, key=lambda row: -lengths[row]), each * ranks)


def evaluation_batches(
    lengths: NDArray[np.int64], batch_size: int, one_shape: bool, ranks: int = 1, in_order: bool = False
) -> list[list[int]]:
    """Group rows to waste the least padding. Metrics do not depend on the grouping."""
    if in_order:
        return _split(list(range(len(lengths))), batch_size)
    longest_first: list[int] = np.argsort(-lengths, kind="stable").tolist()
    if not one_shape:
        return _split(longest_first, batch_size)
    return _deal(longest_first, min(len(lengths), math.ceil(len(lengths) / (batch_size * ranks)) * ranks))


def _deal(longest_first: list[int], count: int) -> list[list[int]]:
    """Back and forth like cards, so that every batch has about the same number of tokens."""
    batches: list[list[int]] = [[] for _ in range(count)]
    for turn, hand in enumerate(_split(longest_first, len(batches))):
        for batch, row in zip(batches[:: -1 if turn % 2 else 1], hand, strict=False):
            batch.append(row)
    return batches


def ceil(value: float) -> int:
    """Round up, but not on float noise: 0.07 * 100 is 7."""
    return math.ceil(round(value, 9))


def count_steps(count_or_share: float, total_steps: int) -> int:
    """A flag's value below 1 is a share of the run."""
    return ceil(count_or_share * total_steps if count_or_share < 1 else count_or_share)


def _split(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
