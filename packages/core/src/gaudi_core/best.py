"""Keeping track of the evaluation that scored best."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from gaudi_core.arguments import TrainingArguments
from gaudi_core.console import notice
from gaudi_core.errors import UserError
from gaudi_core.state import TrainerState

_LOWER_IS_BETTER = ("loss", "wer", "cer", "perplexity")


class BestModel:
    def __init__(self, args: TrainingArguments, metric_names: Sequence[str] | None) -> None:
        name = args.metric_for_best_model.removeprefix("eval_")
        self.metric = f"eval_{name}"
        if metric_names is not None:
            self._require_among(["loss", *metric_names])
        lower_by_name = name.rpartition("_")[2] in _LOWER_IS_BETTER
        self._sign = 1 if (not lower_by_name if args.greater_is_better is None else args.greater_is_better) else -1
        self._keeps_weights = args.load_best_model_at_end or args.save_strategy == "best"
        if args.load_best_model_at_end and args.eval_strategy == "no":
            notice("--load_best_model_at_end has no effect without --eval_strategy.")

    def _require_among(self, names: Sequence[str]) -> None:
        name = self.metric.removeprefix("eval_")
        if name not in names:
            raise UserError(
                f"--metric_for_best_model {name} is not a metric of this run. Choose one of {', '.join(names)}."
            )

    def record(self, state: TrainerState, metrics: Mapping[str, float], checkpoint: Path) -> bool:
        """Note an evaluation. Returns whether its weights must now be saved, as `checkpoint`."""
        if self._keeps_weights:
            self._require_among([name.removeprefix("eval_") for name in metrics])
        value = metrics.get(self.metric, math.nan)
        if math.isnan(value) or (state.best_metric is not None and self._sign * (value - state.best_metric) <= 0):
            return False
        state.best_metric, state.best_global_step = value, state.global_step
        state.best_model_checkpoint = str(checkpoint) if self._keeps_weights else None
        return self._keeps_weights

    def relocate(self, state: TrainerState, folder: Path) -> None:
        """After a resume, find the best checkpoint again: the run may have moved to `folder`."""
        if not self._keeps_weights or state.best_global_step is None:
            return
        candidates = [str(folder / f"checkpoint-{state.best_global_step}"), state.best_model_checkpoint]
        state.best_model_checkpoint = next((path for path in candidates if path and Path(path).is_dir()), None)
        if state.best_model_checkpoint is None:
            notice(f"The best checkpoint, of step {state.best_global_step}, is gone. The best is chosen anew.")
            state.best_metric = state.best_global_step = None
