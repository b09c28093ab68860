"""What the trainer asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from gaudi_core.common.console import notice, say
from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.config.caches import keep_compiled_code
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.generators import host_generators, set_host_generators
from gaudi_core.runtime.parcel import Parcel, map_tensors, unpack
from gaudi_core.runtime.record import RunRecord
from gaudi_core.runtime.released import ReleasedMembers
from gaudi_core.runtime.world import World, current_world

__all__ = ["Runtime"]

DEFAULT_MAX_SHAPES = 4
WHOLE_MODEL = "one for the whole model"

Function = TypeVar("Function", bound=Callable[..., Any])


class Event(Protocol):
    """A point in the device's queue of work, as in `torch.cuda.Event`."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds until `end_event`."""


class Memory(NamedTuple):
    """Bytes."""

    in_use: int
    peak: int
    total: int


class Runtime(ReleasedMembers, ABC):
    """One device. The defaults here suit those that run op by op."""

    device: torch.device
    backend: str
    """Of `torch.distributed`."""
    replays_training = False
    """Whether the flags ask for captured graphs, and the device has them."""
    replays_inference = False
    is_dry = False
    """If so, nothing runs: no weights are read, and nothing is written."""
    compiles_all = False
    """Whether compile mode takes in the whole step. For Inductor, more than the blocks would take minutes longer."""

    def __init__(self, args: DeviceArguments, config: GaudiConfig) -> None:
        self.args = args
        self.config = config
        self.record = RunRecord()
        self.dtype = torch.float32
        if args.fp16:
            self.dtype = torch.float16
        elif args.bf16 or config.use_torch_autocast:
            if self.has_bf16():
                self.dtype = torch.bfloat16
            else:
                self.record.fall_back(
                    "bf16", "fp32", f"this {self.device.type.upper()} has no fast bf16 matrix product"
                )
        self.set_mode(self._choose_mode())
        if args.sdp_on_bf16:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, for every device

    def set_mode(self, mode: str) -> None:
        """Before a model is placed."""
        self.mode, compiles = mode, mode == "compile" or self.device.type == "hpu"
        self.max_shapes = self.args.max_shapes or (DEFAULT_MAX_SHAPES if compiles else None)
        """How many shapes batches are padded to, or None where each batch may have its own."""
        if mode == "compile" and not self.is_dry:
            keep_compiled_code()

    def _choose_mode(self) -> str:
        return "compile" if self.args.torch_compile else "eager"

    @property
    def precision(self) -> str:
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self.dtype, "fp32")

    @property
    def planned_world(self) -> World:
        return current_world()

    @property
    def shares_host_memory(self) -> bool:
        return self.device.type == "cpu"

    def announce(self) -> None:
        """Say which device and mode run, and which flags they leave idle."""
        if self.dtype == torch.bfloat16 and not self.args.bf16:
            notice("The Gaudi config turns bf16 autocast on, also without --bf16.")
        if self.device.type != "hpu":
            idle = [f"--{entry.name}" for entry in self.args.changed_flags() if entry.info.hpu_only]
            idle += ["the Gaudi config's op lists"] * self.config.has_op_lists
            idle += ["the Gaudi config's use_dynamic_shapes"] * self.config.use_dynamic_shapes
            if idle:
                notice(f"No effect without a Gaudi: {', '.join(idle)}.")
        if self.device.type != "cuda" and getattr(self.args, "cuda_graphs", False):
            notice("No effect without a GPU: --cuda_graphs.")
        size = current_world().size
        ranks = f", {size} processes" * (size > 1)
        say(f"Device: {self.device_name()}, {self.mode} mode, {self.precision}{ranks}")

    @abstractmethod
    def device_name(self) -> str: ...

    @abstractmethod
    def has_bf16(self) -> bool: ...

    @abstractmethod
    def event(self) -> Event:
        """Record an event now, without waiting for the device."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def rng_state(self) -> Tensor: ...

    @abstractmethod
    def set_rng_state(self, state: Tensor) -> None: ...

    @contextmanager
    def keeping_generators(self) -> Iterator[None]:
        """Whatever is drawn within it, the host's and the device's generators end as they began."""
        host_state, device_state = host_generators(), self.rng_state()
        try:
            yield
        finally:
            set_host_generators(host_state)
            self.set_rng_state(device_state)

    def reseed_dropout(self) -> None:
        """Make the dropout masks from here on follow from the generators' states, which a checkpoint holds."""

    def spare_fp32_from_autocast(self) -> None:
        """Call before a stock forward pass runs. Its code counts on CUDA's autocast, which narrows products alone."""

    def autocast(self) -> AbstractContextManager[object]:
        """The context of every forward pass."""
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, dtype=self.dtype)

    def linear_dtype(self) -> torch.dtype:
        """In which a linear layer with fp32 weights computes. A custom list of autocast ops may leave it in fp32."""
        probe = self.to_device(torch.ones(1, 1))
        with self.autocast():
            return nn.functional.linear(probe, probe).dtype

    def mark_step(self) -> None:
        """A step boundary: launch the work queued so far."""

    def to_device(self, value: Any) -> Any:
        """Copy the tensors in nested dicts and lists to the device. Other values stay as they are."""
        return map_tensors(self._copy_to_device, value)

    def send(self, batch: Any) -> Any:
        """`to_device`, with all small tensors in one copy."""
        parcel = Parcel(batch)
        return parcel.opened(self.to_device(parcel.tensors), self._unpack)

    @cached_property
    def _unpack(self) -> Any:
        return self.as_one_launch(unpack)

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def compile_backend(self) -> str:
        """For `torch.compile`."""
        if self.args.torch_compile_backend == "hpu_backend":
            self.record.fall_back("hpu_backend", "inductor", "there is no Gaudi in this run")
            return "inductor"
        return self.args.torch_compile_backend or "inductor"

    def as_one_launch(self, function: Function) -> Function:
        """Compiled, where the whole step is."""
        if not (self.compiles_all and self.mode == "compile"):
            return function
        return cast(
            Function, torch.compile(function, backend=self.compile_backend(), dynamic=self.args.compile_dynamic)
        )

    @property
    def launches_blocks_apart(self) -> bool:
        """If so, a step may leave a block out and need no new graph. Known once the model is placed."""
        return self.mode != "lazy" and not self.replays_training and self.record.kernels.get("graphs") != WHOLE_MODEL

    def for_replay(self, module: nn.Module, graphs: int) -> nn.Module:
        """With `replays_training`: a module that captures its passes for each new shape, and then replays them."""
        raise NotImplementedError

    def for_inference(self, module: nn.Module, sample: Any) -> nn.Module:
        """The module to call without gradients. Its outputs may be overwritten by the next call."""
        return module

    def before_backward(self) -> None:
        """Called between each forward pass and its backward pass."""

    def bridge_counts(self) -> dict[str, Any] | None:
        """What a Gaudi says that it has compiled and left to the CPU so far. Reading them waits for nothing."""
        return None

    def check_kernels(self) -> dict[str, str | None]:
        """How each of the runtime's own fused kernels differs from its twin, or None where it agrees."""
        return {}

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        # Looked up late: the Gaudi bridge replaces this class when it loads.
        return [getattr(torch.profiler.ProfilerActivity, name) for name in {"CPU", self.device.type.upper()}]
