"""Choosing among the processes' reports, and putting one in words."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_MOST_LINES = 8


def choose_report(folder: Path, card: str) -> dict[str, Any]:
    """That of the lowest rank that trained. A launcher may load the bridge too, and then has no steps."""
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    nothing: dict[str, Any] = {"mode": None, "rank": 0, "steps": [], "graphs": 0}
    chosen = min(reports, key=lambda each: (not each["steps"], each["rank"], -each["graphs"]), default=nothing)
    return {"format_version": FORMAT_VERSION, "card": card, **chosen}


def summarize(report: dict[str, Any]) -> str:
    if report["mode"] is None:
        return "gaudi-sim: nothing to report. No process loaded habana_frameworks and reached its exit."
    steps, after = report["steps"], report["after_last_step"]
    lines = [
        f"gaudi-sim: {report['card']}, {report['mode']} mode, {len(steps)} optimizer steps (counts, not Gaudi times)"
    ]
    for title, key, total in (("Graphs compiled", "new_graphs", "graphs"), ("Host syncs", "host_syncs", "host_syncs")):
        numbers = [number for number, step in enumerate(steps, 1) if step[key]]
        places = [f"{report[total] - after[key]} in step{'s' * (len(numbers) > 1)} {_ranges(numbers)}"] * bool(numbers)
        places += [f"{after[key]} after the last step"] * bool(steps and after[key])
        lines.append(f"  {title}: {report[total]}" + (f" ({'; '.join(places)})" if places else ""))
    scope = "after the first step" if steps else "in all"
    for title, key in (
        (f"New graphs {scope}, by the first op that differed", "graph_sites"),
        (f"Host syncs {scope}", "sync_sites"),
        ("CPU fallbacks", "fallback_sites"),
        ("Missing mark_step", "missing_mark_steps"),
        ("Doubts, where a card may fail or give another result", "doubts"),
    ):
        count = "after_first_step" if steps and key in ("graph_sites", "sync_sites") else "count"
        sites = sorted((site for site in report[key] if site[count]), key=lambda site: -site[count])
        lines += [f"  {title}:"] * bool(sites)
        for site in sites[:_MOST_LINES]:
            lines += [f"  {site[count]:>6}  {site['where']}  ({site['cause']})", f"          {site['code']}"]
        lines += [f"          and {len(sites) - _MOST_LINES} more lines; --report lists all"] * (
            len(sites) > _MOST_LINES
        )
    return "\n".join(lines)


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(shown[:12] + ["..."] * (len(shown) > 12))
