"""Loading DeepSpeed for the device in use, and what is asked of it before there is an engine."""

import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, first_line, listing, suggestion
from gaudi_core.config.zero_config import ZERO, ZeroConfig

__all__ = ["hidden_size"]

_SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
_TAKE_NORMS = ("get_grad_norm_direct", "set_norm_for_param_grad_in_gpu", "_constant_buffered_norm2")
_MORE_KEYS = (ZERO, "timers", "tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler", "comms_logger", "aio")


def start_deepspeed(config: ZeroConfig, device: str, precision: str) -> None:
    """Import it, and have it check the file."""
    if importlib.util.find_spec("deepspeed") is None:
        cure = "Intel's fork of it" if device == "hpu" else "it with `pip install deepspeed`"
        raise UserError(f"--deepspeed needs DeepSpeed. Install {cure}.")
    os.environ["DS_ACCELERATOR"] = device
    deterministic = torch.are_deterministic_algorithms_enabled()
    with redirect_stdout(sys.stderr):  # its logger keeps this stream
        import deepspeed
    torch.use_deterministic_algorithms(deterministic)  # its Gaudi support turns them on, which slows kernels
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # about its own calls
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    # A file that asks for timings wants the log.
    deepspeed.utils.logger.setLevel(logging.INFO if config.get("wall_clock_breakdown") else logging.ERROR)
    if device == "cpu":
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks oneDNN, but torch has its own kernels
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # would need a compiler, and one machine
        # Intel's fork sorts gradients by a type name that no tensor on the host has, and so would exchange none.
        deepspeed.runtime.zero.stage_1_and_2.split_half_float_double = _by_dtype
    if device == "hpu":  # or it takes the gradient's norm in fp64, for which a Gaudi calls on the CPU
        deepspeed.get_accelerator().is_fp64_supported = lambda: False
        # It would broadcast each weight viewed as bytes, which the bridge lowers to a reshape. hccl needs no view.
        for module in (deepspeed.runtime.engine, deepspeed.runtime.zero.partition_parameters):
            module.view_as_uint8 = lambda tensor: tensor
    deepspeed.init_distributed(dist_init_required=False)
    check_file(config, precision)
    offloaded = [what for what in ("optimizer", "param") if config.offloads(what)]
    masters = " with an fp32 copy in the optimizer" * (precision != "fp32")
    offload = f", {' and '.join(offloaded)} offload" if offloaded else ""
    say(f"DeepSpeed {deepspeed.__version__}: ZeRO-{config.stage}{offload}, weights in {precision}{masters}")


def _by_dtype(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    dtypes = dict.fromkeys(each.dtype for each in tensors)
    return [[each for each in tensors if each.dtype == dtype] for dtype in dtypes]


def take_norms_in_fp32(optimizer: Any) -> None:
    """For Intel's fork, which does not ask `is_fp64_supported`."""
    for name in _TAKE_NORMS:
        if method := getattr(optimizer, name, None):
            setattr(optimizer, name, partial(_without_fp64, method))


def _without_fp64(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _DoubleIsFloat():
        return method(*args, **kwargs)


class _DoubleIsFloat(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.Tensor.float if func is torch.Tensor.double else func)(*args, **kwargs or {})


def check_file(config: ZeroConfig, precision: str) -> None:
    """Refuse what the installed DeepSpeed would not accept, before a model loads."""
    from deepspeed.runtime import constants
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig, DeepSpeedConfigError
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = getattr(DeepSpeedZeroConfig, "model_fields", None) or DeepSpeedZeroConfig.__fields__
    known = {name for key, field in fields.items() for name in (key, field.alias) if name}
    for key in config.content[ZERO].keys() - known:
        raise UserError(f"{config.name}: DeepSpeed has no key {ZERO}.{key}.{suggestion(key, known) or ' Remove it.'}")
    kind = config.get("optimizer.type")
    if kind is not None and str(kind).lower() not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, str(kind)):
        raise UserError(f"{config.name}: DeepSpeed has no optimizer {kind}. Name another, such as AdamW.")
    try:
        DeepSpeedConfig(config.resolved(precision, hidden_size=1))
        scheduled_rate(config, peak=1.0, warmup_steps=2, total_steps=2**62)
    except (ValueError, TypeError, AssertionError, DeepSpeedConfigError) as error:
        details: Any = getattr(error, "errors", list)()  # pydantic's first line is only a count
        cause = f"{'.'.join(map(str, details[0]['loc']))}: {details[0]['msg']}" if details else first_line(error)
        raise UserError(f"DeepSpeed refuses {config.name}: {cause}") from error
    known = {value for value in vars(constants).values() if isinstance(value, str)} | set(_MORE_KEYS)
    if unknown := sorted(config.content.keys() - known):
        notice(f"{config.name}: DeepSpeed may pass over {listing(unknown)}.{suggestion(unknown[0], known)}")


def scheduled_rate(
    config: ZeroConfig, peak: float, warmup_steps: int, total_steps: int
) -> Callable[[int], float] | None:
    """The file's scheduler, if it has one, as a function of the updates that are done."""
    from deepspeed.runtime import lr_schedules

    if (kind := config.get("scheduler.type")) is None:
        return None
    if kind not in _SCHEDULERS:
        raise ValueError(f"its scheduler {kind} is not one of {', '.join(_SCHEDULERS)}")
    lengths = {"warmup_num_steps": max(warmup_steps, 1), "total_num_steps": total_steps}
    given = config.get("scheduler.params") or {}
    options = {key: lengths[key] if value == "auto" else value for key, value in given.items()}
    holder = torch.optim.AdamW([torch.zeros(1)], lr=peak)
    scheduler: Any = getattr(lr_schedules, kind)(holder, **options)

    def rate(steps_done: int) -> float:
        scheduler.step(max(steps_done - 1, 0))  # DeepSpeed moves it after each update, counting from -1
        return float(holder.param_groups[0]["lr"])

    return rate


def hidden_size(model_config: Any) -> int:
    """The width from which the "auto" bucket sizes of a DeepSpeed file follow."""
    config = model_config.get_text_config() if hasattr(model_config, "get_text_config") else model_config
    return int(getattr(config, "hidden_size", None) or max(getattr(config, "hidden_sizes", [1024])))
