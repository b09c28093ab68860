"""From the data flags to the training and evaluation rows."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object
from gaudi_core.common.versions import require_datasets
from gaudi_core.config.arguments import DataArguments, ModelArguments
from gaudi_core.data.folders import open_folder
from gaudi_core.data.heads import Head
from gaudi_core.data.rows import Reader, RowStream, Source, Split
from gaudi_core.data.sheets import BUILDERS, Sheets, open_file

if TYPE_CHECKING:
    from gaudi_core.data.named import NamedDataset

__all__ = [
    "PURPOSES",
    "SCORED",
    "Purpose",
    "has_evaluation_data",
    "hold_out",
    "most_rows",
    "read_split",
    "read_splits",
    "require_rows",
    "stream_split",
    "warn_of_leakage",
]

Purpose = Literal["train", "eval", "test"]
SCORED: tuple[Purpose, ...] = ("eval", "test")
PURPOSES: tuple[Purpose, ...] = ("train", *SCORED)

_PREFIXES = {"train": "train", "eval": "validation", "test": "test"}
_ACTIVITIES = {"train": "Training", "eval": "Evaluation", "test": "--do_predict"}
_TEST_FLAGS = ("test_dir", "test_file", "test_split_name", "max_predict_samples")
_HELD_ATTRIBUTE = "_held_out"


def most_rows(purpose: Purpose, args: DataArguments) -> int | None:
    return {"train": args.max_train_samples, "eval": args.max_eval_samples, "test": args.max_predict_samples}[purpose]


def name_source(purpose: Purpose, args: DataArguments) -> str:
    """What a person would call a split that has been read."""
    if purpose == "eval" and (held := getattr(args, _HELD_ATTRIBUTE, None)):
        return f"{name_source('train', args)}, {held}"
    if path := getattr(args, f"{_PREFIXES[purpose]}_dir") or getattr(args, f"{_PREFIXES[purpose]}_file"):
        return str(path)
    dataset = " ".join(filter(None, (args.dataset_name, args.dataset_config_name, args.dataset_dir)))
    return f"{dataset}, split {getattr(args, f'{purpose}_split_name')}"


def read_splits(args: Any, reader: Reader, holds_out: bool = False) -> dict[Purpose, Split]:
    """Those that a recipe's flags ask for. With `holds_out`, `hold_out` is to divide the training split."""
    if not args.do_eval and (args.validation_dir or args.validation_file):
        notice("The validation data is not used without --do_eval.")
    if not args.do_predict and (idle := [f"--{name}" for name in _TEST_FLAGS if name in args.given_names()]):
        notice(f"Without --do_predict nothing is tested, so these have no effect: {', '.join(idle)}.")
    elif "test_split_name" in args.given_names() and (args.test_dir or args.test_file):
        notice(f"--test_split_name has no effect, since the test set is {args.test_dir or args.test_file}.")
    wanted: dict[Purpose, bool] = {"train": args.do_train or holds_out, "eval": args.do_eval and not holds_out}
    wanted["test"] = args.do_predict
    if args.streaming:
        return {each: _read_streamed(each, args, reader, holds_out) for each in wanted if wanted[each]}
    sources = _Sources(args, reader, args.cache_dir, args.token, streams=False)
    return {each: sources.read(each) for each in wanted if wanted[each]}


def _read_streamed(purpose: Purpose, args: Any, reader: Reader, holds_out: bool) -> Split:
    """Of the training rows their `Head`. The others are all kept, but no other split is fetched for them."""
    stream = stream_split(purpose, args, reader, args.cache_dir, args.token)
    if purpose != "train":
        rows = list(stream)
    else:
        rows = Head.read(stream.open, args.shuffle_buffer).first(None if holds_out else args.max_train_samples)
    if not rows:
        raise UserError(f"The {purpose} data has no rows. Give data with at least one.")
    return Split(rows, stream.class_names)


def hold_out(split: Split, is_held: NDArray[np.bool_], args: Any, *flags: str) -> dict[Purpose, Split]:
    """Evaluate on the rows that `flags` have chosen and, with `--do_train`, train on the rest."""
    warn_of_leakage(args, *flags)
    setattr(args, _HELD_ATTRIBUTE, f"held out by {' '.join(f'--{name} {getattr(args, name)}' for name in flags)}")
    chosen: dict[Purpose, NDArray[np.bool_]] = {"train": ~is_held} if args.do_train else {}
    chosen["eval"] = is_held
    splits = {purpose: replace(split, rows=list(compress(split.rows, mask))) for purpose, mask in chosen.items()}
    if isinstance(split.rows, Head):
        notice(f"With --streaming, {is_held.sum()} rows are held out, all among the first {len(is_held)}.")
        if args.do_train:
            rest = split.rows.without(np.flatnonzero(is_held).tolist())
            splits["train"] = replace(split, rows=rest.first(args.max_train_samples))
    return splits


def read_split(
    purpose: Purpose, args: DataArguments, reader: Reader, cache_dir: str | None, token: str | None
) -> Split:
    """A folder or file given for this split wins over `--dataset_name`."""
    return _Sources(args, reader, cache_dir, token, streams=False).read(purpose)


