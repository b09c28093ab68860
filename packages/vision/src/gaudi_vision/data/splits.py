"""The splits that the flags name."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Row, Split
from gaudi_core.data.splits import Purpose, has_evaluation_data, hold_out, read_splits
from gaudi_core.storage.checkpoints import saved_settings
from gaudi_vision.arguments import ClassifyArguments
from gaudi_vision.data.decoding import EXTENSIONS

_IMAGE_COLUMNS = ("image", "img", "file_name", "file", "path", "filename", "image_path", "image_file_path", "file_path")
_LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label")


def image_column(name: str | None) -> Column:
    return Column.named(name, _IMAGE_COLUMNS, "--image_column_name")


def read_image_splits(args: ClassifyArguments) -> dict[Purpose, Split]:
    """Only those that the run reads. A training split that a share is held out of is still whole."""
    image = image_column(args.image_column_name)
    label = Column.named(args.label_column_name, _LABEL_COLUMNS, "--label_column_name")
    reader = MediaReader(Layout("image", EXTENSIONS, image, label, labels=args), args.cache_dir)
    names_training = bool(args.train_dir or args.train_file or args.dataset_name)
    holds_out = args.do_eval and names_training and not has_evaluation_data(args, reader, args.cache_dir, args.token)
    if args.stratify is not None and not holds_out:
        notice("--stratify has no effect, since no training rows are held out.")
        args.stratify = None
    return read_splits(args, reader, holds_out)


def hold_out_share(
    split: Split, args: ClassifyArguments, problem: str, checkpoint: Path | None
) -> dict[Purpose, Split]:
    """The share follows from the seed, so an evaluation alone finds the rows that training left out."""
    total = len(split.rows)
    count = int(np.ceil(round(args.train_val_split * total, 9)))
    if not 0 < count < total:
        raise UserError(
            f"--train_val_split {args.train_val_split:g} holds out {count} of {total} rows. "
            "Choose another share, or give --validation_dir, --validation_file or --eval_split_name."
        )
    args.stratify = _stratifies(args, checkpoint)  # for run.json and the checkpoints
    ranks = np.random.default_rng([args.seed, 3]).permutation(total)
    by_class = args.stratify and problem != "regression"
    is_held = _stratified(_classes(split.rows), ranks, count) if by_class else ranks < count
    if not (count := int(is_held.sum())):
        raise UserError("Each class has one row, so none can be held out. Give --validation_dir or --validation_file.")
    notice(f"There is no validation data, so {count} of the {total} training rows are held out (--train_val_split).")
    return hold_out(split, is_held, args, "train_val_split", "seed")


def _classes(rows: Sequence[Row]) -> list[str]:
    """A row with several labels goes with its rarest. As in the metrics, a label counts from a half."""
    labels = [[row.target] if row.values is None else [name for name, at in row.values if at >= 0.5] for row in rows]
    counts = Counter(name for names in labels for name in names)
    return [min(names, key=lambda name: (counts[name], name), default="") for names in labels]


def _stratified(classes: Sequence[str], ranks: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    """Each class gives one row, the largest first, and then more in proportion. None gives its last."""
    sizes, given, turns = Counter(classes), Counter[str](), []
    for row in np.argsort(ranks).tolist():
        size, place = sizes[classes[row]], given[classes[row]]
        given[classes[row]] += 1
        if place < size - 1:
            turns.append((place > 0, (place + 0.5) / size, ranks[row], row))
    return np.isin(np.arange(len(classes)), [row for *_, row in sorted(turns)[:count]])


def _stratifies(args: ClassifyArguments, checkpoint: Path | None) -> bool:
    """As the run that made the weights did, or else the evaluation would score rows that they have learnt."""
    folder = checkpoint or Path(args.model_name_or_path)
    earlier = _earlier_choice(folder)
    if args.stratify is not None:
        if earlier not in (None, args.stratify):
            if checkpoint:
                raise UserError(
                    f"Cannot resume from {checkpoint}: it held out other rows, with --stratify {earlier}. "
                    "Remove --stratify, or start afresh in another --output_dir."
                )
            notice(
                f"The training of {folder} had --stratify {earlier}. "
                "On the same data, this evaluation scores rows that it learnt."
            )
        return args.stratify
    if earlier is False:
        other = "" if checkpoint else " For data that it has not seen, add --stratify."
        notice(f"The share is not taken class by class, since it was not in the training of {folder}.{other}")
    elif earlier is None and not args.do_train:
        notice(
            f"{args.model_name_or_path} has no record of rows that its training held out. "
            "If they were not taken class by class, add --stratify false, or rows that it learnt are scored."
        )
    return earlier is not False


def _earlier_choice(folder: Path) -> bool | None:
    """None where no rows were held out, or nothing says so. A run that does not know the flag did not stratify."""
    choice: bool | None = None
    with suppress(UserError, KeyError, TypeError):  # not a model of ours
        if settings := saved_settings(folder):
            choice = settings.get("--stratify", False)
        else:
            run = read_json_object(folder / "run.json")["arguments"]
            if run["do_train"] and run["do_eval"] and not (run["validation_dir"] or run["validation_file"]):
                choice = run.get("stratify", False)
    return choice
