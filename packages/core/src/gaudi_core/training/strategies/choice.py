"""Which strategy a run's flags and ranks ask for."""

from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.strategies.replicated import Replicated

__all__ = ["choose_strategy"]


def choose_strategy(runtime: Runtime) -> Strategy:
    """A new one, which has seen no model yet."""
    if runtime.is_dry:
        return Strategy(runtime)
    if config := runtime.record.zero:
        from gaudi_core.training.strategies.zero import Zero  # DeepSpeed is optional

        return Zero(runtime, config)
    if settings := runtime.record.fsdp:
        from gaudi_core.training.strategies.fsdp import Fsdp  # torch's part takes a second to import

        return Fsdp(runtime, settings)
    return Replicated(runtime) if current_world().size > 1 else Strategy(runtime)
