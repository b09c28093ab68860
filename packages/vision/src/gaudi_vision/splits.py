"""The splits that the flags name."""

from dataclasses import replace

import numpy as np

from gaudi_core.console import notice
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Split
from gaudi_core.data.sources import Purpose, doubt_held_out, has_evaluation_data, read_split
from gaudi_core.errors import UserError
from gaudi_vision.arguments import ClassifyArguments
from gaudi_vision.decoding import EXTENSIONS

_IMAGE_COLUMNS = ("image", "img", "file_name", "file", "path", "filename", "image_path", "image_file_path", "file_path")
_LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label")


def read_splits(args: ClassifyArguments) -> dict[Purpose, Split]:
    """Only those that the run reads. A training split that a share is held out of is still whole."""
    image = Column.named(args.image_column_name, _IMAGE_COLUMNS, "--image_column_name")
    label = Column.named(args.label_column_name, _LABEL_COLUMNS, "--label_column_name")
    source = args, MediaReader(Layout("image", EXTENSIONS, image, label), args.cache_dir), args.cache_dir, args.token
    if not args.do_eval and (args.validation_dir or args.validation_file):
        notice("The validation data is not used without --do_eval.")
    names_training = bool(args.train_dir or args.train_file or args.dataset_name)
    holds_out = args.do_eval and names_training and not has_evaluation_data(*source)
    wanted: dict[Purpose, bool] = {"train": args.do_train or holds_out, "eval": args.do_eval and not holds_out}
    return {purpose: read_split(purpose, *source) for purpose in wanted if wanted[purpose]}


def hold_out(split: Split, args: ClassifyArguments) -> dict[Purpose, Split]:
    """The share follows from the seed, so an evaluation alone finds the rows that training left out."""
    total = len(split.rows)
    count = int(np.ceil(round(args.train_val_split * total, 9)))
    if not 0 < count < total:
        raise UserError(
            f"--train_val_split {args.train_val_split:g} holds out {count} of {total} rows. "
            "Choose another share, or give --validation_dir, --validation_file or --eval_split_name."
        )
    notice(f"There is no validation data, so {count} of the {total} training rows are held out (--train_val_split).")
    doubt_held_out(args, "train_val_split", "seed")
    is_held = np.random.default_rng([args.seed, 3]).permutation(total) < count
    parts: dict[Purpose, list[int]] = {
        "train": np.flatnonzero(~is_held).tolist(),
        "eval": np.flatnonzero(is_held).tolist(),
    }
    return {
        purpose: replace(split, rows=[split.rows[index] for index in indices])
        for purpose, indices in parts.items()
        if purpose == "eval" or args.do_train
    }
