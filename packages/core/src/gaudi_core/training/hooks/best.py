"""Keeping track of the evaluation that scored best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.checkpoints import MANIFEST_NAME, STATE_NAME, checkpoint_folder, find_damage
from gaudi_core.storage.state import TrainerState
from gaudi_core.training.direction import criterion_of, greater_is_better


class BestModel:
    def __init__(self, args: TrainingArguments, metric_names: Sequence[str] | None) -> None:
        name = args.metric_for_best_model.removeprefix("eval_")
        self.metric = f"eval_{name}"
        self._args, self._output = args, Path(args.output_dir)
        self._folders = [self._output]
        """Where this run's checkpoints may be."""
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

    def resume(self, state: TrainerState, folder: Path, criterion: Sequence[Any] | None) -> None:
        """Find the best again: the run may have moved to `folder`, and `criterion` was what it chose by, if known."""
        self._folders.insert(0, folder)
        scores = self._main_scores(state)
        if criterion is None:  # the history may tell
            is_same = not scores or self._ranked(scores)[0] == state.best_global_step
        else:
            is_same = list(criterion) == criterion_of(self._args)
        if not is_same:
            self._choose(state, scores, has_weights_of=None)
            end, step = "highest" if self._sign > 0 else "lowest", state.best_global_step
            found = f"So far that is of step {step}" if step else "No checkpoint has been scored by it yet"
            notice(f"The best model is now the one with the {end} {self.metric}. {found}.")
        elif self._keeps_weights and state.best_global_step is not None:
            self.verify(state, has_weights_of=None, moved=checkpoint_folder(folder, state.best_global_step))

    def verify(self, state: TrainerState, has_weights_of: int | None, moved: Path | None = None) -> None:
        """Give up a best checkpoint that is gone or damaged for the next best. All ranks must call.

        The step that the model `has_weights_of` needs no checkpoint.
        """
        step, value = state.best_global_step, state.best_metric
        if step is None or value is None:
            return
        if folder := _first_whole(Path(each) for each in (moved, state.best_model_checkpoint) if each):
            state.best_model_checkpoint = folder
            return
        self._choose(state, self._main_scores(state) | {step: value}, has_weights_of)
        if (other := state.best_global_step) != step:
            found = f"The next best is of step {other}" if other else "No other one with a score is whole"
            notice(f"The best checkpoint, of step {step}, is gone or damaged. {found}.")

    def _main_scores(self, state: TrainerState) -> dict[int, float]:
        """A script's metric may be known to the main rank alone."""
        return current_world().gather(self._scores(state))[0]

    def _scores(self, state: TrainerState) -> dict[int, float]:
        scored = [entry for entry in state.log_history if entry.get("step") and self.metric in entry]
        return {int(entry["step"]): entry[self.metric] for entry in scored if not math.isnan(entry[self.metric])}

    def _ranked(self, scores: Mapping[int, float]) -> list[int]:
        return sorted(scores, key=lambda step: (-self._sign * scores[step], step))

    def _choose(self, state: TrainerState, scores: Mapping[int, float], has_weights_of: int | None) -> None:
        """The best of those whose weights can be had."""
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        for step in self._ranked(scores):
            folders = (checkpoint_folder(each, step) for each in self._folders if self._keeps_weights)
            folder = _first_whole(each for each in folders if self._has_score(each, step, scores[step]))
            if folder or not self._keeps_weights or step == has_weights_of:
                state.best_metric, state.best_global_step, state.best_model_checkpoint = scores[step], step, folder
                return

    def _has_score(self, folder: Path, step: int, score: float) -> bool:
        """Another run's checkpoint of that step has not."""
        try:
            return self._scores(TrainerState(**read_json_object(folder / STATE_NAME))).get(step) == score
        except (UserError, TypeError):
            return False


def _first_whole(folders: Iterable[Path]) -> str | None:
    """By its model's files, which the main rank reads for all."""
    world = current_world()
    whole = (
        str(each) for each in folders if (each / MANIFEST_NAME).exists() and not find_damage(each, only_model=True)
    )
    return world.gather(next(whole, None) if world.is_main else None)[0]
