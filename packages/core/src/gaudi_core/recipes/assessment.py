"""Scoring a run's final model on the evaluation data and on the test set."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gaudi_core.common.console import notice, say
from gaudi_core.config.arguments import DataArguments, TrainingArguments
from gaudi_core.data.provenance import DataRecord, record_data
from gaudi_core.data.rows import Row
from gaudi_core.data.splits import Purpose
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage import results
from gaudi_core.storage.evaluations import choose_folder, named_for, saving_tables
from gaudi_core.training.evaluation import Evaluator
from gaudi_core.training.meter import memory_metrics
from gaudi_core.training.task import Examples, Task


class Assessment:
    """Build it before training. `records` are for the splits whose `Examples` do not have their `rows`."""

    def __init__(
        self, task: Task, args: TrainingArguments, runtime: Runtime, records: Mapping[Purpose, DataRecord]
    ) -> None:
        self._task, self._runtime, self._output = task, runtime, Path(args.output_dir)
        asked: dict[Purpose, Examples | None] = {
            "eval": task.eval_data if args.do_eval else None,
            "test": task.test_data if args.do_predict else None,
        }
        self.splits = {purpose: data for purpose, data in asked.items() if data is not None}
        if args.do_predict and "test" not in self.splits:
            notice("--do_predict has no effect, since this recipe gives its task no test_data.")
        self.folders: dict[Purpose, Path] = {}
        """On the main rank, where each split's results are."""
        mine = self.splits if current_world().is_main else {}
        self._records = {each: records.get(each) or _record(each, args, data) for each, data in mine.items()}
        if len({record.fingerprint for record in self._records.values()}) < len(self._records):
            notice(f"The test rows, of {self._records['test'].source}, are the evaluation rows, so they add no check.")

    def score(self, purpose: Purpose, evaluator: Evaluator, extra: Mapping[str, float]) -> dict[str, float]:
        """All ranks call. Of `extra`, the keys that begin with `eval_` are renamed like the scores."""
        task = self._task
        if purpose == "test" and (record := self._records.get(purpose)):
            say(f"Testing on {record.rows} rows: {record.source}")
        with self._as_evaluation(purpose):
            scores, totals = evaluator.evaluate(self.splits[purpose], final=True)
            scores |= task.final_metrics(scores)
            if purpose != "eval":
                scores = {named_for(purpose, name): value for name, value in scores.items()}
            scores |= memory_metrics(self._runtime)
            scores |= {named_for(purpose, key) if key.startswith("eval_") else key: extra[key] for key in extra}
            if current_world().is_main:
                results.print_metrics(purpose, scores)
                folder = self.folders[purpose] = choose_folder(self._output, purpose, self._records[purpose])
                with saving_tables(folder, purpose, self._records[purpose]) as staging:
                    task.save_evaluation(staging, totals)
                results.save_metrics(folder, purpose, scores)
        return scores

    @contextmanager
    def _as_evaluation(self, purpose: Purpose) -> Iterator[None]:
        """A task looks up the rows of a batch in its `eval_data`, and the evaluator records its shapes as `eval`."""
        task, shapes = self._task, self._runtime.record.shapes
        data, planned, task.eval_data = task.eval_data, shapes["eval"], self.splits[purpose]
        try:
            yield
        finally:
            task.eval_data = data
            shapes |= {"eval": planned} | {purpose: shapes["eval"]}


def _record(purpose: Purpose, args: TrainingArguments, data: Examples) -> DataRecord:
    rows = getattr(data, "rows", ())
    if isinstance(args, DataArguments) and isinstance(rows, list) and rows and isinstance(rows[0], Row):
        return record_data(purpose, args, rows)
    return DataRecord(f"the {purpose} data", len(data), getattr(data, "fingerprint", ""))
