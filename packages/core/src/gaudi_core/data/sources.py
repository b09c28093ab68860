"""From the data flags to the training and evaluation rows."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from gaudi_core.arguments import DataArguments
from gaudi_core.data.folders import read_folder
from gaudi_core.data.manifests import read_manifest
from gaudi_core.data.rows import Layout, Split
from gaudi_core.errors import UserError

Purpose = Literal["train", "eval"]


def read_split(
    purpose: Purpose, args: DataArguments, layout: Layout, cache_dir: str | None, token: str | None
) -> Split:
    """A folder or file given for this split wins over `--dataset_name`."""
    if purpose == "train":
        prefix, folder, file, expression = "train", args.train_dir, args.train_file, args.train_split_name
    else:
        prefix, folder, file, expression = "validation", args.validation_dir, args.validation_file, args.eval_split_name
    if folder and file:
        raise UserError(f"Both --{prefix}_dir and --{prefix}_file are given. Keep one.")
    if folder:
        split = read_folder(Path(folder).expanduser(), layout, cache_dir)
    elif file:
        split = read_manifest(Path(file).expanduser(), layout, cache_dir)
    elif args.dataset_name:
        from gaudi_core.data.hub import NamedDataset  # datasets takes a second to import

        dataset = NamedDataset(args.dataset_name, args, layout, cache_dir, token)
        split = dataset.read(expression, f"--{purpose}_split_name")
    else:
        activity = "Training" if purpose == "train" else "Evaluation"
        raise UserError(f"{activity} needs data. Give --{prefix}_dir, --{prefix}_file or --dataset_name.")
    if not split.rows:
        raise UserError(f"{folder or file or expression} has no rows. Give data with at least one.")
    return split


def sample(split: Split, most: int | None, seed: int) -> Split:
    """At most `most` rows, drawn at random and kept in order."""
    if most is None or most >= len(split.rows):
        return split
    chosen = np.sort(np.random.default_rng(seed).permutation(len(split.rows))[:most])
    return replace(split, rows=[split.rows[index] for index in chosen])
