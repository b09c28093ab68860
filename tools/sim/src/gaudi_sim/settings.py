"""What the launcher and the user tell a simulated process through the environment."""

import importlib
import os

CARD_VARIABLE = "GAUDI_SIM_CARD"
REPORTS_VARIABLE = "GAUDI_SIM_REPORTS"


def card() -> str:
    return os.environ.get(CARD_VARIABLE, "gaudi2")


def is_on(variable: str, default: bool = False) -> bool:
    return os.environ.get(variable, str(default)).lower() in ("1", "true")


def asks_for_lazy_mode() -> bool:
    value = os.environ.get("PT_HPU_LAZY_MODE", "0")
    if value not in ("0", "1"):
        raise RuntimeError(f"PT_HPU_LAZY_MODE must be 0 or 1, not {value!r}")
    return value == "1"


def load_bridge() -> None:
    """The body of `habana_frameworks.torch`."""
    import torch

    if torch.__version__ < "2.13":  # a TorchVersion, which compares as a version
        raise ImportError(f"gaudi-sim needs torch 2.13 or newer, and this is {torch.__version__}")
    importlib.import_module("gaudi_sim.bridge").load()


def autoload() -> None:
    """torch calls this at the end of its own import."""
    if is_on("PT_HPU_AUTOLOAD", default=not asks_for_lazy_mode()):
        importlib.import_module("habana_frameworks.torch")
