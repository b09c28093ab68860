"""The runtime of `--dry_run`: it plans for a card and its ranks, and opens neither."""

import copy
from typing import Any

from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.config.fsdp_config import FsdpConfig
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.base import DEFAULT_MAX_SHAPES, Memory, Runtime
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.runtime.world import World

_CARDS = {"gaudi2": ("Gaudi 2", 96), "gaudi3": ("Gaudi 3", 128)}


class DryRuntime(CpuRuntime):
    """Small checks still run on the host. `--device cpu` plans for this machine, unless a card is named."""

    is_dry = True

    def __init__(self, args: Any, config: GaudiConfig, world: World) -> None:
        self.card = args.card or (None if args.wanted_device == "cpu" else "gaudi2")
        self._planned_world = world
        fsdp, zero = FsdpConfig.read(args, world.size), ZeroConfig.read(args, world.size) if args.deepspeed else None
        # Not the CPU's, whose way of keeping memory would make an empty model take room.
        Runtime.__init__(self, _without_kernels(args) if self.card else args, config)
        self.record.fsdp, self.record.zero = fsdp, zero
        if self.card:
            self.max_shapes = self.max_shapes or DEFAULT_MAX_SHAPES
            self.replays_training = bool(args.use_hpu_graphs_for_training)

    @property
    def planned_world(self) -> World:
        return self._planned_world

    @property
    def shares_host_memory(self) -> bool:
        return self.card is None

    def _choose_mode(self) -> str:
        return "eager"

    def device_name(self) -> str:
        return "this CPU" if self.card is None else _CARDS.get(self.card, (f"a card of {self.card}",))[0]

    def has_bf16(self) -> bool:
        return self.card is not None or super().has_bf16()

    def memory(self) -> Memory:
        if self.card is None:
            return super().memory()
        return Memory(0, 0, 2**30 * (_CARDS[self.card][1] if self.card in _CARDS else int(self.card[:-2])))


def _without_kernels(args: DeviceArguments) -> DeviceArguments:
    """The host would say that it lacks them, and the card does not."""
    plain = copy.copy(args)
    plain.use_flash_attention, plain.attn_implementation = False, None
    return plain
