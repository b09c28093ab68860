"""Rates from the work that was really timed, without waiting for the device between log lines."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gaudi_core.runtime.base import Event


@dataclass
class Tally:
    """Work done, and the time that it took."""

    work: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    paused_seconds: float = 0.0
    """The part of `seconds` spent logging, evaluating and saving."""


class Stopwatch:
    """Times the steps of this process, so a resumed run is credited with its own steps only."""

    def __init__(self, record_event: Callable[[], Event], warmup_steps: int) -> None:
        self._record_event = record_event
        self._warmup_steps = warmup_steps
        self._last_event = record_event()
        self._unread: list[tuple[Event, Event, bool, bool]] = []
        self.whole = Tally()
        self.warm = Tally()
        """What came after the warm-up steps. Without any, that is everything."""

    @property
    def _is_warm(self) -> bool:
        return self._warmup_steps == 0 or self.whole.work["steps"] > self._warmup_steps

    @property
    def warmup_covers_run(self) -> bool:
        return not self._is_warm

    def count_step(self, samples: int, tokens: int) -> None:
        """Call after a step has been launched."""
        work = Counter(steps=1, samples=samples, tokens=tokens)
        self.whole.work += work
        if self._is_warm:
            self.warm.work += work
        elif self.whole.work["steps"] == self._warmup_steps:
            self._lap(paused=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time that is not spent on steps. Entering waits for the device and brings the tallies up to date."""
        self.read()
        yield
        self._lap(paused=True)

    def read(self) -> None:
        self._lap(paused=False)
        self._last_event.synchronize()
        for start, end, paused, warm in self._unread:
            seconds = start.elapsed_time(end) / 1000
            for tally in (self.whole, self.warm) if warm else (self.whole,):
                tally.seconds += seconds
                tally.paused_seconds += seconds * paused
        self._unread.clear()

    def _lap(self, paused: bool) -> None:
        event = self._record_event()
        self._unread.append((self._last_event, event, paused, self._is_warm))
        self._last_event = event

    def metrics(self, prefix: str, *, without_pauses: bool = False, tokens: bool = False) -> dict[str, float]:
        """Stop the clock. When warm-up covers the run, the rates are those of the whole run."""
        self.read()
        timed = self.warm if self._is_warm else self.whole
        seconds = timed.seconds - (timed.paused_seconds if without_pauses else 0)
        metrics = {f"{prefix}_runtime": round(self.whole.seconds, 4)}
        for unit in ("samples", "steps", "tokens") if tokens else ("samples", "steps"):
            metrics[f"{prefix}_{unit}_per_second"] = round(timed.work[unit] / seconds, 3) if seconds > 0 else 0.0
        return metrics
