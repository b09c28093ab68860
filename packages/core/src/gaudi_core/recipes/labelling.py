"""A classifier's labels: how its config follows the data, and the rows' targets follow the config."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelArguments, ProblemType
from gaudi_core.data.heads import Head
from gaudi_core.data.labels import class_names
from gaudi_core.data.problems import find_problem
from gaudi_core.data.rows import Row, Split, as_text
from gaudi_core.data.splits import Purpose
from gaudi_core.data.values import read_targets
from gaudi_core.recipes.streamed_labels import follow_labels, with_model_classes
from gaudi_core.training.task import NO_LABEL


def _id2label(config: Any) -> Mapping[int, str]:
    """Some configs, such as PVT's, keep `num_labels` apart from the names, and may have none."""
    return config.id2label or {index: f"LABEL_{index}" for index in range(config.num_labels)}


def _counts_from_zero(names: Mapping[int, str]) -> bool:
    return sorted(names) == list(range(len(names)))


def label_names(config: Any) -> list[str]:
    """The model's classes, in the order of its head."""
    if not _counts_from_zero(names := _id2label(config)):
        raise UserError(f"The ids in the model's id2label are not 0 to {len(names) - 1}. Mend its config.json.")
    return [names[index] for index in range(len(names))]


def problem_type(config: Any) -> ProblemType:
    """The model's. As in transformers' loss, a head with one output and no stated type is a regression."""
    problem: ProblemType = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)
    return problem


def adopt_labels(config: Any, training: Split) -> None:
    """For one class to a row. `settle_labels` takes every kind."""
    _name_head(config, class_names(training), SINGLE_LABEL)


def settle_labels(config: Any, splits: Mapping[Purpose, Split], args: Any) -> dict[Purpose, Split]:
    """Read the splits' labels. With `--do_train` the config follows the training labels, and else they follow it.

    `args` are the recipe's flags. A row with bad labels gets a fault, which `scan_labelled` reports.
    """
    asked, settled = _asked_problem(args), dict[Purpose, Split]()
    if args.do_train:
        training = _with_given_classes(splits["train"], args)
        if isinstance(training.rows, Head) and len(training.rows) == args.shuffle_buffer and asked != REGRESSION:
            training = with_model_classes(training, list(_id2label(config).values()))
        problem = asked or find_problem(training)
        if args.class_weights != "none":
            _require_counts(problem, training)
        settled["train"], names = read_targets(training, problem, args)
        _announce(problem, names, settled["train"], is_found=asked is None)
        _name_head(config, names, problem)
        _announce_kept_order(config, names, args)
        if isinstance(training.rows, Head):
            settled["train"] = follow_labels(training, settled["train"], problem, names, args)
    elif asked and asked != problem_type(config):
        if config.problem_type or asked == SINGLE_LABEL:
            raise UserError(
                f"The model is for {problem_type(config)}, and the flags ask for {asked}. "
                "Leave out --problem_type and --label_separator, or add --do_train."
            )
        config.problem_type = asked
    if args.class_names and not args.do_train:
        notice("--class_names has no effect without --do_train: the classes are the model's.")
    if args.class_weights != "none" and not args.do_train:
        notice("--class_weights has no effect without --do_train: an evaluation weighs all rows alike.")
    return {
        purpose: settled.get(purpose) or read_targets(split, problem_type(config), args, label_names(config))[0]
        for purpose, split in splits.items()
    }


def _require_counts(problem: ProblemType, training: Split) -> None:
    if problem != SINGLE_LABEL:
        raise UserError(f"--class_weights is for one class to a row, and these labels are for {problem}. Remove it.")
    if isinstance(training.rows, Head):
        raise UserError(
            "--class_weights needs the rows of each class counted before training, and --streaming reads only "
            "the first ones by then. Remove one of the two."
        )


def _with_given_classes(split: Split, args: LabelArguments) -> Split:
    if not args.class_names:
        return split
    if any(row.cells and row.cells.form == "columns" for row in split.rows):
        raise UserError("The data has a column for each label. Remove --class_names, and choose with --label_columns.")
    return replace(split, class_names=list(map(as_text, args.class_names)))


def _asked_problem(args: LabelArguments) -> ProblemType | None:
    return MULTI_LABEL if args.label_separator else args.problem_type


def _announce(problem: ProblemType, names: Sequence[str], split: Split, is_found: bool) -> None:
    values = [row.values for row in split.rows if row.values is not None]
    origin = " That follows from the training labels, and --problem_type sets another kind." * is_found
    if problem == REGRESSION:
        notice(f"This is a regression of {listing(names, 5)}.{origin}")
    elif problem == MULTI_LABEL:
        most = max(map(len, values), default=0)
        notice(f"This is multi-label classification, with up to {most} of {listing(names, 5)} in a row.{origin}")


def _name_head(config: Any, labels: Sequence[str], problem: ProblemType) -> None:
    """A head for the same classes keeps its order."""
    if not _counts_from_zero(names := _id2label(config)) or set(labels) != set(names.values()):
        earlier = [names[index] for index in sorted(names)]
        if len(earlier) == len(labels) and not earlier[0].startswith("LABEL_"):
            notice(f"The checkpoint's head, for {listing(earlier, 3)}, is trained on for the new classes.")
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    config.num_labels = len(_id2label(config))
    if config.problem_type not in (None, problem):
        notice(f"The checkpoint is for {config.problem_type}, and is now trained for {problem} (--problem_type).")
    config.problem_type = problem  # by which stock pipelines choose a softmax, a sigmoid or neither


def _announce_kept_order(config: Any, labels: Sequence[str], args: LabelArguments) -> None:
    flag = "--class_names" if args.class_names else "--label_columns" if args.label_columns else None
    if flag and (kept := list(class_ids(config))) != list(labels):
        notice(
            f"The order of {flag} has no effect: the checkpoint's head is trained for the same labels, "
            f"and keeps its order of {listing(kept, 5)}."
        )


def class_ids(config: Any) -> dict[str, int]:
    """A name that stands twice, as some of ImageNet's do, is one class."""
    return {name: index for index, name in enumerate(label_names(config))}


def label_ids(config: Any, rows: Sequence[Row]) -> list[int]:
    """A row with no label is not scored."""
    index_of = class_ids(config)
    return [index_of.get(row.target, NO_LABEL) for row in rows]


def label_targets(config: Any, rows: Sequence[Row]) -> NDArray[Any]:
    """For one class to a row `label_ids` as int64, and else `[rows, outputs]` of float32."""
    if problem_type(config) == SINGLE_LABEL:
        return np.array(label_ids(config, rows), np.int64)
    names, index_of = label_names(config), class_ids(config)
    targets = np.zeros((len(rows), len(names)), np.float32)
    for at, row in enumerate(rows):
        for name, value in row.values or ():
            targets[at, index_of[name]] = value
    return targets if len(index_of) == len(names) else targets[:, [index_of[name] for name in names]]