def stream_split(
    purpose: Purpose, args: DataArguments, reader: Reader, cache_dir: str | None, token: str | None
) -> RowStream:
    """The rows of `read_split`, in its order. What a table's columns mean is settled by its first rows."""
    sources = _Sources(args, reader, cache_dir, token, streams=True)
    name, source = sources.open(purpose)
    first = next((part for part in source.parts() if part.rows), None)
    if first is None:
        raise _no_rows(name)
    return RowStream(
        lambda: (row for part in source.parts() for row in part.rows),
        first.class_names or source.folder_names,
    )


def has_evaluation_data(args: DataArguments, reader: Reader, cache_dir: str | None, token: str | None) -> bool:
    """If not, a recipe may hold out training rows. A split that the user named counts, and must then exist."""
    if args.validation_dir or args.validation_file or any(e.name == "eval_split_name" for e in args.changed_flags()):
        return True
    if not args.dataset_name or (
        args.dataset_name in BUILDERS and not (args.dataset_dir or Path(args.dataset_name).is_dir())
    ):
        return False
    sources = _Sources(args, reader, cache_dir, token, getattr(args, "streaming", False))
    return args.eval_split_name in sources.dataset.split_names()


class _Sources:
    """Those that the flags name. A data set is resolved once for all its splits."""

    def __init__(
        self, args: DataArguments, reader: Reader, cache_dir: str | None, token: str | None, streams: bool
    ) -> None:
        self._args, self._token = args, token
        self._sheets = Sheets(reader, cache_dir, token, args.encoding, streams, getattr(args, "keep_linebreaks", False))

    @cached_property
    def dataset(self) -> "NamedDataset":
        require_datasets()
        from gaudi_core.data.named import NamedDataset  # datasets takes a second to import

        return NamedDataset(self._args, self._sheets, self._token)

    def read(self, purpose: Purpose) -> Split:
        name, source = self.open(purpose)
        if not (split := source.read()).rows:
            raise _no_rows(name)
        return split

    def open(self, purpose: Purpose) -> tuple[str, Source]:
        """With its name."""
        args = self._args
        prefix, expression = _PREFIXES[purpose], getattr(args, f"{purpose}_split_name")
        folder, file = getattr(args, f"{prefix}_dir"), getattr(args, f"{prefix}_file")
        if folder and file:
            raise UserError(f"Both --{prefix}_dir and --{prefix}_file are given. Keep one.")
        if folder or file:
            path = Path(folder or file).expanduser()
            source = open_folder(path, self._sheets) if folder else open_file(path, self._sheets)
            return folder or file, source
        if args.dataset_name:
            return expression, self.dataset.open(expression, f"--{purpose}_split_name")
        takes_folders = any(each.name == "train_dir" and each.info.kind == "active" for each in args.flags())
        flags = f"--{prefix}_dir, " * takes_folders + f"--{prefix}_file or --dataset_name"
        if any(each.name == f"{purpose}_split_name" for each in args.changed_flags()):
            remark = f" --{purpose}_split_name names a split of --dataset_name."
        else:  # a command that can hold out rows has not come here
            has_rows = purpose == "eval" and bool(args.train_dir or args.train_file)
            remark = " This command holds out no training rows." * has_rows
        raise UserError(f"{_ACTIVITIES[purpose]} needs data. Give {flags}.{remark}")


def _no_rows(name: str) -> UserError:
    return UserError(f"{name} has no rows. Give data with at least one.")


def warn_of_leakage(args: ModelArguments, *flags: str) -> None:
    """Say so if the model's own training did not hold out the rows that `flags` choose now."""
    folder = Path(args.model_name_or_path)
    try:
        earlier = read_json_object((folder.parent if folder.name.startswith("checkpoint-") else folder) / "run.json")
        earlier = earlier["arguments"]
        held_out = earlier["do_eval"] and not (earlier["validation_dir"] or earlier["validation_file"])
        if earlier.get("streaming") or getattr(args, "streaming", False):  # a share is then one of the first window
            earlier = {"streaming": False, "shuffle_buffer": None} | earlier
            flags += ("streaming", "shuffle_buffer")
        if not earlier["do_train"] or (held_out and all(earlier[name] == getattr(args, name) for name in flags)):
            return
    except (UserError, KeyError, TypeError):  # not a model of ours
        return
    held = f"rows by {' '.join(f'--{name} {earlier[name]}' for name in flags)}" if held_out else "no rows"
    notice(f"The training of {folder} held out {held}. On the same data, this evaluation scores rows that it learnt.")


def require_rows(usable: Mapping[Purpose, Sized]) -> None:
    """Refuse a split of which nothing is left."""
    for purpose, rows in usable.items():
        if not len(rows):
            raise UserError(f"No {purpose} row is left. Mend the rows above, or the limits that left them out.")


def sample(split: Split, most: int | None, seed: int) -> Split:
    """At most `most` rows, drawn at random and kept in order."""
    if most is None or most >= len(split.rows):
        return split
    chosen = np.sort(np.random.default_rng(seed).permutation(len(split.rows))[:most])
    return replace(split, rows=[split.rows[index] for index in chosen])
