"""The weights that a command's run began with, which it must be given again to resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.checkpoints import MANIFEST_NAME
from gaudi_core.storage.identity import ADAPTER, MODEL, identify_source
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME

_FLAG = "--model_name_or_path"


def _kind(folder: Path) -> str:
    return ADAPTER if (folder / ADAPTER_CONFIG_NAME).exists() else MODEL


class Origin:
    """One of the run's own checkpoints may stand in for it, unless the task `needs_first_weights`."""

    def __init__(self, args: ModelArguments, needs_first_weights: bool) -> None:
        self._args, self._is_needed = args, needs_first_weights
        self._given = identify_source(args)
        self.record: dict[str, Any] = {part: [each] for part, each in self._given.items()}
        """For a checkpoint: the name, and each identity under which the run has been given its model and adapter."""
        self.record["name"] = args.model_name_or_path

    def changes(self, checkpoint: Path, manifest: Mapping[str, Any]) -> list[str]:
        name, kind = self._args.model_name_or_path, _kind(checkpoint)
        given = Path(name).resolve()
        may_stand_in = (given / MANIFEST_NAME).exists() and not self._is_needed
        if "origin" not in manifest:  # it knows the last name, and an adapter knows where its base model was
            base = identify_source(self._args, checkpoint)[MODEL] if kind == ADAPTER else ""
            if base not in ("", self._given[MODEL]):
                return [f"{name} has other weights than the base model that its {ADAPTER_CONFIG_NAME} names"]
            old, new = manifest.get("settings", {}).get(_FLAG), Path(name).name
            return [] if may_stand_in or old in (None, new) else [f"{_FLAG} has changed from {old} to {new}"]
        saved = manifest["origin"]
        is_own = may_stand_in and given.parent == checkpoint.resolve().parent and _kind(given) == kind
        if any(each not in saved[part] and not (is_own and part == kind) for part, each in self._given.items()):
            return [f"{_FLAG} {name} has other weights than {saved['name']} had when the run began"]
        self.record = saved | {part: sorted({*saved[part], each}) for part, each in self._given.items()}
        return []
