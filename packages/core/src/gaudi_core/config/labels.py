"""The flags that say what a classifier's labels are."""

from dataclasses import dataclass
from typing import Literal

from gaudi_core.config.flags import Arguments, flag

__all__ = ["LabelArguments"]

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


@dataclass(kw_only=True)
class LabelArguments(Arguments):
    """Labels."""

    problem_type: ProblemType | None = flag(None, "default: found from the training labels")
