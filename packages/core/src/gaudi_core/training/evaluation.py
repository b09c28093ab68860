"""Forward passes over a split, and the metrics that they add up to."""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from gaudi_core.common.progress import track
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.failures import failing_apart, failing_together, in_step
from gaudi_core.runtime.world import current_world
from gaudi_core.training.inference import EvaluationLoader, Inference, read_outputs
from gaudi_core.training.profiler import profiled
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Batch, Examples, Task
from gaudi_core.training.throughput import Stopwatch


class Evaluation(NamedTuple):
    """The metrics of one pass over a split, and the summed statistics that they come from."""

    metrics: dict[str, float]
    totals: dict[str, Any]


class Evaluator:
    """Scores a placed task. The result does not depend on how the rows are batched or shared among ranks."""

    def __init__(self, task: Task, args: TrainingArguments, runtime: Runtime) -> None:
        self._task = task
        self._args = args
        self._runtime = runtime

    @cached_property
    def _infer(self) -> Inference:
        return Inference(self._task.module, self._runtime)  # late, as DeepSpeed may take the module over

    def evaluate(self, data: Examples, final: bool, prefix: str = "eval", batch_size: int | None = None) -> Evaluation:
        args, runtime = self._args, self._runtime
        stopwatch = Stopwatch(runtime.event, args.throughput_warmup_steps)
        loader = EvaluationLoader(
            data, batch_size or args.per_device_eval_batch_size, runtime, args.dataloader_num_workers
        )
        runtime.record.shapes["eval"] = loader.plan.shapes
        totals: dict[str, Any] = {}
        loss, count, rounds = 0.0, 0, iter(loader.rounds)
        profiling_steps = args.profiling_steps_eval if final else 0
        # With sharded weights each pass needs all ranks, so they must learn of a bad batch before it.
        is_sharded = choose_strategy(runtime).shards_weights
        batches = in_step(loader, len(loader)) if is_sharded else loader
        with (
            failing_apart() if is_sharded else failing_together(Exception),
            profiled(args, runtime, args.profiling_warmup_steps_eval, profiling_steps) as profiler_step,
        ):

            def launch(batch: Batch) -> dict[str, Tensor]:
                outputs = self._task.infer(batch, self._infer)
                rows = next(rounds)
                stopwatch.count_step(len(rows), batch.tokens if rows == batch.rows else int(data.lengths[rows].sum()))
                profiler_step()
                return outputs

            results = track(read_outputs(batches, launch), "Evaluating", len(loader), hidden=args.disable_tqdm)
            for batch, outputs in results:
                if batch.rows:
                    if "loss" in outputs:
                        loss, count = loss + float(outputs["loss"]), count + batch.count
                    _add(totals, self._task.statistics(batch, outputs))
        losses, counts, (totals, *others) = zip(*current_world().gather((loss, count, totals)), strict=True)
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
        if name not in totals:
            totals[name] = value
        elif isinstance(value, Counter):
            totals[name].update(value)  # += would go through all that is counted so far, for every batch
        else:
            totals[name] += value
