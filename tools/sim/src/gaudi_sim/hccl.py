"""The `hccl` backend: gloo, on the host's view of the same bytes."""

import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from gaudi_sim import settings
from gaudi_sim.device import KEY
from gaudi_sim.ledger import ledger
from gaudi_sim.native import native
from gaudi_sim.recorder import recorder
from gaudi_sim.storage import to_host

_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_ gather_ scatter_
reduce_scatter_ _reduce_scatter_base_ alltoall_base_ barrier send recv_"""
_IN_GRAPHS = settings.is_on("PT_HPU_ENABLE_LAZY_COLLECTIVES")
_REDUCTIONS = [getattr(dist.ReduceOp, name).value for name in ("SUM", "MIN", "MAX", "PRODUCT")]
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_library = torch.library.Library("c10d", "IMPL")
# For each hccl group's gloo backend, a group that takes host tensors. The hccl group itself refuses them.
_host_groups: dict[Any, Any] = {}


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    names = {"WORLD_SIZE": "SIZE", "RANK": "RANK", "LOCAL_RANK": "LOCAL_RANK"}
    if None not in (given := (world_size, rank, local_rank)):  # fewer than all three are passed over
        os.environ.update(zip(names, map(str, given), strict=True))
    elif "OMPI_COMM_WORLD_SIZE" in os.environ and "WORLD_SIZE" not in os.environ:
        os.environ.update({name: os.environ[f"OMPI_COMM_WORLD_{suffix}"] for name, suffix in names.items()})
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", "12345")
    world_size, rank, local_rank = map(int, map(os.environ.get, names, ("1", "-1", "-1")))
    if world_size > 1 and local_rank >= 0:
        modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        if local_rank >= len(modules):
            raise AssertionError(f"Local rank {local_rank} has no card: only modules {','.join(modules)} are visible")
        os.environ.setdefault("HLS_MODULE_ID", modules[local_rank])
    ledger.rank = max(rank, 0)
    return world_size, rank, local_rank


def register() -> None:
    initialize_distributed_hpu()
    dist.Backend.register_backend("hccl", _create_backend, devices=["hpu"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _COLLECTIVES.split():
            op = getattr(torch.ops.c10d, name).default
            _library.impl(op, partial(_collective, name, op), KEY)
    vars(dist)["init_process_group"] = _with_fixed_signature(dist.init_process_group)


def _with_fixed_signature(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def init_process_group(backend: str, *args: Any, device_id: torch.device | None = None, **kwargs: Any) -> None:
        """`backend` has no default. `device_id` changes nothing, as a process has one card."""
        original(backend, *args, **kwargs)
        ledger.rank = dist.get_rank()

    return init_process_group


def _create_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    gloo = c10d.ProcessGroupGloo(store, rank, size, timeout)
    group = _host_groups[gloo] = dist.ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return gloo


@native
def _collective(name: str, op: Any, *args: Any) -> Any:
    if recorder.capture is not None and not _IN_GRAPHS:
        raise RuntimeError("collective nonSFG is not supported during hpu graph capturing")
    if not _IN_GRAPHS:
        recorder.flush()
        recorder.launch()
    host_args = [_lower(value, moves="reduce" not in name) for value in args]

    def run() -> Any:
        result = op(*host_args)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        return result

    result = run()
    if recorder.capture is not None:
        recorder.capture.append(run)
    # Finished work whose result is the device's tensors, as DDP and communication hooks expect.
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(args[0] if isinstance(args[0], list) else [args[0]])
    work = c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    return (args[0], work) if isinstance(result, tuple) else work


def _lower(value: Any, moves: bool) -> Any:
    if isinstance(value, list):
        return [_lower(item, moves) for item in value]
    if isinstance(value, Tensor):
        if value.is_cpu:
            raise RuntimeError("hccl needs every tensor on the HPU")
        host = to_host(value)
        return host.view(torch.uint8) if moves and host.dtype in _FP8 else host  # the bridge too sends fp8 as bytes
    if isinstance(value, torch.ScriptObject):
        kind = value._type().name()  # type: ignore[attr-defined]
        if kind == "ProcessGroup":
            return _host_groups[dist.ProcessGroup.unbox(value)._get_backend(torch.device("hpu"))].boxed()
        if kind == "ReduceOp" and value.op() not in _REDUCTIONS:  # type: ignore[attr-defined]
            raise RuntimeError("hccl reduces with SUM, MIN, MAX and PRODUCT only. For AVG, sum and then divide")
    return value
