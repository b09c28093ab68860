"""Run each job with gaudi-audio and then with the stock `Trainer`, on the CPU, and print the ratios."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench.jobs import CTC_REGULARISERS, JOBS, Job

_QUALITY = {"classify": "eval_accuracy", "asr": "eval_wer"}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gb: float
    quality: float


def measure(job: Job, arguments: list[str], output_dir: Path) -> Measurement:
    """Run Python in a process of its own, so that its peak memory is its alone."""
    to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    process = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ, file_actions=to_stderr)
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit(f"python {' '.join(arguments[:2])} failed; its messages are above.")
    results = json.loads((output_dir / "all_results.json").read_text())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(results["train_runtime"], peak_bytes / 2**30, results[_QUALITY[job.command]])


def our_arguments(job: Job, precision: str, output_dir: Path) -> list[str]:
    flags = {
        "model_name_or_path": job.model,
        "train_dir": job.train_dir,
        "validation_dir": job.validation_dir,
        "device": "cpu",
        "bf16": precision == "bf16",
        "num_train_epochs": job.epochs,
        "per_device_train_batch_size": job.batch_size,
        "per_device_eval_batch_size": job.batch_size,
        "learning_rate": job.learning_rate,
        "warmup_ratio": job.warmup_ratio,
        "adam_epsilon": job.adam_epsilon,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": output_dir,
        **(CTC_REGULARISERS if job.command == "asr" else {}),
    }
    return ["-m", "gaudi_audio", job.command, "--do_train", "--do_eval", *(f"--{k}={v}" for k, v in flags.items())]


def compare(job: Job, precision: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        our_dir, stock_dir = Path(scratch, "ours"), Path(scratch, "stock")
        ours = measure(job, our_arguments(job, precision, our_dir), our_dir)
        # The peer gets the precision that really ran, so that a fallback to fp32 cannot pass for speed.
        run = json.loads((our_dir / "run.json").read_text())
        stock_arguments = ["-m", "bench.stock_audio", json.dumps(asdict(job)), run["precision"], str(stock_dir)]
        stock = measure(job, stock_arguments, stock_dir)

    print(f"\n{job.command}: {job.model}, batch {job.batch_size}, {job.epochs:g} epochs, both in {run['precision']}")
    print(run["device_name"], *(f"{name} {version}" for name, version in run["versions"].items()), sep=", ")
    for fallback in run["fallbacks"]:
        print("Used {used} in place of {wanted}: {reason}".format(**fallback))
    print(f"{'':<14}{'train_runtime':>15}{'peak memory':>14}{_QUALITY[job.command]:>15}")
    for name, side in (("stock Trainer", stock), ("gaudi-audio", ours)):
        print(f"{name:<14}{side.seconds:>13.1f} s{side.peak_gb:>11.2f} GB{side.quality:>15.3f}")
    speed, memory = stock.seconds / ours.seconds, ours.peak_gb / stock.peak_gb
    print(f"Speed: {speed:.2f}x stock. Peak memory: {memory:.2f}x stock.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with spoken-digits/ and read-speech/")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--model", help="another model than each job's own")
    parser.add_argument("--epochs", type=float, help="another length than each job's own")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    args = parser.parse_args()
    jobs = []
    for job in (JOBS[name] for name in args.jobs):
        train, validation = str(args.data / job.train_dir), str(args.data / job.validation_dir)
        if not Path(train).is_dir():
            parser.error(f"{train} does not exist. docs/performance.md gives the layout of --data.")
        model, epochs = args.model or job.model, args.epochs or job.epochs
        jobs.append(replace(job, train_dir=train, validation_dir=validation, model=model, epochs=epochs))
    for job in jobs:
        compare(job, args.precision)


if __name__ == "__main__":
    main()
