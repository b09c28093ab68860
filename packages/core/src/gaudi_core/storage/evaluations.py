"""The files of evaluations and tests. They never replace a score on other data, and go when their weights do."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import append_to_table, read_json_object, replacing_files, write_json, write_table
from gaudi_core.data.provenance import DataRecord
from gaudi_core.data.rows import Fault
from gaudi_core.storage.checkpoints import remove_checkpoints
from gaudi_core.storage.output import EVALUATIONS_NAME, TABLE_NAMES

_LONGEST_NAME = 40
_RESULT_NAMES = ("train_results.json", "all_results.json", "skipped.csv")


def choose_folder(output: Path, split: str, data: DataRecord) -> Path:
    """`output`, unless its scores of this `split` are not known to come from `data`."""
    path, earlier = output / f"{split}_data.json", read_data_record(output, split)
    if path.exists() and not earlier:
        reason = f"{path} may be a file of your own, and stays"
    elif not (output / f"{split}_results.json").exists() or (earlier and earlier.fingerprint == data.fingerprint):
        return output
    elif earlier:
        reason = f"The {split} results in {output} are of other data ({earlier.source}, {earlier.rows} rows), and stay"
    else:
        reason = f"The {split} results in {output} do not say which data they are of, and stay"
    mark = data.fingerprint[:8]
    name = "-".join([*re.findall(r"\w+", Path(data.source.partition(", held out")[0]).name[:_LONGEST_NAME]), mark])
    folder = min(output.glob(f"{EVALUATIONS_NAME}/*{mark}"), default=output / EVALUATIONS_NAME / name)
    notice(f"{reason}. The new ones ({data.source}, {data.rows} rows) go to {folder}.")
    return folder


@contextmanager
def saving_tables(folder: Path, split: str, data: DataRecord) -> Iterator[Path]:
    """A folder to write `eval_` files into. They move to `folder` under the split's names, with the data's record."""
    with replacing_files(folder) as staging:
        yield staging
        for path in list(staging.iterdir()) if split != "eval" else ():
            path.rename(staging / named_for(split, path.name))
        write_json(staging / f"{split}_data.json", data._asdict())
        written = {path.name for path in staging.iterdir()}
    for name in {named_for(split, each) for each in TABLE_NAMES} - written:
        (folder / name).unlink(missing_ok=True)


def list_skipped(folder: Path, skipped: Sequence[Fault], keeps_earlier: bool = False) -> None:
    path = folder / "skipped.csv"
    if skipped and keeps_earlier and path.exists():
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            listed = {name.removeprefix("'") for row in csv.reader(file) for name in row[:1]}
        append_to_table(path, Fault._fields, (each for each in skipped if each.row.removeprefix("'") not in listed))
    elif skipped:
        write_table(path, Fault._fields, skipped)


def clear_earlier_run(output_dir: Path) -> None:
    """Remove an earlier run's checkpoints and results. Its model stays until the new one replaces it."""
    remove_checkpoints(output_dir)
    clear_scores(output_dir)
    _remove(output_dir, _RESULT_NAMES)


def named_for(split: str, name: str) -> str:
    """An evaluation's file or metric, as another split has it."""
    return f"{split}_{name.removeprefix('eval_')}"


def read_data_record(folder: Path, split: str) -> DataRecord | None:
    """None also for a file of that name which holds something else, such as a user's rows."""
    try:
        return DataRecord(**read_json_object(folder / f"{split}_data.json"))
    except (UserError, TypeError):
        return None


def clear_scores(output_dir: Path) -> list[str]:
    """Remove the results of every evaluation and test. Returns the names of their main files."""
    others = sorted({path.parent for path in output_dir.glob(f"{EVALUATIONS_NAME}/*/*_data.json")})
    others = [folder for folder in others if read_data_record(folder, "eval") or read_data_record(folder, "test")]
    removed = []
    for folder, split in product([output_dir, *others], ("eval", "test")):
        results, is_recorded = folder / f"{split}_results.json", bool(read_data_record(folder, split))
        removed += [str(results.relative_to(output_dir))] * results.exists()
        names = ["results.json", "run.json", *TABLE_NAMES, *["data.json"] * is_recorded]
        _remove(folder, (named_for(split, name) for name in names))
    for folder in others:
        _remove(folder, (*_RESULT_NAMES, "run.json"))
        with suppress(OSError):  # a user's own files stay
            folder.rmdir()
            folder.parent.rmdir()
    return removed


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
