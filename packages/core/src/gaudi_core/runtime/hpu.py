"""The Gaudi runtime: lazy mode with or without HPU graphs, eager mode, and compile mode."""

import importlib
from typing import Any, cast

import torch
from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.common.errors import first_line
from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.config.environment import is_lazy
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.base import Event, Memory, Runtime
from gaudi_core.runtime.hpu_autocast import spare_fp32
from gaudi_core.runtime.hpu_kernels import (
    check_fused_adamw,
    check_fused_clipping,
)
from gaudi_core.runtime.replay import find_obstacle
from gaudi_core.runtime.world import is_launched


def _bridge(module: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{module}")


def load_bridge() -> str | None:
    """Load the bridge and open a card. Returns what stands in the way, if anything does."""
    try:
        _bridge("core")
        if not _bridge("hpu").is_available():
            return "no card was found (hl-smi lists the cards)"
        if is_launched():
            _bridge("distributed.hccl").initialize_distributed_hpu()  # picks this rank's card
        _bridge("hpu").init()
    except (ImportError, AssertionError, RuntimeError, OSError) as error:
        return f"the bridge could not start ({first_line(error)})"
    return None


class HpuRuntime(Runtime):
    backend = "hccl"
    compiles_all = True

    def __init__(self, args: DeviceArguments, config: GaudiConfig) -> None:
        self.device = torch.device("hpu")  # never with an index: a process sees one card
        self._hpu = _bridge("hpu")
        self._core = _bridge("core")
        super().__init__(args, config)
        if self.mode == "lazy":
            self.replays_training = bool(args.use_hpu_graphs_for_training)
            self.replays_inference = bool(args.use_hpu_graphs_for_inference)
            (self._hpu.enable_dynamic_shape if config.use_dynamic_shapes else self._hpu.disable_dynamic_shape)()
        if args.lazy not in (None, self.mode == "lazy"):
            wanted = "lazy mode" if args.lazy else "eager or compile mode"
            self.record.fall_back(wanted, f"{self.mode} mode", "the bridge was loaded before the arguments were known")

    def _choose_mode(self) -> str:
        if is_lazy():
            return "lazy"
        asked = self.args.torch_compile
        return "compile" if asked or (asked is None and self.args.use_lazy_mode is not False) else "eager"

    def announce(self) -> None:
        args = self.args
        if self.mode != "lazy" and (args.pipelining_fwd_bwd or self.config.use_dynamic_shapes):
            notice("--pipelining_fwd_bwd and use_dynamic_shapes have no effect outside lazy mode.")
        if self.mode != "compile" and args.use_regional_compilation is not None:
            notice("--use_regional_compilation has no effect outside compile mode.")
        if self.mode == "compile" and args.compile_dynamic:
            notice("With --compile_dynamic, a Gaudi cuts its graphs at each FusedSDPA. Planned shapes do not need it.")
        if (args.max_hpu_graphs or args.disable_tensor_cache_hpu_graphs) and not args.use_hpu_graphs_for_inference:
            notice("--max_hpu_graphs and --disable_tensor_cache_hpu_graphs need --use_hpu_graphs_for_inference.")
        super().announce()

    def device_name(self) -> str:
        return str(self._hpu.get_device_name())

    def has_bf16(self) -> bool:
        return True

    def event(self) -> Event:
        self.mark_step()  # an event follows only the work that has been launched
        event = self._hpu.Event(enable_timing=True)
        event.record()
        return cast(Event, event)

    def memory(self) -> Memory:
        stats = self._hpu.memory_stats()
        return Memory(stats["InUse"], stats["MaxInUse"], stats["Limit"])

    def rng_state(self) -> Tensor:
        return cast(Tensor, self._hpu.random.get_rng_state())

    def set_rng_state(self, state: Tensor) -> None:
        self._hpu.random.set_rng_state(state)

    def reseed_dropout(self) -> None:
        # A compiled graph has a seed of its own. After manual_seed it draws a new one from the CPU's generator.
        if self.mode == "compile":
            with self.keeping_generators():
                torch.manual_seed(0)

    def spare_fp32_from_autocast(self) -> None:
        if self.dtype != torch.float32:
            spare_fp32()

    def mark_step(self) -> None:
        if self.mode == "lazy":
            self._core.mark_step()

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        # Not pinned: the bridge stages the bytes itself, and for a pinned tensor it first waits for its queued ops.
        return tensor.to(self.device, non_blocking=True)

    def compile_backend(self) -> str:
        if self.args.torch_compile_backend not in (None, "hpu_backend"):
            self.record.fall_back(str(self.args.torch_compile_backend), "hpu_backend", "a Gaudi has no other backend")
        return "hpu_backend"

    def for_replay(self, module: nn.Module, graphs: int) -> nn.Module:
        cacher = self._hpu.ModuleCacher(max_graphs=max(10, graphs))
        return cast(nn.Module, cacher(module, allow_unused_input=True))

    def for_inference(self, module: nn.Module, sample: Any) -> nn.Module:
        if not self.replays_inference:
            return module
        if obstacle := find_obstacle(module, self.to_device(sample), watch_generators=False):
            self.record.fall_back("HPU graphs for inference", "plain lazy mode", obstacle)
            return module
        self.record.kernels["inference"] = "HPU graphs"
        graphed = self._hpu.wrap_in_hpu_graph(
            module, disable_tensor_cache=self.args.disable_tensor_cache_hpu_graphs, max_graphs=self.args.max_hpu_graphs
        )
        return cast(nn.Module, graphed)

    def before_backward(self) -> None:
        if self.args.pipelining_fwd_bwd:
            self.mark_step()

    def bridge_counts(self) -> dict[str, Any] | None:
        graphs, fallbacks = map(_bridge("hpu.metrics").metric_global, ("graph_compilation", "cpu_fallback"))
        if graphs is None or fallbacks is None:
            return None
        on_cpu = dict(fallbacks.stats())
        return {
            "compilations": dict(graphs.stats())["TotalNumber"],
            "cpu_fallbacks": on_cpu["TotalNumber"],
            "cpu_fallback_ops": dict(on_cpu["FallbackOps"]),
        }

    def check_kernels(self) -> dict[str, str | None]:
        return {"FusedAdamW": check_fused_adamw(self.device), "FusedClipNorm": check_fused_clipping(self.device)}
