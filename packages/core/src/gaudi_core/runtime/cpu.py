"""The CPU runtime."""

import ctypes
import mmap
import os
import platform
import resource
import sys
import time
from typing import Any

import psutil
import torch
from torch import Tensor

from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.base import Event, Memory, Runtime

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_HUGE_BYTES = 2**31 - 2**26  # below the trim threshold. Only what is used takes memory


class HostEvent:
    """An `Event` for the CPU: a reading of the clock."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        """The CPU has no queue to wait for."""

    def elapsed_time(self, end_event: "HostEvent") -> float:
        return (end_event.seconds - self.seconds) * 1000


class CpuRuntime(Runtime):
    device = torch.device("cpu")
    backend = "gloo"

    def __init__(self, args: DeviceArguments, config: GaudiConfig) -> None:
        super().__init__(args, config)
        _keep_freed_memory()
        # oneDNN keeps a kernel for each shape of a product. Its default of 1,024 fills up when lengths vary.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")

    def device_name(self) -> str:
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"

    def has_bf16(self) -> bool:
        # Emulated bf16 products are 5 to 200 times slower than fp32 ones, and oneDNN offers them on any AVX-512.
        if torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported():
            return False
        return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def event(self) -> Event:
        return HostEvent()

    def memory(self) -> Memory:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        in_use = psutil.Process().memory_info().rss
        return Memory(in_use, max(peak, in_use), psutil.virtual_memory().total)

    def send(self, batch: Any) -> Any:
        return batch

    def rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)


def _keep_freed_memory() -> None:
    """By default glibc returns large blocks to the kernel, so every step would page its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # The heap grows once, as huge pages: a step walks through more memory than the TLB maps in small ones.
        libc.malloc.restype = ctypes.c_void_p
        if start := libc.malloc(_HUGE_BYTES):
            libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), _HUGE_BYTES, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(start))
