"""Forward passes over a split, and the metrics that they add up to."""

from collections.abc import Callable, Iterable, Iterator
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


def read_outputs(
    batches: Iterable[Batch], launch: Callable[[Batch], dict[str, Tensor]]
) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
    """Each batch with its outputs on the host, read one batch late so that the device has work meanwhile."""
    launched = ((batch, launch(batch)) for batch in batches)
    for current, _ in pairwise(chain(launched, [None])):
        assert current is not None
        yield current[0], {name: value.cpu() for name, value in current[1].items()}


class Pass:
    """The batches of one pass over `data` outside training. Where shapes are planned, they all take one."""

    def __init__(self, data: Examples, batch_size: int, runtime: Runtime, workers: int = 0) -> None:
        self._data = data
        self._threads = data.loader_threads(workers)
        static = runtime.max_shapes is not None
        self._rows = evaluation_batches(data.lengths, batch_size, one_shape=static)
        self.plan = plan_shapes(map(data.needs, self._rows), 1 if static else None)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Batch]:
        return prefetch(self._collate, self._rows, self._threads)

    def _collate(self, rows: list[int]) -> Batch:
        return self._data.collate(rows, self.plan.fit(self._data.needs(rows)), None)


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    totals: dict[str, Any]


class Evaluator:
    def __init__(self, task: Task, args: TrainingArguments, runtime: Runtime) -> None:
        self._task = task
        self._args = args
        self._runtime = runtime
        self._infer = Inference(task.module, runtime)
        self.shapes: tuple[Shape, ...] = ()

    def evaluate(self, data: Examples, final: bool, prefix: str = "eval") -> Evaluation:
        args, runtime = self._args, self._runtime
        stopwatch = Stopwatch(runtime.event, args.throughput_warmup_steps)
        one_pass = Pass(data, args.per_device_eval_batch_size, runtime, args.dataloader_num_workers)
        self.shapes = one_pass.plan.shapes
        totals: dict[str, Any] = {}
        loss, count = 0.0, 0
        profiling_steps = args.profiling_steps_eval if final else 0
        with profiled(args, runtime, args.profiling_warmup_steps_eval, profiling_steps) as profiler_step:

            def launch(batch: Batch) -> dict[str, Tensor]:
                outputs = self._infer(batch)
                stopwatch.count_step(len(batch.rows), batch.tokens)
                profiler_step()
                return outputs

            results = track(read_outputs(one_pass, launch), "Evaluating", len(one_pass), hidden=args.disable_tqdm)
            for batch, outputs in results:
                if "loss" in outputs:
                    loss, count = loss + float(outputs["loss"]), count + batch.count
                for name, value in self._task.statistics(batch, outputs).items():
                    if name in totals:
                        totals[name] += value
                    else:
                        totals[name] = value

        scores = ({"loss": loss / count} if count else {}) | self._task.metrics(totals) | {"samples": len(data)}
        metrics = {f"{prefix}_{name}": value for name, value in scores.items()}
        metrics |= stopwatch.metrics(prefix, tokens=args.include_tokens_per_second)
        if args.throughput_warmup_steps and not stopwatch.warmup_covers_run:
            # Misspelt as in optimum-habana, whose users' scripts read it.
            warmup_seconds = stopwatch.whole.seconds - stopwatch.warm.seconds
            metrics[f"{prefix}_graph_compliation_duration"] = round(warmup_seconds, 4)
        return Evaluation(metrics, totals)
