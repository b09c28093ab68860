"""The flags that say what a classifier's labels are."""

from dataclasses import dataclass
from typing import Final, Literal

from gaudi_core.common.errors import UserError
from gaudi_core.config.flags import Arguments, flag

__all__ = ["LabelArguments"]

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE_LABEL: Final = "single_label_classification"
MULTI_LABEL: Final = "multi_label_classification"
REGRESSION: Final = "regression"


@dataclass(kw_only=True)
class LabelArguments(Arguments):
    """Labels."""

    problem_type: ProblemType | None = flag(None, "the kind of labels (default: found from the training labels)")
    label_columns: list[str] | None = flag(
        None, "the columns that each hold one label or score (default: without a label column, those of 0s and 1s)"
    )
    label_separator: str | None = flag(None, "what stands between the labels in a cell (default: , or ; or |)")
    class_names: list[str] | None = flag(
        None, "all classes, in the order for a new head (default: those of the training data)"
    )
    class_weights: Literal["none", "balanced"] = flag(
        "none", "how the training loss weighs classes; balanced makes a rare class count as much as a common one"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_names and len(set(self.class_names)) < max(2, len(self.class_names)):
            raise UserError("--class_names takes two or more different names, with spaces between them.")
        if self.class_names and (self.label_columns or self.problem_type == REGRESSION):
            raise UserError("--class_names is for labels that are names, not for columns or scores. Remove it.")
        if self.label_separator == "":
            raise UserError("--label_separator is empty. For a space, write --label_separator ' '.")
        if self.label_separator and self.problem_type not in (None, MULTI_LABEL):
            raise UserError(f"--label_separator contradicts --problem_type {self.problem_type}. Keep one.")
