"""Rare classes: how many rows each class has, what it weighs, and which ones a score hides."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import listing
from gaudi_core.data.rows import Row
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import Trial
from gaudi_core.training.task import Task

_MOST_LISTED = 20
_UNEVEN = 3  # times the rows of the rarest class, from which weights are worth a try


def count_classes(rows: Iterable[Row], names: Sequence[str]) -> dict[str, int]:
    """The rows of each class, in the order of `names`. As in the metrics, a label counts from a half."""
    pairs = (pair for row in rows for pair in ([(row.target, 1.0)] if row.values is None else row.values))
    counts = Counter(name for name, value in pairs if value >= 0.5)
    return {name: counts[name] for name in names}


def say_counts(what: str, counts: Mapping[str, int]) -> None:
    """The rarest first, since a long list is cut."""
    rarest = sorted(counts, key=counts.__getitem__)
    most = f". The largest class has {counts[rarest[-1]]:,}" * (len(counts) > _MOST_LISTED)
    say(f"{what} by class: {listing([f'{name} ({counts[name]:,})' for name in rarest], _MOST_LISTED)}{most}")


def is_uneven(counts: Mapping[str, int]) -> bool:
    present = [count for count in counts.values() if count]
    return max(present, default=0) >= _UNEVEN * min(present, default=1)


def balanced_weights(counts: Mapping[str, int], names: Sequence[str]) -> Tensor:
    """For each output. The classes that have rows weigh the same in all, and the mean row weighs 1."""
    each = sum(counts.values()) / sum(map(bool, counts.values()))
    weights = {name: each / count for name, count in counts.items() if count}
    light, heavy = (pick(weights, key=weights.__getitem__) for pick in (min, max))
    say(f"Class weights range from {weights[light]:.3g} ({light}) to {weights[heavy]:.3g} ({heavy})")
    return torch.tensor([weights.get(name, 0.0) for name in names], dtype=torch.float32)


def with_weights(trial: Trial) -> Trial:
    """The weighted loss is another kernel on a card, so the check of the step must run it."""

    def build(runtime: Runtime, dropout: float) -> Task:
        task = trial.build(runtime, dropout)
        task.module.class_weights = 0.5 * 3.0 ** torch.arange(task.model.config.num_labels)
        return task

    return replace(trial, name=f"{trial.name} with class weights", build=build)


def note_unseen(classes: Mapping[str, Mapping[str, float]], suggests_weights: bool) -> None:
    """`classes` has the `rows` and the `predicted` rows of each name."""
    if missed := [name for name, each in classes.items() if each["rows"] and not each["predicted"]]:
        cure = " --class_weights balanced gives a rare class more weight in training." * suggests_weights
        notice(f"The model never predicts {_named(missed)} on these rows.{cure}")
    if absent := [name for name, each in classes.items() if not each["rows"]]:
        notice(f"No scored row has {_named(absent)}, so the scores do not show whether the model finds any.")


def _named(names: Sequence[str]) -> str:
    quoted = listing([repr(name) for name in names])
    return f"the class {quoted}" if len(names) == 1 else f"the classes {quoted}"
