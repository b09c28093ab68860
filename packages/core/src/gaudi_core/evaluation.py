"""Forward passes over a split, and the metrics that they add up to."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from gaudi_core.arguments import TrainingArguments
from gaudi_core.batching import evaluation_batches
from gaudi_core.engine import Inference
from gaudi_core.prefetch import prefetch
from gaudi_core.profiling import profiled
from gaudi_core.progress import track
from gaudi_core.runtime.base import Runtime
from gaudi_core.shapes import plan_shapes
from gaudi_core.task import Batch, Examples, Shape, Task
from gaudi_core.throughput import Stopwatch

__all__ = ["read_outputs"]


def read_outputs(
    batches: Iterable[Batch], launch: Callable[[Batch], dict[str, Tensor]]
) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
    """Each batch with its outputs on the host, read one batch late so that the device has work meanwhile."""
    launched = ((batch, launch(batch)) for batch in batches)
    for current, _ in pairwise(chain(launched, [None])):
        assert current is not None
        yield current[0], {name: value.cpu() for name, value in current[1].items()}


class Pass:
    """The batches of one pass over `data` outside training. Where shapes are planned, they all take one.

    Each rank gets its share of them.
    """

    def __init__(self, data: Examples, batch_size: int, runtime: Runtime, workers: int = 0) -> None:
        self._data = data
        self._threads = data.loader_threads(workers)
        static = runtime.max_shapes is not None
        world = runtime.world
        batches = evaluation_batches(data.lengths, batch_size, static, world.size)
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


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    totals: dict[str, Any]


class Evaluator:
    def __init__(self, task: Task, args: TrainingArguments, runtime: Runtime) -> None:
        self._task = task
        self._args = args
        self._runtime = runtime
        self.shapes: tuple[Shape, ...] = ()

    @cached_property
    def _infer(self) -> Inference:
        return Inference(self._task.module, self._runtime)  # late, as DeepSpeed may take the module over

    def evaluate(self, data: Examples, final: bool, prefix: str = "eval") -> Evaluation:
        args, runtime = self._args, self._runtime
        stopwatch = Stopwatch(runtime.event, args.throughput_warmup_steps)
        one_pass = Pass(data, args.per_device_eval_batch_size, runtime, args.dataloader_num_workers)
        self.shapes = one_pass.plan.shapes
        totals: dict[str, Any] = {}
        loss, count, rounds = 0.0, 0, iter(one_pass.rounds)
        profiling_steps = args.profiling_steps_eval if final else 0
        with profiled(args, runtime, args.profiling_warmup_steps_eval, profiling_steps) as profiler_step:

            def launch(batch: Batch) -> dict[str, Tensor]:
                outputs = self._infer(batch)
                rows = next(rounds)
                stopwatch.count_step(len(rows), batch.tokens if rows == batch.rows else int(data.lengths[rows].sum()))
                profiler_step()
                return outputs

            results = track(read_outputs(one_pass, launch), "Evaluating", len(one_pass), hidden=args.disable_tqdm)
            for batch, outputs in results:
                if batch.rows:
                    if "loss" in outputs:
                        loss, count = loss + float(outputs["loss"]), count + batch.count
                    _add(totals, self._task.statistics(batch, outputs))
        losses, counts, (totals, *others) = zip(*runtime.world.gather((loss, count, totals)), strict=True)
        loss, count = sum(losses), sum(counts)
        for other in others:
            _add(totals, other)

        scores = ({"loss": loss / count} if count else {}) | self._task.metrics(totals) | {"samples": len(data)}
        metrics = {f"{prefix}_{name}": value for name, value in scores.items()}
        metrics |= stopwatch.metrics(prefix, tokens=args.include_tokens_per_second)
        if args.throughput_warmup_steps and not stopwatch.warmup_covers_run:
            # Misspelt as in optimum-habana, whose users' scripts read it.
            warmup_seconds = stopwatch.whole.seconds - stopwatch.warm.seconds
            metrics[f"{prefix}_graph_compliation_duration"] = round(warmup_seconds, 4)
        return Evaluation(metrics, totals)


def _add(totals: dict[str, Any], statistics: dict[str, Any]) -> None:
    for name, value in statistics.items():
        if name in totals:
            totals[name] += value
        else:
            totals[name] = value
