"""Which figures of a run tell its quality, and which way each improves."""

from collections.abc import Iterable

MAIN = ("eval_accuracy", "eval_f1", "eval_mse", "eval_wer", "eval_rewards/accuracies", "perplexity")
"""Of one-label and multi-label classification, regression, speech recognition, DPO and language modelling."""

_ORDER = (
    *("accuracy", "f1", "map", "mse", "wer", "cer", "rewards/accuracies", "perplexity"),
    *("macro_f1", "balanced_accuracy", "pearson", "spearman", "rewards/margins"),
)
_NOT_SCORES = ("_runtime", "_per_second", "_duration", "_time", "_samples")
_LOWER_IS_BETTER = ("loss", "wer", "cer", "perplexity", "mse", "rmse", "mae")


def split_of(name: str) -> str:
    return "test" if name.startswith("test_") else "eval"


def bare(name: str) -> str:
    return name.removeprefix(f"{split_of(name)}_")


def full_name(name: str) -> str:
    """As it stands in the results. Without a prefix, it is of the validation data."""
    return "perplexity" if name in ("perplexity", "eval_perplexity") else f"{split_of(name)}_{bare(name)}"


def is_score(name: str) -> bool:
    return (name == "perplexity" or name.startswith(("eval_", "test_"))) and not name.endswith(_NOT_SCORES)


def scores(names: Iterable[str]) -> list[str]:
    """The scores among them: validation before test, each from the main one to the loss."""

    def place(name: str) -> tuple[str, bool, int, str]:
        return split_of(name), bare(name) == "loss", (*_ORDER, bare(name)).index(bare(name)), name

    return sorted(set(filter(is_score, names)), key=place)


def higher_is_better(name: str) -> bool:
    """By the rule with which training chooses its best checkpoint."""
    return name.rpartition("_")[2] not in _LOWER_IS_BETTER
