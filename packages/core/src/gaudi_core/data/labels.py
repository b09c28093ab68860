"""Class labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data.rows import Fault, Row, Split, in_order, report_faults
from gaudi_core.data.scanning import Usable
from gaudi_core.data.splits import Purpose, most_rows, require_rows, sample

__all__ = ["scan_labelled"]


def class_names(split: Split) -> list[str]:
    """In the source's own order if it has one, else sorted: by value when all are whole numbers."""
    names = split.class_names or in_order(row.target for row in split.rows if row.target and not row.fault)
    if len(names) < 2:
        found = f"only the class {names[0]!r}" if names else "no labels"
        faults = [f" {row.name}: {row.fault}." for row in split.rows if row.fault]
        raise UserError(f"The training data has {found}. Give at least two classes.{''.join(faults[:1])}")
    note_twins(names)
    return names


def note_twins(names: Sequence[str]) -> None:
    folded = [name.casefold() for name in names]
    if len(set(folded)) < len(names):
        twins = [name for name in names if folded.count(name.casefold()) > 1]
        notice(f"These labels differ only in case, and are separate classes: {listing(twins)}.")


def mark_unknown_labels(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """The rows, with a fault on each whose label is missing or not one of `names`."""
    known = set(names)

    def fault(row: Row) -> str:
        return (
            f"its label {row.target!r} is not among the classes ({listing(names, 5)})"
            if row.target
            else "it has no label"
        )

    return [
        row if row.fault or row.values is not None or row.target in known else replace(row, fault=fault(row))
        for row in rows
    ]


def scan_labelled(
    splits: Mapping[Purpose, Split],
    names: Sequence[str],
    scan: Callable[[Sequence[Row]], tuple[list[Usable], list[Fault]]],
    args: DataArguments,
    seed: int,
) -> tuple[dict[Purpose, list[Usable]], list[Fault]]:
    """What `scan` makes of the rows that the flags choose, and the faulty rows that the run goes on without."""
    usable: dict[Purpose, list[Usable]] = {}
    faults: list[Fault] = []
    for purpose, split in splits.items():
        chosen = sample(split, most_rows(purpose, args), seed)
        usable[purpose], found = scan(mark_unknown_labels(chosen.rows, names))
        faults += found
    report_faults(faults, args.skip_bad_samples)
    require_rows(usable)
    return usable, faults
