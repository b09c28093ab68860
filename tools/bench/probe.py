"""Trials outside every clock, for the settings that an expert would give the peer."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.jobs import Job
from bench.stock import build_trainer

_CLEAR_WIN = 0.97  # a trial is short, so a near tie stays with the default


def least_seconds(work: Callable[[], torch.Tensor], repeats: int) -> float:
    """The first call warms up and is not timed."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times[1:])


def tuning(trainer: Any, job: Job) -> dict[str, Any]:
    """Only what differs from the defaults."""
    found: dict[str, Any] = {"train_sampling_strategy": "group_by_length"} if job.lengths_vary else {}
    if trainer.args.optim != "adamw_torch_fused" and trainer.args.device.type != "hpu":  # PyTorch has none for it
        found["optim"] = "adamw_torch_fused"
    model, on_cpu = trainer.accelerator.prepare(trainer.model).train(), trainer.args.device.type == "cpu"
    batch = {name: value[:2] if on_cpu else value for name, value in next(iter(trainer.get_train_dataloader())).items()}

    if job.peer == "trl":  # which recomputes every block by default, and takes its loss itself
        found["gradient_checkpointing"] = False
        batch = {name: batch[name] for name in ("input_ids", "attention_mask")} | {"labels": batch["input_ids"]}

    def step() -> torch.Tensor:
        torch.manual_seed(0)  # the same layers are dropped each time
        model(**batch).loss.backward()
        return next(weight.grad for weight in model.parameters() if weight.grad is not None)  # type: ignore[no-any-return]

    default, seconds = model.config._attn_implementation, {}
    for attention in dict.fromkeys([default, "eager"]):
        model.set_attn_implementation(attention)
        seconds[attention] = least_seconds(step, repeats=2 if on_cpu else 10)
    return found | ({"attention": "eager"} if seconds["eager"] < _CLEAR_WIN * seconds[default] else {})


def main(job: Job, device: str, precision: str, folder: Path) -> None:
    found = tuning(build_trainer(job, device, precision, folder, {}), job)
    (folder / "probe.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
