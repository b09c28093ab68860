"""Run the benchmark's jobs on the simulated Gaudi, and compare the matrix FLOPs that ran with the useful ones."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.contest import our_words, prepared, python
from bench.jobs import JOBS, Job

_JOBS = ("classify", "asr", "lora", "vit", "swin")


def count(job: Job, folder: Path, flags: Sequence[str]) -> dict[str, float]:
    """The results of a run in compile mode, with the simulator's `matrix_flops`."""
    job = prepared(job, folder)
    # An evaluation takes one of the planned shapes, so there is one. It comes after the last step, and is not counted.
    words = [*our_words(job, "hpu", "bf16", folder / "out"), "--skip_step_check", "--max_eval_samples=1", *flags]
    distinct = python(["-m", "bench.distinct", str(folder / "ran.json"), *words])
    subprocess.run(
        python(["-m", "gaudi_sim", "--report", str(folder / "sim.json"), "--", *distinct]), stdout=2, check=True
    )
    results, report, ran = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("out/all_results", "sim", "ran")
    )
    return {**results, "matrix_flops": sum(report["work"][index]["matrix_flops"] for index in ran)}


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench.flops", description=__doc__, epilog="Other flags go to the commands.")
    parser.add_argument("--data", type=Path, required=True, help="docs/performance.md gives this folder's layout")
    parser.add_argument("--jobs", nargs="+", choices=_JOBS, default=_JOBS)
    args, flags = parser.parse_known_args(words)
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            found = count(JOBS[name].on(args.data), Path(folder), flags)
        print(
            f"{name}: {found['matrix_flops'] / found['total_flos']:.3f}x the useful FLOPs. Padding is "
            f"{found['train_padding_fraction']:.1%} of the tokens, and "
            f"{found.get('train_attention_padding_fraction', 0):.1%} of attention's scores.",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
