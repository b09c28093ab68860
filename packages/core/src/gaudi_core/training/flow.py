"""After which steps a run logs, evaluates and saves. A script's callbacks come later, and may decide otherwise."""

from typing import Any

from transformers.trainer_callback import DefaultFlowCallback

from gaudi_core.config.arguments import ModelArguments, TrainingArguments
from gaudi_core.training.batching import count_steps

_CURVE_POINTS = 10


class Flow(DefaultFlowCallback):
    """Unlike transformers' own, it takes an interval of 0 for never."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, is_last = state.global_step, state.global_step >= state.max_steps

        def is_due(strategy: str, interval: int, at_the_end: bool = is_last) -> bool:
            return strategy == "steps" and (at_the_end or (interval > 0 and step % interval == 0))

        control.should_log |= step == 1 and args.logging_first_step
        control.should_log |= is_due(args.logging_strategy, state.logging_steps, at_the_end=False)
        control.should_evaluate |= is_due(args.eval_strategy, state.eval_steps) and step >= args.eval_delay
        control.should_save |= is_due(args.save_strategy, state.save_steps)
        control.should_training_stop |= is_last

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= args.logging_strategy == "epoch"
        control.should_evaluate |= args.eval_strategy == "epoch" and state.epoch >= args.eval_delay
        control.should_save |= args.save_strategy == "epoch"


def logging_interval(args: TrainingArguments, total_steps: int) -> int:
    """A command's run gets a loss curve however short it is. A script's logs when transformers' `Trainer` would."""
    interval = count_steps(args.logging_steps, total_steps)
    is_open = isinstance(args, ModelArguments) and "logging_steps" not in args.given_names()
    return min(interval, max(1, total_steps // _CURVE_POINTS)) if is_open else interval


def count_evaluations(args: Any, state: Any) -> int:
    """About how many a run makes while it trains."""
    by_steps = -(-state.max_steps // max(1, state.eval_steps)), args.eval_delay // max(1, state.eval_steps)
    due, delayed = {"steps": by_steps, "epoch": (state.num_train_epochs, args.eval_delay)}.get(
        args.eval_strategy, (0, 0)
    )
    return int(max(0, due - max(0, delayed - 1)) + args.eval_on_start)
