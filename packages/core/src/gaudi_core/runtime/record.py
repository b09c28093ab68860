"""What ran, as `run.json` tells it."""

from dataclasses import dataclass, field

from gaudi_core.common.console import notice
from gaudi_core.config.fsdp_config import FsdpConfig
from gaudi_core.config.zero_config import ZeroConfig

__all__ = ["RunRecord"]


@dataclass
class RunRecord:
    """The choices that a run has made. Whoever makes one writes it here."""

    kernels: dict[str, str] = field(default_factory=dict)
    """Which form each part has, such as `{"attention": "FusedSDPA"}`."""
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    shapes: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=lambda: {"train": (), "eval": ()})
    late_counts: dict[str, int] = field(default_factory=dict)
    """The part of `Runtime.bridge_counts` that came after warm-up."""
    zero: ZeroConfig | None = None
    """The file that DeepSpeed was started with, if it was."""
    fsdp: FsdpConfig | None = None
    """How FSDP shards the run, if it does."""
    memory: str = ""
    """The estimate, in words."""

    def fall_back(self, wanted: str, used: str, reason: str) -> None:
        """Announce a fallback, once, and keep it."""
        fallback = {"wanted": wanted, "used": used, "reason": reason}
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            notice(f"Using {used} in place of {wanted}: {reason}.")
