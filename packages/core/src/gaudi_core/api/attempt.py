"""Compiling a script's model as one graph, where it turns out to trace as one."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from gaudi_core.common.errors import first_line
from gaudi_core.runtime.record import RunRecord


class Attempt:
    """Tracing comes before any op runs, so a pass that fails it can still run block by block."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._compiled: Callable[..., Any] | None = None
        self.has_run = False

    @property
    def is_on(self) -> bool:
        return self._compiled is not None

    def begin(self, options: dict[str, Any], compile_apart: Callable[[], None]) -> None:
        """`options` are `torch.compile`'s."""
        backend = torch._dynamo.lookup_backend(options["backend"])

        def static_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            if any(node.meta.get("unbacked_bindings") for node in graph.graph.nodes):
                raise ValueError("a shape or a number in it depends on the values of a tensor")
            return backend(graph, inputs)

        # Such a warning, which GPT-2's loss has, would stop the trace.
        torch._dynamo.config.ignore_logger_methods.add(transformers.logging.warning_once)
        # Not torch.compile, which transformers replaces on a Gaudi with one that takes no backend of ours.
        self._compiled = torch._dynamo.optimize(static_backend, nopython=True, dynamic=options["dynamic"])(_call)
        self._compile_apart = compile_apart

    def run(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.has_run = True
        if self._compiled is not None:
            try:
                return self._compiled(function, arguments, keywords)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                self.give_up(
                    f"torch.compile cannot trace it whole ({first_line(getattr(error, 'inner_exception', error))})"
                )
        return function(*arguments, **keywords)

    def give_up(self, reason: str) -> None:
        self._compiled = None
        self._record.fall_back("one graph for the whole model", "one for each block", reason)
        self._compile_apart()


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)
