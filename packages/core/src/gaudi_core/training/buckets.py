"""Gradients in a few flat tensors, so that adding, reducing and clipping them takes no op for each parameter."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.skipping import zeros_like_each

Reduce = Callable[[Tensor], Any]
"""Starts a sum over the ranks, in place. Returns the work to wait for."""


def _fill(parameters: Sequence[nn.Parameter], most_values: int) -> list[list[nn.Parameter]]:
    """Groups of one dtype, about in the order in which a backward pass completes them."""
    groups: dict[tuple[torch.dtype, int], list[nn.Parameter]] = {}
    values: Counter[torch.dtype] = Counter()
    for weight in reversed(parameters):
        key = weight.dtype, values[weight.dtype] // most_values
        groups[key] = groups.pop(key, [])  # which moves it to the end
        groups[key].append(weight)
        values[weight.dtype] += weight.numel()
    return list(groups.values())


class Buckets:
    """A bucket is filled as soon as its last gradient is there, and those are then freed. All are in fp32."""

    def __init__(self, parameters: Sequence[nn.Parameter], most_values: int, accumulates: bool) -> None:
        self._groups = _fill(parameters, most_values)
        self._accumulates = accumulates
        self._works: list[Any] = []
        self.sums: list[Tensor] = []
        """Complete after `wait`."""
        if accumulates:  # there from the start, so that each batch of an update runs the same ops
            self.sums = [
                group[0].new_zeros(sum(map(torch.numel, group)), dtype=torch.float32) for group in self._groups
            ]

    def run_backward(self, loss: Tensor, upstream: Tensor, reduce: Reduce | None) -> None:
        """The buckets go in their order, which is the same on all ranks."""
        live = [
            [weight for weight in group if weight.requires_grad] for group in self._groups
        ]  # some may be frozen now
        self._missing, self._filled = list(map(len, live)), 0
        self._late: set[int] = set()
        with ExitStack() as hooks:
            for index, group in enumerate(live):
                arrive = partial(self._arrive, index, reduce)
                for weight in group:
                    hooks.callback(weight.register_post_accumulate_grad_hook(arrive).remove)
            loss.backward(upstream)
        while self._filled < len(self._groups):  # those with a weight that the loss does not reach
            self._fill_next(reduce)
        for index in sorted(self._late):  # under reentrant checkpointing, a shared weight's gradient comes in parts
            rest = self._take(index)
            if reduce is not None:
                self._works.append(reduce(rest))
                self.wait()
            self.sums[index].add_(rest)

    def _arrive(self, index: int, reduce: Reduce | None, _: Tensor) -> None:
        if index < self._filled:
            self._late.add(index)
        self._missing[index] -= 1
        while self._filled < len(self._groups) and self._missing[self._filled] <= 0:
            self._fill_next(reduce)

    def _fill_next(self, reduce: Reduce | None) -> None:
        index = self._filled
        if self._accumulates:
            self.sums[index].add_(self._take(index))
        else:
            self.sums.append(self._take(index))
        if reduce is not None:
            self._works.append(reduce(self.sums[index]))
        self._filled += 1

    @torch.no_grad()
    def _take(self, index: int) -> Tensor:
        group = self._groups[index]
        zeros = iter(zeros_like_each([weight for weight in group if weight.grad is None]))
        flat: Tensor = torch._utils._flatten_dense_tensors(
            [next(zeros) if each.grad is None else each.grad for each in group]
        )
        for weight in group:
            weight.grad = None
        # One gradient alone comes back as it is, and may be a replayed graph's buffer.
        return flat.to(torch.float32, copy=len(group) == 1)

    def wait(self) -> None:
        """An accelerator's queue waits for the reductions, and the host goes on."""
        while self._works:
            self._works.pop(0).wait()

    def hand_out(self) -> None:
        """Make each weight's gradient a view of its bucket, for the optimizer."""
        for group, flat in zip(self._groups, self.sums, strict=True):
            views = torch._utils._unflatten_dense_tensors(flat.to(group[0].dtype), group)
            for weight, view in zip(group, views, strict=True):
                weight.grad = view if weight.is_contiguous() else torch.empty_like(weight).copy_(view)

    def clear(self) -> None:
        self.sums = [flat.zero_() for flat in self.sums if self._accumulates]
