"""Members of `Runtime` that earlier releases made public, and that are not about the device. Our code uses none."""

from typing import Any

from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.record import RunRecord
from gaudi_core.runtime.world import World, current_world
from gaudi_core.runtime.zero_library import start_deepspeed


class ReleasedMembers:
    record: RunRecord

    @property
    def world(self) -> World:
        return current_world()

    @world.setter
    def world(self, world: World) -> None:
        world.make_current()

    @property
    def zero(self) -> ZeroConfig | None:
        return self.record.zero

    @zero.setter
    def zero(self, zero: ZeroConfig | None) -> None:
        self.record.zero = zero

    @property
    def shards_weights(self) -> bool:
        return self.zero is not None and self.zero.stage == 3

    @property
    def kernels(self) -> dict[str, str]:
        return self.record.kernels

    @kernels.setter
    def kernels(self, kernels: dict[str, str]) -> None:
        self.record.kernels = kernels

    def fall_back(self, wanted: str, used: str, reason: str) -> None:
        self.record.fall_back(wanted, used, reason)

    def join(self: Any, zero: ZeroConfig | None, timeout: int) -> None:
        current_world().join(self.backend, timeout, f"{self.device.type} in {self.precision}")
        if zero is not None:
            self.zero = zero
            start_deepspeed(zero, self.device.type, self.precision)
