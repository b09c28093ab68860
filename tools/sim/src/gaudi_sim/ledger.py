"""The counts of one process, by optimizer step and by source line."""

import linecache
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple, get_args

import torch

Work = Literal[
    "launches", "ops", "matrix_flops", "copies", "blocking_copies", "bytes_to_device", "bytes_copied_on_device"
]
Kind = Literal["graph", "sync", "fallback", "doubt", "missing_mark_step", "compiled_call"] | Work

_NOT_THE_USERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/", "<")


class Site(NamedTuple):
    file: str
    line: int
    cause: str


def here(cause: str) -> Site:
    """The innermost line outside torch and the simulator. Autograd's thread has none, so it takes the main thread's."""
    frame = _users_frame(sys._getframe(1)) or _users_frame(
        sys._current_frames().get(threading.main_thread().ident or 0)
    )
    if (node := torch._C._current_autograd_node()) is not None:
        cause += f" in {node.name()}"
    return Site(frame.f_code.co_filename, frame.f_lineno, cause) if frame else Site("?", 0, cause)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        name = frame.f_code.co_filename
        if name in ("<string>", "<stdin>") or not (name.startswith(_NOT_THE_USERS) or name.endswith("/contextlib.py")):
            return frame
        frame = frame.f_back
    return None


class Ledger:
    def __init__(self) -> None:
        self.totals: Counter[Kind] = Counter()
        self.fallback_ops: Counter[str] = Counter()
        self.rank = 0
        self._open: Counter[tuple[Kind, Site | None]] = Counter()
        self._closed: list[tuple[object, Counter[tuple[Kind, Site | None]]]] = []

    def count(self, kind: Kind, site: Site | None = None, amount: int = 1) -> None:
        self.totals[kind] += amount
        self._open[kind, site] += amount

    def close_step(self, optimizer: object) -> None:
        """`optimizer` is any key that tells one optimizer from another."""
        self._closed.append((optimizer, self._open))
        self._open = Counter()

    def _entries(self) -> list[Counter[tuple[Kind, Site | None]]]:
        """One for each step of the training optimizer, and a last one for what follows.

        That optimizer is the one that stepped last, so a self-check's adds no entry.
        """
        training = self._closed[-1][0] if self._closed else None
        entries: list[Counter[tuple[Kind, Site | None]]] = [Counter()]
        for optimizer, counts in self._closed:
            entries[-1].update(counts)
            if optimizer == training:
                entries.append(Counter())
        entries[-1].update(self._open)
        return entries

    def report(self, mode: str) -> dict[str, Any]:
        entries = self._entries()
        sums: list[Counter[Kind]] = [Counter() for _ in entries]
        sites: dict[Kind, dict[Site, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
        for index, entry in enumerate(entries):
            for (kind, site), count in entry.items():
                sums[index][kind] += count
                if site is not None:
                    sites[kind][site][index > 0] += count
        *steps, after = [{"new_graphs": each["graph"], "host_syncs": each["sync"]} for each in sums]

        def listed(kind: Kind) -> list[dict[str, Any]]:
            return [
                {
                    "where": f"{site.file}:{site.line}",
                    "code": linecache.getline(site.file, site.line).strip(),
                    "cause": site.cause,
                    "count": first + later,
                    "after_first_step": later,
                }
                for site, (first, later) in sites[kind].items()
            ]

        return {
            "mode": mode,
            "rank": self.rank,
            "graphs": self.totals["graph"],
            "host_syncs": self.totals["sync"],
            "cpu_fallbacks": self.totals["fallback"],
            "steps": steps,
            "after_last_step": after,
            "compiled_calls": [each["compiled_call"] for each in sums[:-1]],
            "work": [{kind: each[kind] for kind in get_args(Work)} for each in sums[:-1]],
            "graph_sites": listed("graph"),
            "sync_sites": listed("sync"),
            "fallback_sites": listed("fallback"),
            "missing_mark_steps": listed("missing_mark_step"),
            "doubts": listed("doubt"),
        }


ledger = Ledger()
