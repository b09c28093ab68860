"""Count what one update starts on the simulated Gaudi, for narrow models of real depth, beside optimum-habana."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any

from bench import synthetic
from bench.contest import our_words
from bench.jobs import Job

TITLES = {
    "vit": "ViT, 12 layers",
    "swin": "Swin, 12 blocks",
    "classify": "Wav2Vec2 classification, 12 layers",
    "asr": "Wav2Vec2 CTC, 12 layers",
    "lora": "Llama LoRA, 32 layers",
}
_COLUMNS = {
    "Compile mode, launches": ("compile", "launches"),
    "copies": ("compile", "copies"),
    "that block": ("compile", "blocking_copies"),
    "Lazy mode, ops": ("lazy", "ops"),
}
_BATCH_SIZES = {"vit": 4, "swin": 4}
_MODES = ("compile", "lazy")
_STEPS = 12
_SETTLED = slice(2, None)  # the first steps also hold the start-up, and the peer's first log line

Counts = dict[str, float]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench.sim", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--optimum_habana", type=Path, metavar="DIR", help="a folder that holds it and its libraries")
    parser.add_argument("--output_dir", type=Path, default=Path("out-bench-sim"), help="for the reports and logs")
    return parser


def write_job(name: str, folder: Path) -> Job:
    job = synthetic.write_job(name, folder, "narrow")
    if name == "asr":  # the recipe's defaults, since with LayerDrop the peer would compile for each number of layers
        job = replace(job, flags=dict.fromkeys(job.flags, 0.0))
    return replace(job, steps=_STEPS, batch_size=_BATCH_SIZES.get(name, job.batch_size))


def our_command(job: Job, mode: str) -> list[str]:
    """What follows `python`. The step's check is left out, as a machine makes it once."""
    flags = ["--skip_step_check", "--do_eval=False", *["--use_lazy_mode"] * (mode == "lazy")]
    return [*our_words(job, "hpu", "bf16", Path("out")), *flags]


def per_update(report: Mapping[str, Any]) -> Counts:
    steps = report["work"][_SETTLED]
    return {key: mean(step[key] for step in steps) for key in steps[0]}


def count(job: Job, mode: str, peer: Path | None, log: Path) -> Counts | None:
    """Ours, or with a `peer` optimum-habana's. None if it fails."""
    words = ["-m", "bench.sim_peer", json.dumps(asdict(job)), mode] if peer else our_command(job, mode)
    paths = [peer, Path(__file__).parents[1], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    variables = {"PYTHONPATH": os.pathsep.join(str(Path(each).resolve()) for each in paths if each)}
    variables |= {"PT_HPU_LAZY_MODE": str(int(mode == "lazy")), "OMP_NUM_THREADS": "1"}
    report = log.with_suffix(".json").resolve()
    command = [sys.executable, "-m", "gaudi_sim", "--report", str(report), "--", sys.executable, *words]
    with log.open("w") as file, tempfile.TemporaryDirectory() as folder:
        if subprocess.call(command, cwd=folder, env=os.environ | variables, stdout=file, stderr=file):
            print(f"bench: a run failed, see {log}", file=sys.stderr)
            return None
    return per_update(json.loads(report.read_text()))


def main(words: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(words)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    sides = {"ours": None} | ({"optimum-habana": args.optimum_habana} if args.optimum_habana else {})
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {name: write_job(name, Path(scratch, name)) for name in args.jobs}
        runs = {
            (name, mode, side): pool.submit(count, job, mode, peer, args.output_dir / f"{name}-{mode}-{side}.log")
            for name, job in jobs.items()
            for mode in _MODES
            for side, peer in sides.items()
        }
        counts = {key: run.result() for key, run in runs.items()}
    print(f"For one update: {' / '.join(sides)}. These are counts, and no Gaudi times.\n")
    print("", "", *_COLUMNS, "", sep=" | ")
    print("|---" * (len(_COLUMNS) + 1) + "|")
    for name in jobs:
        cells = [
            " / ".join(f"{each[key]:,.0f}" if (each := counts[name, mode, side]) else "failed" for side in sides)
            for mode, key in _COLUMNS.values()
        ]
        print("", TITLES[name], *cells, "", sep=" | ")
    return int(any(each is None for (*_, side), each in counts.items() if side == "ours"))


if __name__ == "__main__":
    sys.exit(main())
