"""`habana_frameworks.torch.hpu.metrics`. Every time in them is 0, since none is known."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gaudi_sim import settings
from gaudi_sim.ledger import ledger


class MetricNotFound(Exception):
    pass


class Metric:
    def __init__(self, name: str) -> None:
        self._name = name
        self._counted: Counter[str] = Counter()
        self._since: Counter[str] | None = self._now()

    def _now(self) -> Counter[str]:
        if self._name == "cpu_fallback":
            return ledger.fallback_ops.copy()
        return Counter(compiled=ledger.totals["graph"], launched=ledger.totals["launches"])

    def _counts(self) -> Counter[str]:
        return self._counted if self._since is None else self._counted + (self._now() - self._since)

    def start(self) -> None:
        self._counted, self._since = self._counts(), self._now()

    def stop(self) -> None:
        self._counted, self._since = self._counts(), None

    def reset(self) -> None:
        self._counted, self._since = Counter(), None if self._since is None else self._now()

    def stats(self) -> list[tuple[str, Any]]:
        counts = self._counts()
        misses, hits = counts["compiled"], counts["launched"] - counts["compiled"]
        by_name: dict[str, dict[str, Any]] = {
            "graph_compilation": {"TotalNumber": misses, "TotalTime": 0, "AvgTime": 0},
            "cpu_fallback": {"TotalNumber": counts.total(), "FallbackOps": dict(counts)},
            "recipe_cache": {"TotalHit": hits, "TotalMiss": misses, "RecipeHit": {}, "RecipeMiss": {}},
            "memory_defragmentation": {"TotalNumber": 0, "TotalSuccessful": 0, "AvgTime": 0, "MaxTime": 0},
        }
        return list(by_name[self._name].items())


_NAMES = ["graph_compilation", "cpu_fallback", "memory_defragmentation"]
_NAMES += ["recipe_cache"] * settings.is_on("PT_HPU_ENABLE_CACHE_METRICS")
_GLOBAL = {name: Metric(name) for name in _NAMES}


def metric_global(name: str) -> Metric | None:
    return _GLOBAL.get(name)


@contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    if name not in _GLOBAL:
        raise MetricNotFound(f"There is no metric {name!r}")
    metric = Metric(name)
    try:
        yield metric
    finally:
        metric.stop()


def metrics_dump(file_name: str, format: object = "json") -> None:
    content = [{"metric_name": name, **dict(metric.stats())} for name, metric in _GLOBAL.items()]
    Path(file_name).write_text(json.dumps(content, indent=1), encoding="utf-8")
