"""Choosing and opening the device. Importing this module does not import torch; `start_runtime` does."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import DataArguments, DeviceArguments, ModelArguments, TrainingArguments
from gaudi_core.config.environment import bridge_is_installed, bridge_is_loaded, configure
from gaudi_core.config.fsdp_config import FsdpConfig
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.world import World

if TYPE_CHECKING:
    from gaudi_core.runtime.base import Runtime

__all__ = ["start_runtime"]

_ELSEWHERE = "Add --device cpu or --device cuda to run the same command without one."


def start_runtime(args: DeviceArguments, config: GaudiConfig | None = None) -> "Runtime":
    """Set the process environment, import torch and open the device, in that order."""
    if isinstance(args, DataArguments) and isinstance(args, TrainingArguments) and args.dry_run:
        return start_dry_runtime(args, World(0, args.world_size, 0, args.world_size))
    world, zero, fsdp = World.from_environment(), None, None
    config = config or _load_config(args)
    if isinstance(args, TrainingArguments):
        fsdp = FsdpConfig.read(args, world.size)
        zero = _prepare_ranks(args, world, config)
    elif world.size > 1:
        raise UserError("A launcher started several ranks, but this command runs in one process. Run it directly.")
    world.make_current()
    runtime = _open(args.wanted_device, args, config)
    if fsdp and runtime.mode == "lazy":
        raise UserError(
            "--fsdp does not work in lazy mode, where a Gaudi has no sharded tensors. Remove the flags for lazy mode "
            "and HPU graphs, and unset PT_HPU_LAZY_MODE. Or shard with --deepspeed zero3."
        )
    runtime.record.fsdp = fsdp
    runtime.announce()
    if isinstance(args, TrainingArguments) and (world.size > 1 or zero):
        world.join(runtime.backend, args.ddp_timeout, f"{runtime.device.type} in {runtime.precision}")
    if zero:
        _start_zero(zero, runtime)
    return runtime


def start_dry_runtime(args: TrainingArguments, world: World) -> "Runtime":
    """For one process that plans for all of `world`."""
    from unittest.mock import patch

    World().make_current()
    with patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):  # or importing torch would load the bridge
        import torch  # noqa: F401
    from gaudi_core.runtime.dry import DryRuntime

    return DryRuntime(args, _load_config(args), world)


def find_device(args: TrainingArguments) -> str:
    """The device that `start_runtime` will open, made ready for a script that puts tensors on it before then."""
    wanted = args.wanted_device
    if wanted in ("hpu", "auto") and bridge_is_installed():
        _prepare_import(args)
        from gaudi_core.runtime import hpu

        if hpu.load_bridge() is None:
            return "hpu"
    if wanted in ("hpu", "cpu"):
        return wanted
    import torch

    if not torch.cuda.is_available():
        return "cpu" if wanted == "auto" else wanted
    return f"cuda:{World.from_environment().local_rank}"


def admit_gaudi(args: TrainingArguments) -> None:
    """Load the bridge, if there is one. Autograd counts the devices once, at a process's first backward pass."""
    if bridge_is_installed():
        find_device(args)


def wait_for_ranks(args: TrainingArguments) -> None:
    """A barrier that needs no open device."""
    if (world := World.from_environment()).size > 1:
        _prepare_import(args)
        world.meet(args.ddp_timeout)


def _prepare_import(args: TrainingArguments) -> None:
    """What must be in the environment when torch or the bridge loads."""
    _export(args, World.from_environment())
    if args.wanted_device in ("hpu", "auto") and bridge_is_installed() and not bridge_is_loaded():
        configure(lazy=args.lazy)


def _export(args: TrainingArguments, world: World) -> None:
    if world.size > 1 or args.deepspeed:
        world.export(args.master_port)
    # DeepSpeed would set these only after the bridge has read them.
    for name in ("PT_HPU_LAZY_ACC_PAR_MODE", "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES") if args.deepspeed else ():
        os.environ.setdefault(name, "0")


def _start_zero(zero: ZeroConfig, runtime: "Runtime") -> None:
    from gaudi_core.runtime.zero_library import start_deepspeed

    runtime.record.zero = zero
    start_deepspeed(zero, runtime.device.type, runtime.precision)
    if runtime.replays_training or runtime.replays_inference:
        runtime.replays_training = runtime.replays_inference = False
        runtime.record.fall_back("HPU graphs", "plain lazy mode", "a replay would skip DeepSpeed's hooks")


def _prepare_ranks(args: TrainingArguments, world: World, config: GaudiConfig) -> ZeroConfig | None:
    if args.world_size > 1 and not args.hostfile and args.world_size not in (world.size, world.local_size):
        raise UserError(f"--world_size is {args.world_size}, but a launcher has started {world.size}. Remove the flag.")
    _export(args, world)
    if not args.deepspeed:
        if args.use_deepspeed:
            notice("--use_deepspeed has no effect without --deepspeed, so nothing is sharded.")
        return None
    zero = ZeroConfig.read(args, world.size)
    if zero.get("bf16.enabled") is False:
        config.use_torch_autocast = False
    if config.has_op_lists:
        notice("The Gaudi config's op lists have no effect under DeepSpeed, which casts the weights themselves.")
        config.autocast_bf16_ops = config.autocast_fp32_ops = None
    return zero


def _load_config(args: DeviceArguments) -> GaudiConfig:
    if isinstance(args, ModelArguments):
        return GaudiConfig.from_pretrained(args.gaudi_config_name, cache_dir=args.cache_dir, token=args.token)
    return GaudiConfig.from_pretrained(args.gaudi_config_name)


def _open(wanted: str, args: DeviceArguments, config: GaudiConfig) -> "Runtime":
    if wanted in ("hpu", "auto") and bridge_is_installed():
        configure(config, lazy=args.lazy)
        from gaudi_core.runtime import hpu, hpu_autocast

        problem = hpu.load_bridge()
        if problem is None:
            hpu_autocast.follow_late_lists()
            return hpu.HpuRuntime(args, config)
        if wanted == "hpu":
            raise UserError(f"A Gaudi was asked for, but {problem}. {_ELSEWHERE}")
        notice(f"Intel's Gaudi software is installed, but {problem}. Running without a Gaudi.")
    elif wanted == "hpu":
        raise UserError(
            "--use_habana and --device hpu need a Gaudi, but Intel's Gaudi software (habana_frameworks) is not "
            f"installed in this Python. {_ELSEWHERE}"
        )

    if wanted != "cuda":
        _ask_for_huge_pages()
    import torch

    from gaudi_core.runtime.cpu import CpuRuntime
    from gaudi_core.runtime.cuda import CudaRuntime

    if wanted != "cpu" and torch.cuda.is_available():
        return CudaRuntime(args, config)
    if wanted == "cuda":
        raise UserError(f"--device cuda needs a GPU, but torch {torch.__version__} finds none. Use --device cpu.")
    return CpuRuntime(args, config)


def _ask_for_huge_pages() -> None:
    """A large tensor's memory is new in every step, and paging it in 4 KB at a time is five times slower."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it at its first allocation
