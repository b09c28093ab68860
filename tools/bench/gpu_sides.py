"""What each side of `bench.gpu` does in its process. A run is the job's own steps, and then the steady ones."""

import gc
import importlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from bench.contest import our_words
from bench.jobs import Job
from bench.stock import build_trainer

_PROFILE_AFTER, _PROFILED_STEPS = 10, 5


class Setting(NamedTuple):
    job: Job
    device: str
    precision: str
    steady_steps: int
    folder: Path


class Timing(NamedTuple):
    whole_seconds: float
    step_seconds: float
    reserved_gb: float
    notes: tuple[str, ...] = ()


def serve(work: Callable[..., Any], arguments: tuple[Any, ...], log: Path, pipe: Connection) -> None:
    """Send the parent what `work` returns. Its messages go to `log`."""
    gc.freeze()  # a collection would copy all of the pages that this process shares with its siblings
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    pipe.send(work(*arguments, *[pipe] * (work is compiled)))


def _reserved_gb(device: str) -> float:
    return torch.cuda.max_memory_reserved() / 2**30 if device == "cuda" else 0.0


def _run_ours(setting: Setting, steps: int, *flags: str) -> None:
    job = replace(setting.job, steps=steps)
    sys.argv = [*our_words(job, setting.device, setting.precision, setting.folder), *flags][1:]
    sys.argv.append("--skip_step_check")  # a machine makes it only once
    if code := importlib.import_module(f"gaudi_{job.package}.cli").main():
        sys.exit(code)


def ours(setting: Setting, profile: Path | None, *flags: str) -> Timing:
    job, folder = setting.job, setting.folder
    _run_ours(setting, job.steps + setting.steady_steps, f"--throughput_warmup_steps={job.steps}", *flags)
    results, run = (json.loads((folder / name).read_text()) for name in ("all_results.json", "run.json"))
    step = 1 / results["train_steps_per_second"]
    notes = tuple("used {used} in place of {wanted}: {reason}".format(**each) for each in run["fallbacks"])
    timing = Timing(results["train_runtime"] - step * setting.steady_steps, step, _reserved_gb(setting.device), notes)
    if profile:
        window = f"--profiling_warmup_steps={_PROFILE_AFTER}", f"--profiling_steps={_PROFILED_STEPS}"
        _run_ours(setting, _PROFILE_AFTER + _PROFILED_STEPS, *window, "--profiling_record_shapes=False", *flags)
        trace = next((folder / "profile").glob("*.json")).replace(profile.with_suffix(".json"))
        profile.write_text(_summarize(json.loads(trace.read_text())["traceEvents"], setting.device))
    return timing


def _summarize(events: list[dict[str, Any]], device: str) -> str:
    """Each kernel's time and calls, by update. The device lags the host, so the window may hold other updates."""
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if device == "cuda" else ("cpu_op",)
    micros, calls = Counter[str](), Counter[str]()
    for event in events:
        if event.get("cat") in kinds:
            micros[event["name"]] += event["dur"]
            calls[event["name"]] += 1
    rows = [("all", micros.total(), calls.total()), *((name, each, calls[name]) for name, each in micros.most_common())]
    lines = (f"{each / micros.total():7.1%}{each / 1000:9.2f} ms{count:7} x  {name}\n" for name, each, count in rows)
    return "".join(lines)


class _Clock(transformers.TrainerCallback):
    def __init__(self, setting: Setting, after_whole_run: Callable[[], None]) -> None:
        self._setting, self._after_whole_run = setting, after_whole_run
        self.started = self.whole_seconds = 0.0
        self.ends: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == self._setting.job.steps:
            if self._setting.device == "cuda":
                torch.cuda.synchronize()
            self.whole_seconds = time.perf_counter() - self.started
            self._after_whole_run()
        if state.global_step >= self._setting.job.steps:
            self.ends.append(time.perf_counter())  # the stock loop waits for each step's loss by itself


def stock(setting: Setting, compiles: bool = False, after_whole_run: Callable[[], None] = lambda: None) -> Timing:
    """Its step is the median, so that neither a new shape nor a late compilation counts against it."""
    job = replace(setting.job, steps=setting.job.steps + setting.steady_steps)
    trainer = build_trainer(job, setting.device, setting.precision, setting.folder, {"torch_compile": compiles})
    trainer.add_callback(clock := _Clock(setting, after_whole_run))
    trainer.train()
    step = median(end - start for start, end in pairwise(clock.ends))
    return Timing(clock.whole_seconds, step, _reserved_gb(setting.device))


def compiled(setting: Setting, pipe: Connection) -> Timing:
    """All jobs compile side by side. Each then waits for its turn, to take its steady steps alone."""

    def wait_for_turn() -> None:
        pipe.send(True)
        pipe.recv()

    return stock(setting, True, wait_for_turn)


def describe_machine(device: str, precision: str) -> str:
    """It also reads the device's libraries from the disk, which would otherwise fall to the first side."""
    with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
        hidden = torch.nn.Conv2d(3, 64, 4).to(device)(torch.randn(2, 3, 67, 67, device=device))
        torch.nn.functional.scaled_dot_product_attention(hidden @ hidden, hidden, hidden).sum().backward()
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return f"{name}, {precision}, torch {torch.__version__}, transformers {transformers.__version__}"
