"""What a run reports when it ends: metric blocks, results files and `run.json`."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gaudi_core.common.console import write
from gaudi_core.common.files import read_json_object, write_json
from gaudi_core.common.versions import package_versions
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world

RUN_FORMAT_VERSION = 1


def print_metrics(split: str, metrics: Mapping[str, float]) -> None:
    shown = {name: format_metric(name, value) for name, value in sorted(metrics.items())}
    name_width, value_width = max(map(len, shown)), max(map(len, shown.values()))
    lines = [f"  {name:<{name_width}} = {value:>{value_width}}" for name, value in shown.items()]
    write("\n".join([f"***** {split} metrics *****", *lines]), sys.stdout)


def format_metric(name: str, value: object) -> str:
    if not isinstance(value, int | float):
        return str(value)
    if name.endswith("_runtime"):
        minutes, centiseconds = divmod(round(value * 100), 6000)
        return f"{minutes // 60}:{minutes % 60:02}:{centiseconds / 100:05.2f}"
    return f"{int(value) >> 30}GF" if name == "total_flos" else str(round(value, 4))


def save_metrics(
    folder: Path, split: str, metrics: Mapping[str, float], combine: Iterable[str] = ("test", "train", "eval")
) -> None:
    """Write `<split>_results.json`. `all_results.json` is rebuilt from `combine`, so no stale key survives in it.

    Of a key that several have, such as `skipped_samples`, the last one's counts.
    """
    write_json(folder / f"{split}_results.json", metrics)
    if paths := [path for name in combine if (path := folder / f"{name}_results.json").exists()]:
        write_json(folder / "all_results.json", {k: v for path in paths for k, v in read_json_object(path).items()})


def describe_run(args: TrainingArguments, runtime: Runtime, package: str) -> dict[str, Any]:
    """The content of `run.json`."""
    record, counts, zero = runtime.record, runtime.bridge_counts(), runtime.record.zero
    return {
        "format_version": RUN_FORMAT_VERSION,
        "arguments": args.to_dict(),
        "given": sorted(args.given_names()),
        "gaudi_config": runtime.config.to_dict(),
        "versions": package_versions(package),
        "device": runtime.device.type,
        "device_name": runtime.device_name(),
        "mode": runtime.mode,
        "precision": runtime.precision,
        "world_size": current_world().size,
        "deepspeed": zero.content if zero else None,
        "fsdp": asdict(record.fsdp) if record.fsdp else None,
        "kernels": record.kernels,
        "fallbacks": record.fallbacks,
        "bridge": counts and counts | record.late_counts,
        "planned_shapes": record.shapes,
    }
