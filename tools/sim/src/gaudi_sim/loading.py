"""How a process comes to load the simulated bridge."""

import importlib

from gaudi_sim.settings import asks_for_lazy_mode, is_on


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
