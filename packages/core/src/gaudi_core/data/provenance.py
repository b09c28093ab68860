"""Which data a score came from."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from gaudi_core.data.rows import Row
from gaudi_core.data.splits import Purpose, name_source

__all__ = ["DataRecord", "record_data"]


class DataRecord(NamedTuple):
    """The content of `eval_data.json` and `test_data.json`."""

    source: str
    rows: int
    fingerprint: str


def record_data(purpose: Purpose, args: Any, rows: Sequence[Row], remarks: Sequence[str] = ()) -> DataRecord:
    """The fingerprint covers each row's content and labels, and neither its name nor its place.

    `remarks` say which part of the rows is scored, and so count as well.
    """
    of_file = cache(_digest_file)  # many segments may share a recording

    def plain(value: Any) -> str:
        if isinstance(value, Path):
            return of_file(value)
        content = value.tobytes() if hasattr(value, "tobytes") else value
        return xxh3_128_hexdigest(content) if isinstance(content, bytes) else str(content)

    def digest(row: Row) -> str:
        labels = row.target if row.values is None else sorted(each for each in row.values if each[1])
        return xxh3_128_hexdigest(json.dumps([row.load(), labels], sort_keys=True, default=plain).encode())

    fingerprint = xxh3_128_hexdigest(" ".join([*sorted(map(digest, rows)), *remarks]).encode())
    return DataRecord(", ".join([name_source(purpose, args), *remarks]), len(rows), fingerprint)


def _digest_file(path: Path) -> str:
    digest = xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
