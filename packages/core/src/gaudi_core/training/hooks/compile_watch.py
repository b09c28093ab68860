"""Watching that a run settles: its blocks compile whole, and then the card stops compiling and calling on the CPU."""

from collections import Counter

from gaudi_core.common.console import notice
from gaudi_core.common.errors import listing
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.hooks.base import Hook


class CompileWatch(Hook):
    """A rare shape may first come late, so warm-up is a number of steps that may compile, wherever they lie."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # Two for each shape, as the bridge compiles in the background and its count may lag by a step.
        self._most_steps = 2 * ((runtime.max_shapes or 0) + 1)
        self._steps = self._steps_that_compiled = 0
        self._breaks = self._graph_breaks()

    def before_update(self, step: int) -> None:
        self._before = self._runtime.bridge_counts()

    def after_update(self, step: int) -> None:
        """It comes first of the hooks, since evaluating and saving have a warm-up of their own."""
        before = self._before
        self._steps += 1
        if self._steps == 1:
            for reason in list(self._graph_breaks() - self._breaks)[:1]:
                cause = f"torch.compile cannot trace all of a block ({reason.strip().splitlines()[0]})"
                self._runtime.record.fall_back("one graph for each block", "several, or single ops", cause)
        if before is None or (after := self._runtime.bridge_counts()) is None:
            return
        compiled, fell_back = (after[name] - before[name] for name in ("compilations", "cpu_fallbacks"))
        self._steps_that_compiled += compiled > 0
        if self._is_first_late("compilations", compiled * (self._steps_that_compiled > self._most_steps)):
            notice(
                f"The card still compiles in step {step}, as it has in {self._most_steps} earlier ones. "
                "Some shape or sequence of ops keeps changing, which slows the run."
            )
        if self._is_first_late("cpu_fallbacks", fell_back * (self._steps > 1)):
            ops = listing(sorted(Counter(after["cpu_fallback_ops"]) - Counter(before["cpu_fallback_ops"])))
            notice(f"The card still leaves ops to the CPU in step {step}, and waits for each: {ops}.")

    def _is_first_late(self, name: str, count: int) -> bool:
        late, key = self._runtime.record.late_counts, f"{name}_after_warmup"
        late[key] = late.get(key, 0) + count
        return 0 < count == late[key]

    def _graph_breaks(self) -> Counter[str]:
        if self._runtime.mode != "compile":
            return Counter()
        from torch._dynamo.utils import counters

        return Counter(
            {why: count for why, count in counters["graph_break"].items() if "run_blocks" not in why}
        )  # which is ours
