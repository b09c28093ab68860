"""What the trainer asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gaudi_core.arguments import DeviceArguments
from gaudi_core.config import GaudiConfig
from gaudi_core.console import notice, say
from gaudi_core.distributed.world import World
from gaudi_core.distributed.zero_config import ZeroConfig
from gaudi_core.errors import UserError
from gaudi_core.generators import host_generators, set_host_generators
from gaudi_core.recompute import compile_block

__all__ = ["Runtime"]

DEFAULT_MAX_SHAPES = 4

Clipper = Callable[[], Tensor]
"""Clips the gradients for the next `optimizer.step()`. Returns their norm before clipping, on the device."""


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


def gradient_norm(parameters: list[nn.Parameter], foreach: bool) -> Tensor:
    return torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], foreach=foreach)


class Runtime(ABC):
    """One device. The defaults here suit those that run op by op."""

    device: torch.device
    backend: str
    """Of `torch.distributed`."""

    def __init__(self, args: DeviceArguments, config: GaudiConfig) -> None:
        self.args = args
        self.config = config
        self.world = World.from_environment()
        self.zero: ZeroConfig | None = None
        self.kernels: dict[str, str] = {}
        self.fallbacks: list[dict[str, str]] = []
        self.late_counts: dict[str, int] = {}
        """The part of `bridge_counts` that came after warm-up."""
        self.mode = self._choose_mode()
        self.dtype = torch.float32
        if args.fp16:
            self.dtype = torch.float16
        elif args.bf16 or config.use_torch_autocast:
            if self.has_bf16():
                self.dtype = torch.bfloat16
            else:
                self.fall_back("bf16", "fp32", f"this {self.device.type.upper()} has no fast bf16 matrix product")
        compiles = self.mode == "compile" or self.device.type == "hpu"
        self.max_shapes = args.max_shapes or (DEFAULT_MAX_SHAPES if compiles else None)
        """How many shapes batches are padded to, or None where each batch may have its own."""
        if args.sdp_on_bf16:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, for every device

    def _choose_mode(self) -> str:
        return "compile" if self.args.torch_compile else "eager"

    @property
    def precision(self) -> str:
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self.dtype, "fp32")

    @property
    def shards_weights(self) -> bool:
        """If so, every forward pass needs all ranks."""
        return self.zero is not None and self.zero.stage == 3

    def join(self, zero: ZeroConfig | None, timeout: int) -> None:
        """Meet the other ranks."""
        self.world.join(self.backend, timeout)
        if len(set(kinds := self.world.gather(f"{self.device.type} in {self.precision}"))) > 1:
            raise UserError(f"The ranks differ: {' and '.join(sorted(set(kinds)))}. Give --device, and like machines.")
        self.zero = zero
        if zero is not None:
            from gaudi_core.distributed.zero_library import start_deepspeed

            start_deepspeed(self, zero)

    def sum_over_ranks(self, tensor: Tensor) -> None:
        """In place, on the device."""
        if self.world.size > 1:
            self.mark_step()
            torch.distributed.all_reduce(tensor)

    def seed_rank(self, seed: int) -> None:
        """Give each further rank dropout masks of its own."""
        if not self.world.is_main:
            torch.manual_seed((seed + 1_000_003 * self.world.rank) % 2**32)

    def announce(self) -> None:
        if self.dtype == torch.bfloat16 and not self.args.bf16:
            notice("The Gaudi config turns bf16 autocast on, also without --bf16.")
        if self.device.type != "hpu":
            idle = [f"--{entry.name}" for entry in self.args.changed_flags() if entry.info.hpu_only]
            idle += ["the Gaudi config's op lists"] * self.config.has_op_lists
            idle += ["the Gaudi config's use_dynamic_shapes"] * self.config.use_dynamic_shapes
            if idle:
                notice(f"No effect without a Gaudi: {', '.join(idle)}.")
        ranks = f", {self.world.size} processes" * (self.world.size > 1)
        say(f"Device: {self.device_name()}, {self.mode} mode, {self.precision}{ranks}")

    def fall_back(self, wanted: str, used: str, reason: str) -> None:
        """Announce a fallback, and keep it for `run.json`."""
        fallback = {"wanted": wanted, "used": used, "reason": reason}
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            notice(f"Using {used} in place of {wanted}: {reason}.")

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

    def restart_masks(self) -> None:  # noqa: B027
        """Make the dropout masks from here on follow from the generators' states, which a checkpoint holds."""

    def spare_fp32_from_autocast(self) -> None:  # noqa: B027
        """Call before a stock forward pass runs. Its code counts on CUDA's autocast, which narrows products alone."""

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, dtype=self.dtype)

    def linear_dtype(self) -> torch.dtype:
        """In which a linear layer with fp32 weights computes. A custom list of autocast ops may leave it in fp32."""
        probe = self.to_device(torch.ones(1, 1))
        with self.autocast():
            return nn.functional.linear(probe, probe).dtype

    def mark_step(self) -> None:  # noqa: B027 - most devices have nothing to do
        """A step boundary: launch the work queued so far."""

    def to_device(self, value: Any) -> Any:
        """Copy the tensors in nested dicts and lists to the device. Other values stay as they are."""
        if isinstance(value, Tensor):
            return self._copy_to_device(value)
        if isinstance(value, Mapping):
            return {key: self.to_device(item) for key, item in value.items()}
        return [self.to_device(item) for item in value] if isinstance(value, list) else value

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def compile(self, blocks: Iterable[nn.Module]) -> None:
        """In compile mode, compile each block in place."""
        if self.mode != "compile":
            return
        import torch._dynamo

        backend = self._compile_backend()
        if backend not in torch.compiler.list_backends(exclude_tags=()):
            raise UserError(f"torch has no compile backend {backend!r}. Remove --torch_compile_backend.")
        blocks = list(blocks)
        settings = {
            # All blocks share one limit. Each shape compiles for training and evaluation, and stock blocks may differ.
            "cache_size_limit": self.args.cache_size_limit or max(64, 4 * (self.max_shapes or 0), 4 * len(blocks)),
            "allow_unspec_int_on_nn_module": self.args.allow_unspec_int_on_nn_module,
            "inline_inbuilt_nn_modules": self.args.inline_inbuilt_nn_modules,
            # Some stock layers set and reset a variable, which would keep a recomputed block from compiling at all.
            "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        }
        for name, value in settings.items():
            if value is not None and hasattr(torch._dynamo.config, name):
                setattr(torch._dynamo.config, name, value)
            elif getattr(self.args, name, None) is not None:
                notice(f"--{name} has no effect, as torch {torch.__version__} lacks that setting.")
        fuses_attention = "FusedSDPA" in self.kernels.get("attention", "")
        for block in blocks:
            compile_block(block, fuses_attention, backend=backend, dynamic=self.args.compile_dynamic)

    def _compile_backend(self) -> str:
        if self.args.torch_compile_backend == "hpu_backend":
            self.fall_back("hpu_backend", "inductor", "there is no Gaudi in this run")
            return "inductor"
        return self.args.torch_compile_backend or "inductor"

    def for_training(self, module: nn.Module, samples: Iterable[Any], accumulates: bool, recomputes: bool) -> nn.Module:
        """The module to call in training steps. `samples` are its inputs on the host, one of each shape."""
        return module

    def for_inference(self, module: nn.Module, sample: Any) -> nn.Module:
        """The module to call without gradients. Its outputs may be overwritten by the next call."""
        return module

    def begin_micro_batch(self, module: nn.Module, index: int) -> None:  # noqa: B027
        """Called with the module from `for_training` before each batch of an update."""

    def before_backward(self) -> None:  # noqa: B027
        """Called between each forward pass and its backward pass."""

    def create_optimizer(self, groups: list[dict[str, Any]], steps_in_parts: bool = False, **options: Any) -> Optimizer:
        """AdamW. `options` are `lr`, `betas` and `eps`; each group has its `weight_decay`.

        With `steps_in_parts`, an update calls `step` several times, each for some of the weights.
        """
        self.kernels["optimizer"] = "torch.optim.AdamW (fused)"
        return torch.optim.AdamW(groups, fused=True, **options)

    def set_learning_rate(self, optimizer: Optimizer, rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate

    def set_optimizer_step(self, optimizer: Optimizer, step: int) -> None:
        """Restore the count behind AdamW's bias correction."""
        for state in optimizer.state.values():
            state["step"] = torch.tensor(float(step)).to(self.device)

    def create_clipper(self, optimizer: Optimizer, parameters: list[nn.Parameter], max_norm: float) -> Clipper:
        """With an infinite `max_norm` it only measures."""

        def clip() -> Tensor:
            norm = gradient_norm(parameters, foreach=True)
            # Fused AdamW divides by this as it reads each gradient, which saves a pass over all of them.
            optimizer.grad_scale = ((norm + 1e-6) / max_norm).nan_to_num().clamp(min=1.0)  # type: ignore[attr-defined]
            return norm

        return clip

    def discard_gradients(self, parameters: list[nn.Parameter], condition: Tensor) -> None:
        """Zero them if `condition` holds, without reading it."""
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.masked_fill_(condition, 0)

    def clear_gradients(self, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.grad = None

    def bridge_counts(self) -> dict[str, Any] | None:
        """What a Gaudi says that it has compiled and left to the CPU so far. Reading them waits for nothing."""
        return None

    def check_kernels(self) -> dict[str, str | None]:
        """How each of the runtime's own fused kernels differs from its twin, or None where it agrees."""
        return {}

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        # Looked up late: the Gaudi bridge replaces this class when it loads.
        return [getattr(torch.profiler.ProfilerActivity, name) for name in {"CPU", self.device.type.upper()}]
