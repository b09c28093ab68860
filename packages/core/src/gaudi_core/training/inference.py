"""Forward passes without gradients: the batches, their launch, and reading the outputs."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from gaudi_core.common.prefetch import one_ahead, prefetch
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.batching import evaluation_batches
from gaudi_core.training.placement import Forward
from gaudi_core.training.shapes import plan_shapes
from gaudi_core.training.task import BY_SCRIPT, SCRIPT_OBSTACLE, Batch, Examples

__all__ = ["EvaluationLoader", "Inference", "read_outputs"]


class Inference:
    """Runs a module that is on the device, without gradients."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._module = module
        self._runtime = runtime
        self._forward: nn.Module | None = None

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Launch a forward pass. The outputs stay on the device."""
        if self._module.training:
            self._module.eval()
        with torch.no_grad():
            if self._forward is None:
                self._forward = self._choose_forward(batch)
            outputs = self._forward(self._runtime.send(batch.inputs))
            kept = {name: value.clone() for name, value in outputs.items()}  # a replay reuses its output buffers
        self._runtime.mark_step()
        return kept

    def _choose_forward(self, sample: Batch) -> nn.Module:
        runtime, plain = self._runtime, Forward(self._module, self._runtime)
        if not sample.inputs.get(BY_SCRIPT):
            return runtime.for_inference(plain, sample.inputs)
        if runtime.replays_inference:
            runtime.record.fall_back("HPU graphs for inference", "plain lazy mode", SCRIPT_OBSTACLE)
        return plain


def read_outputs(
    batches: Iterable[Batch], launch: Callable[[Batch], dict[str, Tensor]]
) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
    """Each batch with its outputs on the host, read one batch late so that the device has work meanwhile."""
    for batch, outputs in one_ahead((batch, launch(batch)) for batch in batches):
        yield batch, {name: value.cpu() for name, value in outputs.items()}


class EvaluationLoader:
    """The batches of one pass over `data` outside training. Where shapes are planned, they all take one.

    Each rank gets its share of them.
    """

    def __init__(self, data: Examples, batch_size: int, runtime: Runtime, workers: int = 0) -> None:
        self._data = data
        self._threads = data.loader_threads(workers)
        static = runtime.max_shapes is not None
        world = current_world()
        batches = evaluation_batches(data.lengths, batch_size, static, world.size, data.keeps_order)
        self.plan = plan_shapes(map(data.needs, batches), 1 if static else None)
        self.rounds = [list(chain(*batches[at : at + world.size])) for at in range(0, len(batches), world.size)]
        """The rows that all ranks take at a time."""
        self._rows, self._filler = batches[world.rank :: world.size], batches[-1]
        if len(self._rows) < len(self.rounds):  # sharded weights need every rank in every round
            self._rows.append([])

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Batch]:
        return prefetch(self._collate, self._rows, self._threads)

    def _collate(self, rows: list[int]) -> Batch:
        taken = rows or self._filler
        batch = self._data.collate(taken, self.plan.fit(self._data.needs(taken)), None)
        return batch if rows else batch.as_filler()
