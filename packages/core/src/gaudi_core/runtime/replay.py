"""Whether a forward pass may be captured. A replay skips Python, and so freezes whatever the host decided."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gaudi_core.runtime.generators import host_generators

_READS = ("item", "tolist", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__", "__contains__")
_VALUE_DEPENDENT = ("nonzero", "masked_select", "unique", "unique_consecutive", "bincount")


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if self.obstacle is None and args and isinstance(args[0], Tensor) and not args[0].is_cpu:
            if name in _READS:
                self.obstacle = f"the model reads a value from the device ({name}), which a replay would freeze"
            elif name in _VALUE_DEPENDENT or _selects_by_value(name, args):
                self.obstacle = f"the model has a shape that depends on values ({name})"
        return func(*args, **(kwargs or {}))


def _selects_by_value(name: str, args: tuple[Any, ...]) -> bool:
    if name not in ("__getitem__", "__setitem__"):
        return name == "where" and len(args) == 1
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)


def _generator_states() -> list[object]:
    return [state.tolist() for state in host_generators().values()]


def find_obstacle(module: nn.Module, inputs: Any, watch_generators: bool = True) -> str | None:
    """Run the module once, and say why its replay would be wrong or fail. Loader threads must be idle to watch."""
    before, watch = _generator_states(), _Watch()
    with torch.no_grad(), watch:
        module(inputs)
    if watch_generators and _generator_states() != before:
        return "the model draws random numbers on the host, which a replay would freeze"
    return watch.obstacle
