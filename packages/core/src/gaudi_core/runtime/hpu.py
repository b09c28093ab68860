"""The Gaudi runtime: lazy mode with or without HPU graphs, eager mode, and compile mode."""

import importlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gaudi_core.arguments import DeviceArguments
from gaudi_core.config import GaudiConfig
from gaudi_core.console import notice
from gaudi_core.distributed.world import is_launched
from gaudi_core.distributed.zero_config import ZeroConfig
from gaudi_core.environment import is_lazy
from gaudi_core.errors import first_line
from gaudi_core.runtime.base import Clipper, Event, Memory, Runtime, gradient_norm
from gaudi_core.runtime.hpu_autocast import spare_fp32
from gaudi_core.runtime.hpu_kernels import (
    check_fused_adamw,
    check_fused_clipping,
    fused_adamw,
    fused_clipper,
    set_fused_step,
)
from gaudi_core.runtime.replay import find_obstacle
from gaudi_core.selfcheck import accept

_RECOMPUTE_OBSTACLE = "with gradient checkpointing, a replay would recompute each block with other dropout masks"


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

    def __init__(self, args: DeviceArguments, config: GaudiConfig) -> None:
        self.device = torch.device("hpu")  # never with an index: a process sees one card
        self._hpu = _bridge("hpu")
        self._core = _bridge("core")
        self._fuses_adam = False
        super().__init__(args, config)
        if self.mode == "lazy":
            (self._hpu.enable_dynamic_shape if config.use_dynamic_shapes else self._hpu.disable_dynamic_shape)()
        if args.lazy not in (None, self.mode == "lazy"):
            wanted = "lazy mode" if args.lazy else "eager or compile mode"
            self.fall_back(wanted, f"{self.mode} mode", "the bridge was loaded before the arguments were known")

    def _choose_mode(self) -> str:
        if is_lazy():
            return "lazy"
        asked = self.args.torch_compile
        return "compile" if asked or (asked is None and self.args.use_lazy_mode is not False) else "eager"

    def announce(self) -> None:
        args = self.args
        if self.mode != "lazy" and (args.pipelining_fwd_bwd or self.config.use_dynamic_shapes):
            notice("--pipelining_fwd_bwd and use_dynamic_shapes have no effect outside lazy mode.")
        if (args.max_hpu_graphs or args.disable_tensor_cache_hpu_graphs) and not args.use_hpu_graphs_for_inference:
            notice("--max_hpu_graphs and --disable_tensor_cache_hpu_graphs need --use_hpu_graphs_for_inference.")
        super().announce()

    def join(self, zero: ZeroConfig | None, timeout: int) -> None:
        super().join(zero, timeout)
        if zero and (self.args.use_hpu_graphs_for_training or self.args.use_hpu_graphs_for_inference):
            self.fall_back("HPU graphs", "plain lazy mode", "a replay would skip DeepSpeed's hooks")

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

    def restart_masks(self) -> None:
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
        return tensor.to(self.device, non_blocking=self.args.non_blocking_data_copy)

    def _compile_backend(self) -> str:
        if self.args.torch_compile_backend not in (None, "hpu_backend"):
            self.fall_back(str(self.args.torch_compile_backend), "hpu_backend", "a Gaudi has no other backend")
        return "hpu_backend"

    def for_training(self, module: nn.Module, samples: Iterable[Any], accumulates: bool, recomputes: bool) -> nn.Module:
        if self.mode != "lazy" or not self.args.use_hpu_graphs_for_training:
            return module
        with self._leaving_no_trace(module):
            batches = list(samples)
            obstacle = _RECOMPUTE_OBSTACLE if recomputes else find_obstacle(module, self.to_device(batches[0]))
            if obstacle is not None:
                self.fall_back("HPU graphs for training", "plain lazy mode", obstacle)
                return module
            # Under accumulation the first batch of an update has a graph of its own, so a shape takes two.
            cacher = self._hpu.ModuleCacher(max_graphs=max(10, 2 * len(batches)))
            graphed = cacher(module, allow_unused_input=True, have_grad_accumulation=accumulates)
            # A capture waits for the device, so all are made now and none in the middle of the run.
            for inputs, index in product(batches, range(2 if accumulates else 1)):
                self.begin_micro_batch(graphed, index)
                graphed(self.to_device(inputs))
        self.kernels["training"] = "HPU graphs"
        return cast(nn.Module, graphed)

    @contextmanager
    def _leaving_no_trace(self, module: nn.Module) -> Iterator[None]:
        """Trial forward passes must not advance a generator or a batch norm's statistics."""
        with self.keeping_generators():
            buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
            self.mark_step()
            yield
            for buffer, before in buffers:
                buffer.copy_(before)
            self.mark_step()

    def for_inference(self, module: nn.Module, sample: Any) -> nn.Module:
        if self.mode != "lazy" or not self.args.use_hpu_graphs_for_inference or self.zero:
            return module
        if obstacle := find_obstacle(module, self.to_device(sample), watch_generators=False):
            self.fall_back("HPU graphs for inference", "plain lazy mode", obstacle)
            return module
        self.kernels["inference"] = "HPU graphs"
        graphed = self._hpu.wrap_in_hpu_graph(
            module, disable_tensor_cache=self.args.disable_tensor_cache_hpu_graphs, max_graphs=self.args.max_hpu_graphs
        )
        return cast(nn.Module, graphed)

    def begin_micro_batch(self, module: nn.Module, index: int) -> None:
        if set_iteration_count := getattr(module, "set_iteration_count", None):
            set_iteration_count(index)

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

    def create_optimizer(self, groups: list[dict[str, Any]], steps_in_parts: bool = False, **options: Any) -> Optimizer:
        if self.config.use_fused_adam and steps_in_parts:
            self.fall_back("FusedAdamW", "torch.optim.AdamW", "it would count each of ZeRO-3's parts as a step")
        elif self.config.use_fused_adam:
            mismatch = check_fused_adamw(self.device)
            self._fuses_adam = accept(self, "FusedAdamW", mismatch, fallback="torch.optim.AdamW")
        if self._fuses_adam:
            self.kernels["optimizer"] = "FusedAdamW"
            return fused_adamw(groups, **options)
        self.kernels["optimizer"] = "torch.optim.AdamW"
        # With its rate and step count on the device, no changing Python number is baked into the graph.
        options["lr"] = self.to_device(torch.tensor(options["lr"]))
        return torch.optim.AdamW(groups, capturable=True, foreach=False, **options)

    def set_learning_rate(self, optimizer: Optimizer, rate: float) -> None:
        value = rate if self._fuses_adam else self.to_device(torch.tensor(rate))
        for group in optimizer.param_groups:
            group["lr"] = value

    def set_optimizer_step(self, optimizer: Optimizer, step: int) -> None:
        (set_fused_step if self._fuses_adam else super().set_optimizer_step)(optimizer, step)

    def create_clipper(self, optimizer: Optimizer, parameters: list[nn.Parameter], max_norm: float) -> Clipper:
        if math.isinf(max_norm):
            return partial(gradient_norm, parameters, foreach=False)
        if self.config.use_fused_clip_norm:
            mismatch = check_fused_clipping(self.device)
            if accept(self, "FusedClipNorm", mismatch, fallback="PyTorch's clipping"):
                self.kernels["clipping"] = "FusedClipNorm"
                return fused_clipper(parameters, max_norm)
        return partial(torch.nn.utils.clip_grad_norm_, parameters, max_norm, foreach=False)

    def clear_gradients(self, parameters: list[nn.Parameter]) -> None:
        # Gradients that always exist give every batch of every update the same graph, and HPU graphs need them.
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad.zero_()
