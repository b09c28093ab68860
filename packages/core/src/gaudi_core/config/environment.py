"""The process environment that the Gaudi bridge reads once, on load. Nothing here imports torch."""

import atexit
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.caches import keep_recipes
from gaudi_core.config.gaudi_config import GaudiConfig

MODE_VARIABLE = "PT_HPU_LAZY_MODE"
LIST_VARIABLES = ("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", "PT_HPU_AUTOCAST_FP32_OPS_LIST")

# The list files that this process wrote, to tell them from the user's.
_own_lists: set[str] = set()
late_lists: dict[str, list[str]] = {}
"""The op lists that came after the bridge had read its own, by their variables."""


def bridge_is_installed() -> bool:
    return "habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks") is not None


def bridge_is_loaded() -> bool:
    return "habana_frameworks.torch" in sys.modules


def is_lazy() -> bool:
    """The live mode once the bridge is loaded, and until then the mode that the environment asks for."""
    if bridge_is_loaded():
        return bool(importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy())
    value = os.environ.get(MODE_VARIABLE, "0")
    if value not in ("0", "1"):
        raise UserError(f"{MODE_VARIABLE} is {value!r}. Set it to 1 for lazy mode or to 0 for eager and compile mode.")
    return value == "1"


def configure(gaudi_config: GaudiConfig | str | os.PathLike[str] | None = None, *, lazy: bool | None = None) -> None:
    """Choose the bridge's mode, autocast op lists and cache. Call it before anything imports torch.

    With `lazy=None`, `PT_HPU_LAZY_MODE` decides, and eager mode is the default. Once the bridge is
    loaded its mode is adopted, and where op lists differ from the ones it read, the trainer makes the casts itself.
    """
    if gaudi_config is not None and not isinstance(gaudi_config, GaudiConfig):
        gaudi_config = GaudiConfig.from_pretrained(gaudi_config)
    _set_mode(lazy)
    keep_recipes()
    if gaudi_config is not None and gaudi_config.has_op_lists:
        _set_op_lists(gaudi_config)


def _set_mode(lazy: bool | None) -> None:
    if bridge_is_loaded():
        if lazy is not None and lazy != is_lazy():
            notice(
                f"The Gaudi bridge is already loaded in {'lazy' if is_lazy() else 'eager'} mode, which stays. "
                f"To change it, call gaudi_core.configure(lazy={lazy}) before importing torch."
            )
        return
    # Always set: the bridge's default changed in 1.21, and transformers reads "unset" as lazy.
    value = str(int(is_lazy() if lazy is None else lazy))
    if os.environ.get(MODE_VARIABLE, value) != value:
        notice(f"{MODE_VARIABLE}={os.environ[MODE_VARIABLE]} is changed to {value}, as the arguments ask.")
    os.environ[MODE_VARIABLE] = value


def _set_op_lists(config: GaudiConfig) -> None:
    users = [name for name in LIST_VARIABLES if os.environ.get(name) and os.environ[name] not in _own_lists]
    for name in users:
        notice(f"{name} is set, so its file is used in place of that list of the Gaudi config.")
    if bridge_is_loaded():
        lists = zip(LIST_VARIABLES, config.op_lists(), strict=True)
        late_lists.update({name: ops for name, ops in lists if name not in users})
        return
    # A folder for each process, so that runs with different lists do not disturb each other.
    folder = Path(tempfile.mkdtemp(prefix="gaudi-autocast-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    paths = str(folder / "bf16.txt"), str(folder / "fp32.txt")
    config.write_bf16_fp32_ops_to_text_files(*paths)
    _own_lists.update(paths)
    os.environ.update({name: path for name, path in zip(LIST_VARIABLES, paths, strict=True) if name not in users})


def listed_ops(variable: str, default: list[str]) -> list[str]:
    """The autocast list that the bridge reads from the file that `variable` names."""
    path = os.environ.get(variable)
    is_read = path and os.access(path, os.R_OK)  # else the bridge takes its default too
    return Path(str(path)).read_text(encoding="utf-8", errors="replace").splitlines() if is_read else default
