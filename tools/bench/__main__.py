"""Run each job with our recipe and then with the stock `Trainer`, and print the ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench.jobs import JOBS, RANDOM_SWIN, Job


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gb: float
    quality: float


def measure(job: Job, arguments: list[str], device: str, output_dir: Path) -> Measurement:
    """Run Python in a process of its own, so that its peak memory is its alone."""
    to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    process = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ, file_actions=to_stderr)
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit(f"python {' '.join(arguments[:2])} failed; its messages are above.")
    results = json.loads((output_dir / "all_results.json").read_text())
    resident_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30
    peak_gb = resident_gb if device == "cpu" else results["max_memory_allocated (GB)"]
    return Measurement(results["train_runtime"], peak_gb, results[job.quality])


def our_arguments(job: Job, device: str, precision: str, output_dir: Path) -> list[str]:
    flags = {"model_name_or_path": job.model, "device": device, "bf16": precision == "bf16", "output_dir": output_dir}
    words = ["-m", f"gaudi_{job.package}", job.command, "--do_train", "--do_eval", "--overwrite_output_dir"]
    for name, value in (flags | job.data | job.trainer_flags() | job.flags).items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def hold_out(job: Job, folder: Path) -> Job:
    rows = json.loads(Path(job.data["train_file"]).read_text(encoding="utf-8"))
    parts = {"train_file": rows[: -job.held_out], "validation_file": rows[-job.held_out :]}
    folder.mkdir(parents=True, exist_ok=True)
    for flag, part in parts.items():
        (folder / f"{flag}.json").write_text(json.dumps(part))
    return replace(job, data={flag: str(folder / f"{flag}.json") for flag in parts})


def compare(name: str, job: Job, device: str, precision: str, folder: Path) -> None:
    title = f"{name}: {job.model}"
    if job.held_out:
        job = hold_out(job, folder)
    if job.model == RANDOM_SWIN:
        job = replace(job, model=str(folder / "model"))
        subprocess.run([sys.executable, "-m", "bench.random_swin", job.model], check=True)
    our_dir, stock_dir = folder / "ours", folder / "stock"
    ours = measure(job, our_arguments(job, device, precision, our_dir), device, our_dir)
    # The peer gets the precision that really ran, so that a fallback to fp32 cannot pass for speed.
    run = json.loads((our_dir / "run.json").read_text())
    stock_arguments = ["-m", "bench.stock", json.dumps(asdict(job)), device, run["precision"], str(stock_dir)]
    stock = measure(job, stock_arguments, device, stock_dir)

    length = f"{job.steps} steps" if job.steps > 0 else f"{job.epochs:g} epochs"
    print(f"\n{title}, batch {job.batch_size}, {length}, both in {run['precision']}")
    print(run["device_name"], *(f"{package} {version}" for package, version in run["versions"].items()), sep=", ")
    for fallback in run["fallbacks"]:
        print("Used {used} in place of {wanted}: {reason}".format(**fallback))
    print(f"{'':<14}{'train_runtime':>15}{'peak memory':>14}{job.quality:>15}")
    for side, result in (("stock Trainer", stock), (f"gaudi-{job.package}", ours)):
        print(f"{side:<14}{result.seconds:>13.1f} s{result.peak_gb:>11.2f} GB{result.quality:>15.4f}")
    speed, memory = stock.seconds / ours.seconds, ours.peak_gb / stock.peak_gb
    print(f"Speed: {speed:.2f}x stock. Peak memory: {memory:.2f}x stock.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="docs/performance.md gives this folder's layout")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", help="another model than each job's own")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float, help="another length than each job's own")
    length.add_argument("--steps", type=int, help="the same, in updates")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--output_dir", type=Path, help="keep both sides' models and results here")
    args = parser.parse_args()
    jobs = {}
    for name in args.jobs:
        data = {flag: str(args.data / path) for flag, path in JOBS[name].data.items()}
        if missing := [path for path in data.values() if not Path(path).exists()]:
            parser.error(f"{missing[0]} does not exist. docs/performance.md gives the layout of --data.")
        job = replace(JOBS[name], data=data, model=args.model or JOBS[name].model)
        jobs[name] = (
            replace(job, epochs=args.epochs, steps=-1) if args.epochs else replace(job, steps=args.steps or job.steps)
        )
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in jobs.items():
            compare(name, job, args.device, args.precision, Path(args.output_dir or scratch, name))


if __name__ == "__main__":
    main()
