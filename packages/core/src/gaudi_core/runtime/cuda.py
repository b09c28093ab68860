"""The CUDA runtime."""

import torch
from torch import Tensor

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import DeviceArguments, TrainingArguments
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.base import DEFAULT_MAX_SHAPES, Event, Memory, Runtime
from gaudi_core.runtime.world import World, current_world


class CudaRuntime(Runtime):
    device = torch.device("cuda")
    backend = "nccl"

    def __init__(self, args: DeviceArguments, config: GaudiConfig) -> None:
        world, count = World.from_environment(), torch.cuda.device_count()
        if world.local_size > count:
            raise UserError(f"{world.local_size} processes need a GPU each, and there are {count}. Start fewer.")
        if world.size > 1:
            torch.cuda.set_device(world.local_rank)
        super().__init__(args, config)
        if isinstance(args, TrainingArguments) and args.cuda_graphs:
            if current_world().size > 1 or args.deepspeed:
                self.record.fall_back("CUDA graphs", "ops launched one by one", "they hold no exchange between ranks")
            else:
                self.replays_training, self.max_shapes = True, self.max_shapes or DEFAULT_MAX_SHAPES

    def device_name(self) -> str:
        return torch.cuda.get_device_name()

    def has_bf16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def event(self) -> Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def memory(self) -> Memory:
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.mem_get_info()[1])

    def rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state)

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory would wait for all queued work.
        return tensor.pin_memory().to(self.device, non_blocking=True)
