"""The host's random generators as tensors. Stock models and collators draw from NumPy's and Python's too."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def host_generators() -> dict[str, Tensor]:
    """The states of torch's, NumPy's and Python's generators, as tensors that a checkpoint can hold."""
    _, keys, *rest = np.random.get_state()
    return {
        "cpu": torch.get_rng_state(),
        "numpy": torch.tensor([*np.asarray(keys).tolist(), *rest], dtype=torch.float64),
        "python": torch.tensor(random.getstate()[1]),
    }


def set_host_generators(states: Mapping[str, Tensor]) -> None:
    torch.set_rng_state(states["cpu"])
    if "numpy" in states:
        *keys, position, has_gaussian, gaussian = states["numpy"].tolist()
        np.random.set_state(("MT19937", np.array(keys, np.uint32), int(position), int(has_gaussian), gaussian))
    if "python" in states:
        random.setstate((random.getstate()[0], tuple(states["python"].tolist()), None))
