"""One job's runs: each side in a process of its own, in alternating order."""

import csv
import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from bench.jobs import Job
from gaudi_core.common.files import write_table
from gaudi_llm.data.forms import prompt_text

OURS, STOCK, TUNED = "ours", "stock", "tuned"
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    seconds: float
    other_seconds: float
    """The process's time outside training and evaluation."""
    process_seconds: float
    peak_gb: float
    results: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    sides: dict[str, list[Measurement]]
    run: dict[str, Any]
    """Our `run.json`."""
    tuning: dict[str, Any]
    """How the tuned peer differs from the stock one. Where it does not, the two share their runs."""
    matrix_flops: float
    """Per second."""


def python(words: list[str]) -> list[str]:
    return [sys.executable, *words]


def our_words(job: Job, device: str, precision: str, output_dir: Path) -> list[str]:
    """What follows `python` in the job's command."""
    flags = {"model_name_or_path": job.model, "device": device, "bf16": precision == "bf16"}
    flags |= {"output_dir": output_dir} | job.data | job.trainer_flags() | job.flags
    words = ["-m", f"gaudi_{job.package}", str(job.command), "--do_train", "--do_eval", "--overwrite_output_dir"]
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


class Contest:
    def __init__(self, job: Job, device: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if job.held_out:
            job = _cut_rows(job, folder)
        if job.sampled:
            job = _sample_rows(job, folder)
        self._job, self._device, self._folder = job, device, folder

    def run(self, precision: str, rounds: int, tries_compile: bool) -> Outcome:
        commands = {OURS: self._ours(precision)}
        sides = {OURS: [self._measure(OURS, commands[OURS])]}
        run = json.loads((self._folder / OURS / "run.json").read_text())
        precision = run["precision"]  # the peers get what really ran, so that a fallback to fp32 cannot pass for speed
        subprocess.run(python(self._script("probe", precision, "")), stdout=2, check=True)
        probed = json.loads((self._folder / "probe.json").read_text())
        tuning = probed["tuning"]

        commands[STOCK] = self._script("stock", precision, STOCK, "{}")
        commands |= {TUNED: self._script("stock", precision, TUNED, json.dumps(tuning))} if tuning else {}
        sides |= {side: [self._measure(side, words)] for side, words in commands.items() if side != OURS}
        if tries_compile:
            plain, compiling = sides.get(TUNED, sides[STOCK])[0], tuning | {"torch_compile": True}
            words = self._script("stock", precision, TUNED, json.dumps(compiling))
            compiled = self._attempt(TUNED, words, limit=plain.process_seconds + plain.other_seconds)
            if compiled is not None and compiled.seconds < plain.seconds:
                tuning, commands[TUNED], sides[TUNED] = compiling, words, [compiled]
        for side, changes in self._job.variants.items():
            options = {key: each for key, each in tuning.items() if key != "train_sampling_strategy"} | changes
            commands[side] = self._script("stock", precision, side, json.dumps(options))
            sides[side] = [self._measure(side, commands[side])]

        order = list(commands)
        for index in range(1, rounds):
            first = index % len(order)  # so that a drift in the machine's speed favours no side
            for side in order[first:] + order[:first]:
                sides[side].append(self._measure(side, commands[side]))
        return Outcome({TUNED: sides[STOCK]} | sides, run, tuning, probed["matrix_flops"])

    def _script(self, module: str, precision: str, side: str, *more: str) -> list[str]:
        job = json.dumps(asdict(self._job))
        return ["-m", f"bench.{module}", job, self._device, precision, str(self._folder / side), *more]

    def _ours(self, precision: str) -> list[str]:
        if self._job.command is None:
            return self._script("gaudi_trainer", precision, OURS)
        return our_words(self._job, self._device, precision, self._folder / OURS)

    def _measure(self, side: str, words: list[str]) -> Measurement:
        return self._attempt(side, words) or sys.exit(f"python {' '.join(words[:2])} failed; its messages are above.")

    def _attempt(self, side: str, words: list[str], limit: float | None = None) -> Measurement | None:
        """None if the process fails, or is stopped after `limit` seconds."""
        started, to_stderr = time.perf_counter(), [(os.POSIX_SPAWN_DUP2, 2, 1)]
        process = os.posix_spawn(sys.executable, python(words), os.environ, file_actions=to_stderr)
        while not (ended := os.wait4(process, 0 if limit is None else os.WNOHANG))[0]:
            time.sleep(_POLL_SECONDS)
            if limit is not None and time.perf_counter() - started > limit:
                kill_with_children(process)
                limit = None
        seconds, (_, status, usage) = time.perf_counter() - started, ended
        if status:
            return None
        results = json.loads((self._folder / side / "all_results.json").read_text())
        resident_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30
        peak_gb = resident_gb if self._device == "cpu" else results["max_memory_allocated (GB)"]
        training = results["train_runtime"]
        print(f"bench: {side} trained for {training:.1f} s", file=sys.stderr, flush=True)
        return Measurement(training, seconds - training - results["eval_runtime"], seconds, peak_gb, results)


def kill_with_children(pid: int) -> None:
    """A compiler's workers would go on into the next side's time."""
    with suppress(psutil.NoSuchProcess):  # it has just ended by itself
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _as_pairs(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Each row's own answer is chosen over that of the row before it."""
    return [
        {
            "prompt": prompt_text({"form": "alpaca", "prompt": row["instruction"], "input": row.get("input")}) + "\n",
            "chosen": row["output"].strip(),
            "rejected": other["output"].strip(),
        }
        for other, row in pairwise(rows)
        if len({row["output"].strip(), other["output"].strip(), ""}) == 3
    ]


def _cut_rows(job: Job, folder: Path) -> Job:
    """Only the rows that the run gets through. Else length grouping would hand one side the longest."""
    rows = json.loads(Path(job.data["train_file"]).read_text(encoding="utf-8"))
    if job.command == "dpo":
        rows = _as_pairs(rows)
    training = rows[: -job.held_out]
    if 0 < job.steps * job.batch_size < len(training):
        training = random.Random(0).sample(training, job.steps * job.batch_size)
    parts = {"train_file": training, "validation_file": rows[-job.held_out :]}
    for flag, part in parts.items():
        (folder / f"{flag}.json").write_text(json.dumps(part))
    return replace(job, data={flag: str(folder / f"{flag}.json") for flag in parts})


def _sample_rows(job: Job, folder: Path) -> Job:
    source = Path(job.data["train_file"])
    with source.open(encoding="utf-8", newline="") as file:
        rows = [[source.parent.absolute() / row["audio"], row["text"]] for row in csv.DictReader(file)]
    write_table(folder / "train.csv", ["audio", "text"], random.Random(0).sample(rows, min(job.sampled, len(rows))))
    return replace(job, data=job.data | {"train_file": str(folder / "train.csv")})
