"""Loading the simulated bridge: the device, the modules of `habana_frameworks.torch`, and the report at exit."""

import atexit
import json
import os
import sys
import traceback
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gaudi_sim import autocast, card, device, graphs, hccl, metrics, patches, rng, streams, training_graphs
from gaudi_sim.kernels import attention, ctc, fp8, normalization, optimizers, rotary
from gaudi_sim.ledger import ledger
from gaudi_sim.recorder import recorder
from gaudi_sim.settings import REPORTS_VARIABLE

_ROOT = "habana_frameworks.torch"


def _take(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _api() -> dict[str, dict[str, Any]]:
    """Each module with all that it offers, parents first. Anything else raises."""
    seeding = _take(rng, "manual_seed initial_seed get_rng_state set_rng_state get_rng_state_all set_rng_state_all")
    seeding["manual_seed_all"] = rng.manual_seed
    graphing = _take(graphs, "HPUGraph graph wrap_in_hpu_graph wrap_in_hpu_graph_func")
    graphing |= _take(training_graphs, "make_graphed_callables ModuleCacher")
    memory = _take(
        card,
        "memory_allocated max_memory_allocated reset_peak_memory_stats reset_accumulated_memory_stats memory_reserved "
        "max_memory_reserved memory_cached max_memory_cached mem_get_info memory_stats",
    )
    hpu = _take(
        card,
        "is_available device_count init is_initialized current_device set_device synchronize is_bf16_supported "
        "get_device_name get_device_properties get_device_capability enable_dynamic_shape disable_dynamic_shape "
        "get_dynamic_shape_status get_arch_list is_autocast_hpu_enabled setDeterministic memory_usage",
    )
    hpu |= _take(streams, "Event Stream stream set_stream current_stream default_stream")
    hpu |= _take(attention, "sdp_kernel enable_recompute_sdp recompute_sdp_enabled")
    # torch asks every device module for these.
    hpu |= {
        "device": nullcontext,
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
    }
    counting = _take(metrics, "metric_global metric_localcontext metrics_dump MetricNotFound")
    mode = {"is_lazy": lambda: recorder.is_lazy}
    return {
        "core": {"mark_step": recorder.mark_step} | mode,
        "core.step_closure": {"mark_step": recorder.mark_step},
        "hpu": hpu | memory | seeding | graphing | counting | mode,
        "hpu.graphs": graphing,
        "hpu.memory": memory,
        "hpu.metrics": counting,
        "hpu.random": seeding,
        "utils": {},
        "utils.internal": mode,
        "utils.experimental": _take(card, "_get_device_type _is_fp16_supported synDeviceType"),
        "distributed": {},
        "distributed.hccl": _take(hccl, "initialize_distributed_hpu"),
        "hpex": {},
        "hpex.kernels": _take(attention, "FusedSDPA")
        | _take(ctc, "CTCLoss")
        | _take(rotary, "RotaryPosEmbeddingHelperV1 RotaryPosEmbeddingHelperV2 RotaryPosEmbeddingHelperV3"),
        "hpex.normalization": _take(normalization, "FusedRMSNorm") | _take(optimizers, "FusedClipNorm"),
        "hpex.optimizers": _take(optimizers, "FusedAdamW"),
    }


def load() -> None:
    for path, members in _api().items():
        _add_module(f"{_ROOT}.{path}", members)
    hpu = vars(sys.modules[f"{_ROOT}.core"])["hpu"] = sys.modules[f"{_ROOT}.hpu"]
    device.register(hpu)
    autocast.register()
    fp8.register()
    hccl.register()
    patches.apply()
    _StepCounter()
    atexit.register(_write_report, os.getpid())


def _add_module(name: str, members: dict[str, Any]) -> None:
    def missing(attribute: str) -> NoReturn:
        raise AttributeError(f"module {name!r} has no attribute {attribute!r} in the simulated bridge")

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __getattr__=missing, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, module)


class _StepCounter:
    """Closes a step in the ledger when an optimizer's outermost `step()` returns."""

    def __init__(self) -> None:
        self._outermost: FrameType | None = None  # a frame and not a depth, since a step may raise
        self._steps = 0
        self._first_weights: dict[int, object] = {}
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if all(frame is not self._outermost for frame, _ in traceback.walk_stack(sys._getframe(1))):
            self._outermost = sys._getframe(1)
            self._steps += 1
            recorder.optimizer_step = self._steps

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if sys._getframe(1) is self._outermost:
            self._outermost = recorder.optimizer_step = None
            # By its first weight, so that a new optimizer for the same model goes on counting.
            first = next(weight for group in optimizer.param_groups for weight in group["params"])
            self._first_weights[id(first)] = first  # held, so that the id is not reused
            ledger.close_step(id(first))


def _write_report(loading_process: int) -> None:
    folder = os.environ.get(REPORTS_VARIABLE)
    if folder and Path(folder).is_dir() and os.getpid() == loading_process:
        mode = "lazy" if recorder.is_lazy else "compile" if ledger.totals["compiled_call"] else "eager"
        report = ledger.report(mode) | {"dynamic_shapes": recorder.has_dynamic_shapes}
        partial = Path(folder, f"{os.getpid()}.partial")
        partial.write_text(json.dumps(report), encoding="utf-8")
        partial.rename(partial.with_suffix(".json"))
