"""Devices behind one interface. Importing this package does not import torch; `start_runtime` does."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_core.arguments import DeviceArguments, ModelArguments
from gaudi_core.config import GaudiConfig
from gaudi_core.console import notice
from gaudi_core.environment import bridge_is_installed, configure
from gaudi_core.errors import UserError

if TYPE_CHECKING:
    from gaudi_core.runtime.base import Runtime

_ELSEWHERE = "Add --device cpu or --device cuda to run the same command without one."


def start_runtime(args: DeviceArguments, config: GaudiConfig | None = None) -> "Runtime":
    """Set the process environment, import torch and open the device, in that order."""
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1) > 1:
        raise UserError("A launcher started several ranks, but training runs in one process. Run the command directly.")
    config = config or _load_config(args)
    wanted = args.device if args.device != "auto" else "hpu" if args.use_habana else "cpu" if args.use_cpu else "auto"
    runtime = _open(wanted, args, config)
    runtime.announce()
    return runtime


def _load_config(args: DeviceArguments) -> GaudiConfig:
    if args.gaudi_config_name is None:
        return GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)
    if isinstance(args, ModelArguments):
        return GaudiConfig.from_pretrained(args.gaudi_config_name, cache_dir=args.cache_dir, token=args.token)
    return GaudiConfig.from_pretrained(args.gaudi_config_name)


def _open(wanted: str, args: DeviceArguments, config: GaudiConfig) -> "Runtime":
    if wanted in ("hpu", "auto") and bridge_is_installed():
        configure(config, lazy=args.lazy)
        from gaudi_core.runtime import hpu

        problem = hpu.load_bridge()
        if problem is None:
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
