"""The classes of a stream, which must be known before most of its rows are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.config.labels import REGRESSION, SINGLE_LABEL, ProblemType
from gaudi_core.data.heads import Head
from gaudi_core.data.labels import mark_unknown_labels
from gaudi_core.data.rows import Row, Split
from gaudi_core.data.values import read_targets

_CURE = "Name all classes with --class_names"


def with_model_classes(split: Split, own: Sequence[str]) -> Split:
    """Where the source declares none, the model's, if they hold every label of the head."""
    rows = [row for row in split.rows if not row.fault]
    labels = {row.target for row in rows if row.target}
    if split.class_names is not None or any(row.cells and row.cells.form != "cell" for row in rows):
        return split
    if labels and labels < set(own):
        notice(f"The stream's first rows have {len(labels)} of the model's {len(own)} classes, and all are kept.")
        return replace(split, class_names=list(dict.fromkeys(own)))
    if len(labels) == 1:
        raise UserError(
            f"The first {len(split.rows)} rows of the stream have only the class {labels.pop()!r}. {_CURE}. "
            "If the rows are sorted by class, also shuffle them, or raise --shuffle_buffer."
        )
    return split


def follow_labels(head: Split, settled: Split, problem: ProblemType, names: Sequence[str], args: Any) -> Split:
    """`settled`, with a stream whose later rows get their labels as those of `head` did."""
    assert isinstance(head.rows, Head)
    open_all, seen = head.rows.open_all, {row.target for row in settled.rows if not row.fault}
    is_partial = len(head.rows) == args.shuffle_buffer
    has_places = problem == REGRESSION or any(row.cells and row.cells.form == "columns" for row in head.rows)
    is_guessed = is_partial and head.class_names is None and not has_places
    if is_guessed:
        notice(
            f"The classes are those of the stream's first {len(head.rows)} rows: {listing(names, 5)}. "
            f"A later row with another is faulty. {_CURE} if there are more."
        )
    elif is_partial and problem == SINGLE_LABEL and 2 * len(seen) <= min(len(names), len(head.rows) // 2):
        notice(
            f"The stream's first {len(head.rows)} rows have only {len(seen)} of {len(names)} classes. Rows are "
            "shuffled only within --shuffle_buffer, so if they are sorted by class, the model will forget the first "
            "classes. Shuffle the data, or raise that flag."
        )

    def labelled() -> Iterator[Row]:
        stream = open_all()
        while rows := list(islice(stream, len(head.rows))):
            # With the head, since the way in which cells are read is found from all that are there.
            read = read_targets(Split([*head.rows, *rows], head.class_names), problem, args, names)[0]
            for row in mark_unknown_labels(read.rows[len(head.rows) :], names):
                is_new = is_guessed and row.fault and "is not among the classes" in row.fault
                yield replace(row, fault=f"{row.fault}; --class_names can add it") if is_new else row

    return replace(settled, rows=Head(settled.rows, labelled))
