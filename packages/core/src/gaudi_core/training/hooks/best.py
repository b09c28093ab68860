"""Keeping track of the evaluation that scored best."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.storage.checkpoints import checkpoint_folder
from gaudi_core.storage.state import TrainerState
from gaudi_core.training.direction import greater_is_better


class BestModel:
    def __init__(self, args: TrainingArguments, metric_names: Sequence[str] | None) -> None:
        name = args.metric_for_best_model.removeprefix("eval_")
        self.metric = f"eval_{name}"
        self._output = Path(args.output_dir)
        if metric_names is not None:
            self._require_among(["loss", *metric_names])
        self._sign = 1 if greater_is_better(args) else -1
        self._keeps_weights = args.load_best_model_at_end or args.save_strategy == "best"
        if args.load_best_model_at_end and args.eval_strategy == "no":
            notice("--load_best_model_at_end has no effect without --eval_strategy.")

    def _require_among(self, names: Sequence[str]) -> None:
        name = self.metric.removeprefix("eval_")
        if name not in names:
            raise UserError(
                f"--metric_for_best_model {name} is not a metric of this run. Choose one of {', '.join(names)}."
            )

    def value(self, metrics: Mapping[str, float]) -> float:
        self._require_among([name.removeprefix("eval_") for name in metrics])
        return metrics[self.metric]

    def record(self, state: TrainerState, metrics: Mapping[str, float]) -> None:
        """Note an evaluation. If its weights are to be kept, `state` then names the checkpoint to save."""
        if self._keeps_weights:
            self._require_among([name.removeprefix("eval_") for name in metrics])
        value = metrics.get(self.metric, math.nan)
        if math.isnan(value) or (state.best_metric is not None and self._sign * (value - state.best_metric) <= 0):
            return
        state.best_metric, state.best_global_step = value, state.global_step
        checkpoint = checkpoint_folder(self._output, state.global_step)
        state.best_model_checkpoint = str(checkpoint) if self._keeps_weights else None

    def relocate(self, state: TrainerState, folder: Path) -> None:
        """After a resume, find the best checkpoint again: the run may have moved to `folder`."""
        if not self._keeps_weights or state.best_global_step is None:
            return
        candidates = [str(checkpoint_folder(folder, state.best_global_step)), state.best_model_checkpoint]
        state.best_model_checkpoint = next((path for path in candidates if path and Path(path).is_dir()), None)
        if state.best_model_checkpoint is None:
            notice(f"The best checkpoint, of step {state.best_global_step}, is gone. The best is chosen anew.")
            state.best_metric = state.best_global_step = None
