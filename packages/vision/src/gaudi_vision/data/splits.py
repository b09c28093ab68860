"""The splits that the flags name."""

import numpy as np

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Split
from gaudi_core.data.splits import Purpose, has_evaluation_data, hold_out, read_splits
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
    return read_splits(args, reader, holds_out)


def hold_out_share(split: Split, args: ClassifyArguments) -> dict[Purpose, Split]:
    """The share follows from the seed, so an evaluation alone finds the rows that training left out."""
    total = len(split.rows)
    count = int(np.ceil(round(args.train_val_split * total, 9)))
    if not 0 < count < total:
        raise UserError(
            f"--train_val_split {args.train_val_split:g} holds out {count} of {total} rows. "
            "Choose another share, or give --validation_dir, --validation_file or --eval_split_name."
        )
    notice(f"There is no validation data, so {count} of the {total} training rows are held out (--train_val_split).")
    is_held = np.random.default_rng([args.seed, 3]).permutation(total) < count
    return hold_out(split, is_held, args, "train_val_split", "seed")
