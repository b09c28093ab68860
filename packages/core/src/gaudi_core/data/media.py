"""Reading rows that hold an audio file or an image, with its target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_core.data.folders import read_folder
from gaudi_core.data.manifests import read_arrow, read_manifest
from gaudi_core.data.rows import Layout, Split

__all__ = ["MediaReader"]


@dataclass(frozen=True)
class MediaReader:
    """The `Reader` for audio and images with a target."""

    layout: Layout
    cache_dir: str | None = None

    def read_file(self, path: Path) -> Split:
        return read_manifest(path, self.layout, self.cache_dir)

    def read_folder(self, folder: Path) -> Split:
        return read_folder(folder, self.layout, self.cache_dir)

    def read_arrow(self, dataset: Any, source: str, folder: Path) -> Split:
        return read_arrow(dataset, source, folder, self.layout)
