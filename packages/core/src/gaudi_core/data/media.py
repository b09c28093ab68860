"""Reading rows that hold an audio file or an image, with its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_core.data.folders import open_folder
from gaudi_core.data.manifests import read_manifest
from gaudi_core.data.rows import Layout, Sheet, Split
from gaudi_core.data.sheets import Sheets, open_file
from gaudi_core.data.targets import names_targets

__all__ = ["MediaReader"]


@dataclass(frozen=True)
class MediaReader:
    """The `Reader` for audio and images with a target."""

    layout: Layout
    cache_dir: str | None = None

    def is_header(self, cells: Sequence[str]) -> bool:
        return bool(self.layout.media.find(cells) and names_targets(cells, self.layout))

    def read_sheet(self, sheet: Sheet) -> Split:
        return read_manifest(sheet, self.layout)

    def read_file(self, path: Path) -> Split:
        return open_file(path, Sheets(self, self.cache_dir)).read()

    def read_folder(self, folder: Path) -> Split:
        return open_folder(folder, Sheets(self, self.cache_dir)).read()

    def read_arrow(self, dataset: Any, source: str, folder: Path) -> Split:
        """`dataset` is a `datasets.Dataset`, `source` its name, and `folder` what its paths are relative to."""
        return self.read_sheet(next(Sheets(self, self.cache_dir).of_dataset(dataset, source, str(folder))))
