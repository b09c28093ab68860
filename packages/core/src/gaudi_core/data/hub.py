"""What `datasets` finds in a data set, on the Hub, in the cache or in a folder: its files, splits and options."""

import dataclasses
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.files import read_json_object, write_json
from gaudi_core.config.arguments import DataArguments
from gaudi_core.data.files import below, is_remote
from gaudi_core.data.sheets import BUILDERS

_NO_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


@dataclasses.dataclass(frozen=True)
class Contents:
    kind: str
    """The name of the builder that `datasets` chose."""
    root: str
    splits: dict[str, list[str]]
    options: dict[str, Any]
    """Those of the builder that the README sets."""
    features: Any = None
    repository: str | None = None
    commit: str | None = None
    is_offline: bool = False

    def download(self, split: str, whole: bool, cache_dir: str | None, token: str | None) -> "Contents":
        """With paths in the cache. `whole` is for tables that may name any file of the repository."""
        if self.repository is None:
            return self
        base = f"hf://datasets/{self.repository}@{self.commit}/"
        where: dict[str, Any] = {
            "repo_type": "dataset",
            "revision": self.commit,
            "cache_dir": cache_dir,
            "token": token,
        }
        where["local_files_only"] = self.is_offline
        copy = huggingface_hub.snapshot_download(self.repository, **where) if whole else None
        for name in [file.removeprefix(base) for file in self.splits[split] if file.startswith(base)]:
            if copy is None or not Path(copy, name).exists():
                copy = huggingface_hub.hf_hub_download(self.repository, name, **where).removesuffix(f"/{name}")
        local = f"{Path(copy).resolve()}/" if copy else base
        splits = {name: [file.replace(base, local, 1) for file in files] for name, files in self.splits.items()}
        return dataclasses.replace(self, root=f"{self.root}/".replace(base, local, 1).rstrip("/"), splits=splits)

    def remember(self, args: DataArguments, cache_dir: str | None) -> None:
        """The cache alone does not tell a split's files from those that happen to be downloaded."""
        if self.repository is not None and not self.is_offline:
            record = vars(self) | {"features": self.features and json.dumps(self.features.to_dict())}  # in order
            with suppress(OSError, UserError):  # a cache that many share may be read-only
                _record(args, cache_dir).parent.mkdir(parents=True, exist_ok=True)
                write_json(_record(args, cache_dir), record)


def resolve(
    args: DataArguments, cache_dir: str | None, token: str | None, takes_media: bool
) -> Contents | dict[str, Any]:
    """The contents, or each split's `datasets.Dataset` where they are prepared already."""
    name, inner = str(args.dataset_name), args.dataset_dir or ""

    def builder(path: str, folder: str = inner, **options: Any) -> Any:
        return datasets.load_dataset_builder(
            path, args.dataset_config_name, data_dir=folder or None, cache_dir=cache_dir, token=token, **options
        )

    if (local := Path(name).expanduser().resolve()).is_dir():
        try:
            return _saved(local / inner) or _contents(builder(str(local)), str(local))
        except datasets.exceptions.DataFilesNotFoundError:
            if not takes_media:
                raise
            # Asked for by its name, a builder also lists the formats that it does not know, such as M4A and AVIF.
            return _contents(builder("imagefolder", str(local / inner)), str(local))
    if name in BUILDERS:
        if not inner or not (local := Path(inner).expanduser().resolve()).is_dir():
            raise UserError(f"--dataset_name {name} reads the folder that --dataset_dir names. Give one that exists.")
        return _contents(builder(name, str(local)), str(local))
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    try:
        if datasets.config.HF_HUB_OFFLINE:
            raise ConnectionError("offline mode is on")
        # It also finds the owner, which an old id lacks.
        about = huggingface_hub.HfApi(token=token).dataset_info(name, expand=["sha"], timeout=30)
    except RepositoryNotFoundError as error:
        if not _record(args, cache_dir).exists():
            raise FileNotFoundError("it is no folder, and the Hub does not have it or does not give it out") from None
        reason = first_line(error)
    except Exception as error:  # the classes of a failed connection differ between the client's releases
        reason = first_line(error)
    else:
        contents = _contents(builder(about.id, revision=about.sha), f"hf://datasets/{about.id}@{about.sha}")
        return dataclasses.replace(contents, repository=about.id, commit=about.sha)

    cached: Contents | dict[str, Any] | None = None
    with suppress(UserError, KeyError, TypeError):
        record = read_json_object(_record(args, cache_dir))
        features = record["features"] and datasets.Features.from_dict(json.loads(record["features"]))
        cached = dataclasses.replace(Contents(**record), features=features, is_offline=True)
    if cached is None:
        with suppress(OSError, ValueError):  # what load_dataset has prepared
            cached = dict(builder(name).as_dataset())
    if cached is None:
        with suppress(OSError, ValueError):  # what `hf download` has fetched
            copy = huggingface_hub.snapshot_download(
                name, repo_type="dataset", cache_dir=cache_dir, local_files_only=True
            )
            cached = _contents(builder(copy), os.path.realpath(copy))
    if cached is None:
        raise ConnectionError(f"it is no folder, it is not in the cache, and the Hub is out of reach ({reason})")
    notice(f"The Hub does not give {name} now, so what the cache has of it is read.")
    return cached


def _record(args: DataArguments, cache_dir: str | None) -> Path:
    asked = repr((args.dataset_name, args.dataset_config_name, args.dataset_dir))
    folder = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser()
    return folder / "gaudi-resolved" / f"{hashlib.sha256(asked.encode()).hexdigest()[:32]}.json"


def _saved(folder: Path) -> dict[str, Any]:
    """What `save_to_disk` wrote: all splits, a single one, or one in each folder."""
    if (folder / "dataset_dict.json").exists():
        return dict(datasets.load_from_disk(str(folder)))
    if _is_saved(folder):
        return {"train": datasets.load_from_disk(str(folder))}
    found = [each.parent for each in sorted(folder.glob("*/state.json")) if _is_saved(each.parent)]
    return {each.name: datasets.load_from_disk(str(each)) for each in found}


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").exists() and (folder / "dataset_info.json").exists()


def _contents(builder: Any, root: str) -> Contents:
    config, usual = builder.config, type(builder.config)()
    names = [each.name for each in dataclasses.fields(config) if each.name not in _NO_OPTIONS]
    options = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(usual, name)}
    splits = {
        str(split): [file if is_remote(file) else below("", file) for file in files]
        for split, files in config.data_files.items()
    }
    return Contents(builder.name, root, splits, options, builder.info.features)
