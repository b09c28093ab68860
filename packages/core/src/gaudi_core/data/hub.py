"""`--dataset_name`: a data set with splits, on the Hub or in a local folder."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import snapshot_download

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data.rows import Reader, Row, Split
from gaudi_core.data.tables import DELIMITED, JSON

# datasets needs torchcodec to build media folders, and reads "None" in a CSV as a missing value.
_FOLDER_BUILDERS = ("audiofolder", "imagefolder")
_TABLE_BUILDERS = ("csv", "json", "text")


class NamedDataset:
    """The source behind `--dataset_name`, read through `datasets`."""

    def __init__(
        self, name: str, args: DataArguments, reader: Reader, cache_dir: str | None, token: str | None
    ) -> None:
        self._name = name
        self._config = args.dataset_config_name
        self._data_dir = args.dataset_dir
        self._reader = reader
        self._cache_dir = cache_dir
        self._token = token

    def split_names(self) -> list[str]:
        with self._explaining("the network"):
            return self._open()[0]

    def read(self, expression: str, flag: str) -> Split:
        """The rows of a split expression such as `train[:10%]+validation`. `flag` is where the user typed it."""
        with self._explaining(flag):
            available, read_split = self._open()
            names = [part.strip().partition("[")[0] for part in expression.split("+")]
            if missing := [name for name in names if name not in available]:
                raise UserError(
                    f"{self._name} has no split {missing[0]!r}. Its splits are {listing(available)}. "
                    f"Name one with {flag}."
                )
            splits = {name: read_split(name) for name in names}
            sizes = {name: len(split.rows) for name, split in splits.items()}
            parts = datasets.ReadInstruction.from_spec(expression).to_absolute(sizes)
        rows = [row for part in parts for row in splits[part.splitname].rows[part.from_ : part.to]]
        return Split(rows, splits[names[0]].class_names)

    @contextmanager
    def _explaining(self, suspect: str) -> Iterator[None]:
        datasets.disable_progress_bars()
        try:
            yield
        except UserError:
            raise
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise UserError(
                f"Cannot load the data set {self._name}: {first_line(error.__cause__ or error)}.\nCheck "
                f"--dataset_name, --dataset_config_name and {suspect}. A gated or private data set needs --token."
            ) from error

    def _open(self) -> tuple[list[str], Callable[[str], Split]]:
        """The names of the splits, and a function that reads one."""
        folder = Path(self._name)
        if (folder / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(self._name)
            return list(saved), lambda split: self._from_arrow(saved[split], split)
        builder = self._builder(self._name)
        files = builder.config.data_files
        uncompressed = all(file.lower().endswith((*DELIMITED, *JSON)) for split in files.values() for file in split)
        if builder.name in _FOLDER_BUILDERS or (builder.name in _TABLE_BUILDERS and uncompressed):
            if not folder.is_dir():
                copy = snapshot_download(self._name, repo_type="dataset", cache_dir=self._cache_dir, token=self._token)
                files = self._builder(copy).config.data_files
            if builder.name in _FOLDER_BUILDERS:
                return list(map(str, files)), lambda split: self._from_folder(files, split)
            return list(map(str, files)), lambda split: self._from_tables(files[split])

        def download(split: str) -> Split:
            # Only this split's files, where load_dataset would fetch every split.
            dataset = datasets.load_dataset(
                self._name,
                self._config,
                data_files={split: list(files[split])},
                split=split,
                verification_mode="no_checks",
                cache_dir=self._cache_dir,
                token=self._token,
            )
            return self._from_arrow(dataset, split)

        return list(map(str, files)), download

    def _builder(self, name: str) -> Any:
        return datasets.load_dataset_builder(
            name, self._config, data_dir=self._data_dir, cache_dir=self._cache_dir, token=self._token
        )

    def _from_arrow(self, dataset: Any, split: str) -> Split:
        return self._reader.read_arrow(dataset, f"{self._name}, split {split}", Path(self._name))

    def _from_folder(self, files: Mapping[str, Sequence[str]], split: str) -> Split:
        """Splits may share their folders, and differ only in their files' names."""
        own = {Path(os.path.normpath(file)) for file in files[split]}
        listed = {Path(os.path.normpath(file)) for each in files.values() for file in each}
        folder = Path(os.path.commonpath([file.parent for file in own]))
        try:
            whole = self._reader.read_folder(folder)
        except UserError as error:
            raise UserError(
                f"{error}\nThat folder is taken for the split {split}. --train_dir reads a folder of classes as it is."
            ) from None
        rows, unlisted = [], []
        for row in whole.rows:
            media = row.load()
            file = media.get("recording") if isinstance(media, Mapping) else media
            path = Path(os.path.normpath(file)) if isinstance(file, Path) and file.exists() else None
            if path is None or path in own or not path.is_relative_to(folder):
                rows.append(row)
            elif path not in listed:
                unlisted.append(str(path))
        if unlisted:
            notice(f"Not read, since no split of {self._name} has them: {listing(unlisted, 3)}.")
        return Split(rows, whole.class_names)

    def _from_tables(self, files: Sequence[str]) -> Split:
        rows: list[Row] = []
        for file in files:
            rows += self._reader.read_file(Path(file)).rows
        return Split(rows)
