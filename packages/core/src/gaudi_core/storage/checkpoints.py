"""`checkpoint-N` folders: finding them, checking them and removing old ones. Nothing here imports torch."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import checksum, read_json_object, remove_folder

__all__ = ["saved_settings"]

FORMAT_VERSION = 1
MANIFEST_NAME = "checkpoint.json"
STATE_NAME = "trainer_state.json"
RNG_NAME = "rng_state.safetensors"
_FOR_RESUMING = ("optimizer.", "schedule.", "deepspeed/", RNG_NAME)
_TENSOR_FILES = (".safetensors", ".pt")


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    known = [folder for folder in folders if (folder / STATE_NAME).exists() or (folder / MANIFEST_NAME).exists()]
    return sorted(known, key=checkpoint_step)


def saved_settings(folder: Path) -> dict[str, Any]:
    """What a resume must keep, by its flags."""
    path = folder / MANIFEST_NAME
    return dict(read_json_object(path).get("settings", {})) if path.exists() else {}


def newest_whole_checkpoint(output_dir: Path, afresh: str) -> Path | None:
    """Damaged ones are passed over with a notice. Raises if all are damaged, with `afresh` as the way to start so."""
    checkpoints = list_checkpoints(output_dir)
    for folder in reversed(checkpoints):
        if (damage := find_damage(folder)) is None:
            return folder
        notice(f"Passing over {folder}, which is damaged: {damage}.")
    if checkpoints:
        raise UserError(f"Every checkpoint in {output_dir} is damaged. Restore one, or start afresh: {afresh}.")
    return None


def remove_checkpoints(output_dir: Path, keep: Collection[Path] = (), limit: int = 0) -> None:
    """Oldest first, until `limit` are left or only those in `keep`."""
    others = [folder for folder in list_checkpoints(output_dir) if folder not in keep]
    for folder in others[: max(0, len(others) + len(keep) - limit)]:
        remove_folder(folder)


def tensor_checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in _TENSOR_FILES)
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def find_damage(folder: Path, only_model: bool = False) -> str | None:
    """What is wrong with it. One from another tool or a newer release is not damaged, and is refused later."""
    if not (folder / MANIFEST_NAME).exists() and not (folder / RNG_NAME).exists() and (folder / STATE_NAME).exists():
        return None
    name, skipped = MANIFEST_NAME, _FOR_RESUMING if only_model else ()
    try:
        manifest = read_json_object(folder / name)
        if manifest.get("format_version") != FORMAT_VERSION:
            return None
        for name in {STATE_NAME, *(path.name for path in folder.glob("[!.]*onfig.json"))}:
            read_json_object(folder / name)
        for name, expected in manifest.get("checksums", {}).items():
            if not name.startswith(skipped) and checksum(folder / name) != expected:
                return f"{name} is cut short or altered"
        for name in (path.name for path in folder.glob("[!.]*.safetensors")):  # not every manifest has checksums
            if not name.startswith(skipped):
                safe_open(folder / name, "numpy")
    except (UserError, OSError, SafetensorError):
        return f"{name} is {'unreadable' if (folder / name).exists() else 'missing'}"
    return None
