"""Keeping what the compilers make from one run to the next. Nothing here imports torch."""

import os
import platform
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.versions import package_versions

_RECIPES, _INDUCTOR = "PT_HPU_RECIPE_CACHE_CONFIG", "TORCHINDUCTOR_CACHE_DIR"
_MOST_MB = 8192
_DAY = 24 * 3600


def cache_folder(*names: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gaudi-core", *names).expanduser()


def _is_usable(folder: Path, variable: str) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # The bridge splits its variable at commas.
    if not (usable := os.access(folder, os.W_OK) and not (variable == _RECIPES and "," in str(folder))):
        notice(f"Compiled graphs cannot be kept in {folder}, so each run compiles anew. Set {variable}.")
    return usable


def _kind_of_card() -> str:
    """Its PCI id, or else the machine's name. The bridge's own key does not tell a Gaudi 2's graph from a Gaudi 3's."""
    ids = Path("/sys/bus/pci/drivers/habanalabs").glob("*:*/device")
    return next((each.read_text(encoding="ascii").strip() for each in ids), platform.node())


def keep_recipes() -> None:
    """The bridge holds its folder to the size itself. A user's own setting stays, also an empty one."""
    if not os.environ.keys() & {_RECIPES, "PT_RECIPE_CACHE_PATH"}:
        folder = cache_folder("recipes", f"{package_versions().get('habana-torch-plugin')}-{_kind_of_card()}")
        if _is_usable(folder, _RECIPES):
            os.environ[_RECIPES] = f"{folder},false,{_MOST_MB}"


def keep_compiled_code() -> None:
    """Dynamo, AOTAutograd, Inductor and Triton share one folder, which by default is a temporary one."""
    chosen = Path(os.environ.get(_INDUCTOR) or "")
    # torch writes its default into the variable.
    is_default = chosen.parent == Path(tempfile.gettempdir()) and chosen.name.startswith("torchinductor_")
    if (is_default or not chosen.name) and _is_usable(folder := cache_folder("torch"), _INDUCTOR):
        os.environ[_INDUCTOR] = str(folder)
        _prune(folder, _MOST_MB * 2**20)


def _prune(folder: Path, most_bytes: int) -> None:
    """The oldest files go first. Today's stay, as another run may be using them."""
    with suppress(OSError):  # another run is pruning
        files = sorted(
            ((path.stat(), path) for path in folder.rglob("*") if path.is_file()), key=lambda each: -each[0].st_mtime
        )
        for status, path in files:
            most_bytes -= status.st_size
            if most_bytes < 0 and status.st_mtime < time.time() - _DAY:
                path.unlink()
