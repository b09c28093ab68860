"""Which folder gets the files of an evaluation or a test, so that no score on other data is replaced."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.files import append_to_table, replacing_files, write_json, write_table
from gaudi_core.data.provenance import DataRecord
from gaudi_core.data.rows import Fault
from gaudi_core.storage.output import EVALUATIONS_NAME, TABLE_NAMES, named_for, read_data_record

_LONGEST_NAME = 40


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
