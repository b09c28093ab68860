"""The helpers that optimum-habana's training scripts import. Importing them loads no torch."""

import re
import warnings

from gaudi_core.common.console import is_main_process, notice

_FOLLOWED = (1, 21)


def set_seed(seed: int) -> None:
    """Seed Python, NumPy and torch, on the host and on the device."""
    import transformers

    transformers.set_seed(seed)


def warn0(msg: str, category: type[Warning] = UserWarning, *, stacklevel: int = 2, state: object = None) -> None:
    """A warning, from the first process alone. The launcher's variables say which that is, so `state` is not read."""
    if is_main_process():
        warnings.warn(msg, category, stacklevel=stacklevel)


def check_optimum_habana_min_version(min_version: str) -> None:
    """Say so if the script is for a later optimum-habana than the one whose interface this is."""
    if tuple(map(int, re.findall(r"\d+", min_version)[:2])) > _FOLLOWED:
        notice(f"The script is for optimum-habana {min_version}, and gaudi_core has the interface of 1.21.")


def adapt_transformers_to_gaudi() -> None:
    """Load the Gaudi bridge where there is one, so that `.to("hpu")` works."""
    from transformers.utils.import_utils import is_torch_hpu_available

    is_torch_hpu_available()
    notice("adapt_transformers_to_gaudi replaces no class. GaudiTrainer fits the stock model that it is given.")
