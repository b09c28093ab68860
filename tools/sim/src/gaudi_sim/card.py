"""The functions of `torch.hpu` that describe the card and its memory."""

import enum
import os

import torch

from gaudi_sim import settings
from gaudi_sim.recorder import recorder
from gaudi_sim.storage import Usage

_CARD = settings.card()
_MEMORY = {"gaudi2": 96 << 30, "gaudi3": 128 << 30}[_CARD]
_CARDS_IN_A_SERVER = 8


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDevice{_CARD.capitalize()}"]


def _is_fp16_supported() -> bool:
    return True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def init() -> None:
    """The simulated card is always open."""


def device_count() -> int:
    modules = os.environ.get("HABANA_VISIBLE_MODULES")
    return len(modules.split(",")) if modules else _CARDS_IN_A_SERVER


def current_device() -> int:
    return 0


def set_device(device: object) -> None:
    """On a card this picks the module that the process will open, and does nothing after that."""


def synchronize() -> None:
    recorder.wait("synchronize")


def get_device_name(device: object = None) -> str:
    return _CARD.upper()


def get_device_properties(device: object = None) -> str:
    return f"(name={get_device_name()}, dramSize={_MEMORY}, simulated)"


def get_device_capability(device: object = None) -> str:
    return "simulated"


def enable_dynamic_shape() -> None:
    recorder.has_dynamic_shapes = True


def disable_dynamic_shape() -> None:
    recorder.has_dynamic_shapes = False


def get_dynamic_shape_status() -> bool:
    return recorder.has_dynamic_shapes


def get_arch_list() -> list[str]:
    return [get_device_name()]


def is_autocast_hpu_enabled() -> bool:
    return torch.is_autocast_enabled("hpu")


def setDeterministic(val: bool) -> None:
    torch.use_deterministic_algorithms(val)


def memory_allocated(device: object = None) -> int:
    return Usage.in_use


def max_memory_allocated(device: object = None) -> int:
    return Usage.peak


def reset_peak_memory_stats(device: object = None) -> None:
    Usage.peak = Usage.in_use


def reset_accumulated_memory_stats(device: object = None) -> None:
    Usage.cleared = Usage.allocations, Usage.frees


def memory_reserved(device: object = None) -> int:
    """The pool is the whole card from the start, so this is also its largest size."""
    return _MEMORY


max_memory_reserved = memory_cached = max_memory_cached = memory_reserved
memory_usage = memory_allocated


def mem_get_info(device: object = None) -> tuple[int, int]:
    return _MEMORY - Usage.in_use, _MEMORY


def memory_stats(device: object = None) -> dict[str, int]:
    active = Usage.allocations - Usage.frees
    allocations, frees = Usage.allocations - Usage.cleared[0], Usage.frees - Usage.cleared[1]
    return {
        "Limit": _MEMORY,
        "InUse": Usage.in_use,
        "MaxInUse": Usage.peak,
        "NumAllocs": allocations,
        "NumFrees": frees,
        "ActiveAllocs": active,
        "MaxAllocSize": Usage.largest,
        "TotalSystemAllocs": Usage.allocations,
        "TotalSystemFrees": Usage.frees,
        "TotalActiveAllocs": active,
    }
