"""Which way `--metric_for_best_model` improves."""

from gaudi_core.config.arguments import TrainingArguments

_LOWER_IS_BETTER = ("loss", "wer", "cer", "perplexity", "mse", "rmse", "mae")


def greater_is_better(args: TrainingArguments) -> bool:
    by_name = args.metric_for_best_model.rpartition("_")[2] not in _LOWER_IS_BETTER
    return by_name if args.greater_is_better is None else args.greater_is_better


def criterion_of(args: TrainingArguments) -> list[str | bool]:
    """What the best model is chosen by, as a checkpoint records it."""
    return [args.metric_for_best_model.removeprefix("eval_"), greater_is_better(args)]
