"""Members of `Runtime` that earlier releases made public, and that are not about the device. Our code uses none."""

from typing import Any

from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.world import World, current_world
from gaudi_core.runtime.zero_library import start_deepspeed


class ReleasedMembers:
    @property
    def world(self) -> World:
        return current_world()

    @property
    def zero(self: Any) -> ZeroConfig | None:
        return ZeroConfig.of(self.args)

    @property
    def shards_weights(self) -> bool:
        return self.zero is not None and self.zero.stage == 3

    @property
    def kernels(self: Any) -> Any:
        return self.record.kernels

    def fall_back(self: Any, wanted: str, used: str, reason: str) -> None:
        self.record.fall_back(wanted, used, reason)

    def join(self: Any, zero: ZeroConfig | None, timeout: int) -> None:
        current_world().join(self.backend, timeout, f"{self.device.type} in {self.precision}")
        if zero is not None:
            zero.attach(self.args)
            start_deepspeed(zero, self.device.type, self.precision)
