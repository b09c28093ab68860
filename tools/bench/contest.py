"""One job's runs. The sides' processes take turns: on a CPU after each update, and elsewhere after each run."""

import csv
import json
import os
import random
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from bench.jobs import Job
from bench.turns import Usage, take_turns
from gaudi_core.common.files import write_table
from gaudi_llm.data.forms import prompt_text

OURS, COMPILED, STOCK, TUNED = "ours", "compiled", "stock", "tuned"
_RATE_SECONDS = 20
_SAMPLING = "train_sampling_strategy"


@dataclass(frozen=True)
class Measurement:
    seconds: float
    other_seconds: float
    """The process's time outside training and evaluation."""
    process_seconds: float
    peak_gb: float
    results: dict[str, Any]
    laps: list[float | None]
    """See `Laps`. Only on a CPU."""


@dataclass(frozen=True)
class Outcome:
    sides: dict[str, list[Measurement]]
    run: dict[str, Any]
    """Our `run.json`."""
    tuning: dict[str, Any]
    """How the tuned peer differs from the stock one. Where it does not, the two share their runs."""
    matrix_rates: list[float]
    """In FLOP/s, after each round."""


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
        self._job, self._device, self._folder = prepared(job, folder), device, folder

    def run(self, precision: str, rounds: int, tries_compile: bool) -> Outcome:
        # The peers get what really runs, so that a fallback to fp32 cannot pass for speed.
        precision = self._ask("-m", "bench.precision", self._device, precision)
        subprocess.run(python(self._script("probe", precision, "")), stdout=2, check=True)
        tuning = json.loads((self._folder / "probe.json").read_text())

        def peer(side: str, options: dict[str, Any]) -> list[str]:
            return self._script("stock", precision, side, json.dumps(options))

        commands = {OURS: self._ours(precision), STOCK: peer(STOCK, {})}
        commands |= {TUNED: peer(TUNED, tuning)} if tuning else {}
        if tries_compile and self._device == "cpu" and self._job.command:
            commands[COMPILED] = [*self._ours(precision, COMPILED), "--torch_compile"]
        for side, changes in self._job.variants.items():
            commands[side] = peer(side, {key: each for key, each in tuning.items() if key != _SAMPLING} | changes)

        sides: dict[str, list[Measurement]] = {}
        rates: list[float] = []
        while (index := len(rates)) < rounds:
            order = [*commands][index % len(commands) :] + [*commands][: index % len(commands)]
            for side, found in self._measure({side: commands[side] for side in order}).items():
                sides.setdefault(side, []).append(found or sys.exit(f"The side {side} failed; see its messages above."))
            rates.append(float(self._ask("-m", "bench.rate", self._device, precision, str(_RATE_SECONDS))))
            if tries_compile:
                tries_compile = False
                plain, compiling = sides.get(TUNED, sides[STOCK])[0], tuning | {"torch_compile": True}
                limit = plain.process_seconds + plain.other_seconds
                compiled = self._measure({TUNED: peer(TUNED, compiling)}, limit)[TUNED]
                if compiled is not None and compiled.seconds < plain.seconds:
                    tuning, commands[TUNED] = compiling, peer(TUNED, compiling)
                    sides, rates = {}, []  # it ran alone, and a ratio needs sides that took turns
        run = json.loads((self._folder / OURS / "run.json").read_text())
        return Outcome({TUNED: sides[STOCK]} | sides, run, tuning, rates)

    def _ask(self, *words: str) -> str:
        return subprocess.check_output(python(list(words)), text=True).split()[-1]

    def _script(self, module: str, precision: str, side: str, *more: str) -> list[str]:
        job = json.dumps(asdict(self._job))
        return ["-m", f"bench.{module}", job, self._device, precision, str(self._folder / side), *more]

    def _ours(self, precision: str, side: str = OURS) -> list[str]:
        if self._job.command is None:
            return self._script("gaudi_trainer", precision, side)
        return our_words(self._job, self._device, precision, self._folder / side)

    def _measure(self, commands: dict[str, list[str]], limit: float | None = None) -> dict[str, Measurement | None]:
        """None for a side that fails, or is stopped after `limit` seconds."""
        if self._device == "cpu":  # an accelerator would work on while its process is stopped
            commands = {
                side: ["-m", "bench.laps", str(self._folder / f"{side}-laps.json"), str(os.getpid()), *words]
                for side, words in commands.items()
            }
        usages = take_turns({side: python(words) for side, words in commands.items()}, limit)
        return {side: usage and self._read(side, usage) for side, usage in usages.items()}

    def _read(self, side: str, usage: Usage) -> Measurement:
        results = json.loads((self._folder / side / "all_results.json").read_text())
        if self._device == "cpu":
            timed = json.loads((self._folder / f"{side}-laps.json").read_text())
            training, peak_gb, laps = (
                results["train_runtime"] - timed["stopped_seconds"],
                usage.resident_gb,
                timed["laps"],
            )
        else:
            training, peak_gb, laps = results["train_runtime"], results["max_memory_allocated (GB)"], []
        print(f"bench: {side} trained for {training:.1f} s", file=sys.stderr, flush=True)
        other = usage.seconds - training - results["eval_runtime"]
        return Measurement(training, other, usage.seconds, peak_gb, results, laps)


def prepared(job: Job, folder: Path) -> Job:
    """With the rows that it takes written to `folder`, if those are not all."""
    job = _cut_rows(job, folder) if job.held_out else job
    return _sample_rows(job, folder) if job.sampled else job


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
