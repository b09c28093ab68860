"""Run each job with our code and with its peers in turn, and print the ratios."""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.contest import Contest
from bench.jobs import JOBS, Job
from bench.table import print_table


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="docs/performance.md gives this folder's layout")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--device", choices=("cpu", "cuda", "hpu"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side runs")
    parser.add_argument("--skip_compile", action="store_true", help="try torch.compile neither for us nor for the peer")
    parser.add_argument("--model", help="another model than each job's own")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float, help="another length than each job's own")
    length.add_argument("--steps", type=int, help="the same, in updates")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--output_dir", type=Path, help="keep each side's model and results here")
    return parser


def _as_asked(job: Job, args: argparse.Namespace) -> Job:
    job = replace(job.on(args.data), model=args.model or job.model)
    return replace(job, epochs=args.epochs, steps=-1) if args.epochs else replace(job, steps=args.steps or job.steps)


def main(words: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(words)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    jobs = {name: _as_asked(JOBS[name], args) for name in args.jobs}
    if missing := [path for job in jobs.values() for path in job.data.values() if not Path(path).exists()]:
        parser.error(f"{missing[0]} does not exist. docs/performance.md gives the layout of --data.")
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in jobs.items():
            contest = Contest(job, args.device, Path(args.output_dir or scratch, name))
            print_table(name, job, contest.run(args.precision, args.rounds, tries_compile=not args.skip_compile))


if __name__ == "__main__":
    main()
