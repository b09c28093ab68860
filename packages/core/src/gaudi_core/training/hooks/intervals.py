"""After which steps a run logs, evaluates and saves."""

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.training.batching import count_steps


class Intervals:
    def __init__(self, args: TrainingArguments, total_steps: int, steps_per_epoch: int) -> None:
        self._args, self._total, self._per_epoch = args, total_steps, steps_per_epoch
        self.logging_steps = count_steps(args.logging_steps, total_steps)
        self.eval_steps = count_steps(args.eval_steps or args.logging_steps, total_steps)
        self.save_steps = count_steps(args.save_steps, total_steps)

    def logs(self, step: int) -> bool:
        first = step == 1 and self._args.logging_first_step
        return first or self._due(self._args.logging_strategy, self.logging_steps, step)

    def evaluates(self, step: int) -> bool:
        strategy = self._args.eval_strategy
        if strategy == "no" or (step / self._per_epoch if strategy == "epoch" else step) < self._args.eval_delay:
            return False
        return step == self._total or self._due(strategy, self.eval_steps, step)

    def saves(self, step: int) -> bool:
        strategy = self._args.save_strategy
        if step == self._total:
            return strategy in ("steps", "epoch") or self._args.save_last_ckpt
        return self._due(strategy, self.save_steps, step)

    def _due(self, strategy: str, interval: int, step: int) -> bool:
        if strategy == "epoch":
            return step % self._per_epoch == 0 or step == self._total
        return strategy == "steps" and interval > 0 and step % interval == 0
