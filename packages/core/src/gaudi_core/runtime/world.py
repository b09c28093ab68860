"""This process's place among the ranks, and what they tell each other on the host. Importing it loads no torch."""

import atexit
import itertools
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil

from gaudi_core.common.console import say
from gaudi_core.common.errors import UserError, first_line

__all__ = ["World", "current_world"]

Value = TypeVar("Value")

DEFAULT_PORT = 29500
PEER_VARIABLE = "GAUDI_LAUNCH_PEER"
"""A machine of the job that is not the first, if our launcher knows one."""
_VARIABLES = {  # torchrun's name, then DeepSpeed's and Open MPI's
    "rank": ("RANK", "OMPI_COMM_WORLD_RANK"),
    "size": ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "local_rank": ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "local_size": ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}
PLACE_VARIABLES = tuple(name for names in _VARIABLES.values() for name in names)
# At most one. On the device's own group, each exchange would wait for the device and compile new shapes.
_host_groups: list[Any] = []
_stores: list[Any] = []  # at most one
_meetings = itertools.count()
_current: "list[World]" = []  # at most one
_is_alone = ContextVar("is_alone", default=False)


def is_launched() -> bool:
    """Whether a launcher, ours or another, started this process as a rank."""
    return any(os.environ.get(name) for name in _VARIABLES["size"])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", host))


def _choose_gloo_interface() -> None:
    """gloo listens where the machine's name leads, which on Ubuntu is 127.0.1.1, out of the other machines' reach."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or is_loopback(os.environ["MASTER_ADDR"]):
        return
    interfaces = {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and not is_loopback(each.address)
    }
    # On the first machine, MASTER_ADDR is its own name.
    for host in filter(None, map(os.environ.get, ("MASTER_ADDR", PEER_VARIABLE))):
        if name := interfaces.get(_address_towards(host)):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return
    if name := next(iter(interfaces.values()), None):
        os.environ["GLOO_SOCKET_IFNAME"] = name
        guess = f"note: {socket.gethostname()} expects the other machines on {name}. If not, set GLOO_SOCKET_IFNAME."
        say(guess, on_any_rank=os.environ["LOCAL_RANK"] == "0")


def _address_towards(host: str) -> str:
    """The address of this machine that `host` would see, or "". Connecting a datagram socket sends nothing."""
    with suppress(OSError):
        family, kind, _, _, address = min(socket.getaddrinfo(host, DEFAULT_PORT, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return ""


@dataclass(frozen=True)
class World:
    """The process group."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The ranks on this machine."""

    @classmethod
    def from_environment(cls) -> "World":
        found = {}
        for field, names in _VARIABLES.items() if is_launched() else ():
            if name := next((name for name in names if os.environ.get(name)), None):
                if not os.environ[name].isdecimal():
                    raise UserError(f"{name} is {os.environ[name]!r}, which is no count. Unset it.")
                found[field] = int(os.environ[name])
        if found.get("size", 1) > 1 and found.get("rank", found["size"]) >= found["size"]:
            raise UserError("WORLD_SIZE is set, but RANK is missing or too large. Unset it, and give --world_size.")
        return cls(**found)

    @property
    def is_main(self) -> bool:
        """The rank that prints and writes."""
        return self.rank == 0

    def make_current(self) -> None:
        """From here on, a script that changes the launcher's variables does not change its rank."""
        _current[:] = [self]

    def variables(self) -> dict[str, str]:
        return {names[0]: str(getattr(self, field)) for field, names in _VARIABLES.items()}

    def export(self, port: int | None) -> None:
        """Set what the Gaudi bridge, torch and DeepSpeed read. Call it before torch loads."""
        os.environ.update(self.variables())
        if self.size > self.local_size and "OMPI_COMM_WORLD_SIZE" in os.environ and "MASTER_ADDR" not in os.environ:
            raise UserError("The ranks are on several machines. Give mpirun the first one: -x MASTER_ADDR=HOST.")
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(port or (DEFAULT_PORT if self.size > 1 else free_port())))
        if self.size > self.local_size:
            _choose_gloo_interface()
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // self.local_size)))
        if not self.is_main:
            os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

    def join(self, backend: str, timeout: int, device: str) -> None:
        """Meet the other ranks, which must describe their `device` in the same words."""
        if not _host_groups:
            self._connect(backend, timeout)
        if len(kinds := set(self.gather(device))) > 1:
            raise UserError(f"The ranks differ: {' and '.join(sorted(kinds))}. Give --device, and like machines.")

    def _connect(self, backend: str, timeout: int) -> None:
        import torch.distributed as dist
        import torch.distributed.nn  # noqa: F401 - imported later, its default arguments would hold the group for good

        try:
            if not dist.is_initialized():  # a user's script may have done it
                dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
            _host_groups.append(dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)))
        except dist.DistNetworkError as error:
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise UserError(f"The ranks cannot meet at {address}: {first_line(error)}. Try --master_port.") from error
        atexit.register(_leave)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order. All ranks wait here for each other, but not for their devices."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=_host_groups[0])
        return values

    def machine_groups(self) -> tuple[Any, Any]:
        """The device's groups of this machine's ranks, and of those with this local rank. All ranks must call."""
        import torch.distributed as dist

        count = self.local_size
        if self.gather((self.local_rank, count)) != [(rank % count, count) for rank in range(self.size)]:
            raise UserError("Hybrid sharding needs as many processes on each machine. Use --fsdp full_shard.")
        within = [list(range(first, first + count)) for first in range(0, self.size, count)]
        across = [list(range(first, self.size, count)) for first in range(count)]
        return dist.new_subgroups_by_enumeration(within)[0], dist.new_subgroups_by_enumeration(across)[0]

    def barrier(self) -> None:
        self.gather(None)

    def meet(self, timeout: int) -> None:
        """A barrier that also works before `join`, through the store at which the process group will meet."""
        from torch.distributed.rendezvous import rendezvous

        if not _stores:
            _stores.append(next(rendezvous("env://", self.rank, self.size, timeout=timedelta(seconds=timeout)))[0])
        # torchrun's store outlives a restart.
        key = f"gaudi/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_meetings)}"
        if _stores[0].add(key, 1) == self.size:
            _stores[0].set(f"{key}/all", "")
        _stores[0].wait([f"{key}/all"], timedelta(seconds=timeout))

    def start_sum(self, counts: Sequence[int]) -> Callable[[], list[int]]:
        """Sum each count over the ranks, in the background. What it returns waits for the sums, and gives them."""
        if self.size == 1:
            return lambda: list(counts)
        import torch
        import torch.distributed as dist

        totals = torch.tensor(counts, dtype=torch.int64)
        work = dist.all_reduce(totals, group=_host_groups[0], async_op=True)

        def result() -> list[int]:
            work.wait()
            return totals.tolist()

        return result


def _leave() -> None:
    """gloo's threads end with the last reference to their group. One that frees a tensor after this aborts Python."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
    _host_groups.clear()


def current_world() -> World:
    """This process's place, as its launcher gave it."""
    if _is_alone.get():
        return World()
    return _current[0] if _current else World.from_environment()


@contextmanager
def alone() -> Iterator[None]:
    """Within it, this process has no other ranks."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)
