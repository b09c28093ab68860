"""Run one job with gaudi-audio and then with the stock `Trainer`, on the CPU, and print the ratios."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.jobs import Job


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gb: float
    accuracy: float


def measure(arguments: list[str], output_dir: Path) -> Measurement:
    """Run Python in a process of its own, so that its peak memory is its alone."""
    to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    process = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ, file_actions=to_stderr)
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit(f"python {' '.join(arguments[:2])} failed; its messages are above.")
    results = json.loads((output_dir / "all_results.json").read_text())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(results["train_runtime"], peak_bytes / 2**30, results["eval_accuracy"])


def our_arguments(job: Job, precision: str, output_dir: Path) -> list[str]:
    flags = {
        "model_name_or_path": job.model,
        "train_dir": Path(job.data, "train"),
        "validation_dir": Path(job.data, "test"),
        "device": "cpu",
        "bf16": precision == "bf16",
        "num_train_epochs": job.epochs,
        "per_device_train_batch_size": job.batch_size,
        "learning_rate": job.learning_rate,
        "warmup_ratio": job.warmup_ratio,
        "adam_epsilon": job.adam_epsilon,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": output_dir,
    }
    return ["-m", "gaudi_audio", "classify", "--do_train", "--do_eval", *(f"--{k}={v}" for k, v in flags.items())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds spoken-digits/")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--epochs", type=float, default=6)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    args = parser.parse_args()
    job = Job(args.model, str(args.data / "spoken-digits"), args.epochs)
    if not Path(job.data, "train").is_dir():
        parser.error(f"{job.data}/train does not exist. docs/performance.md gives the layout of --data.")

    with tempfile.TemporaryDirectory() as scratch:
        our_dir, stock_dir = Path(scratch, "ours"), Path(scratch, "stock")
        ours = measure(our_arguments(job, args.precision, our_dir), our_dir)
        # The peer gets the precision that really ran, so that a fallback to fp32 cannot pass for speed.
        run = json.loads((our_dir / "run.json").read_text())
        stock_arguments = ["-m", "bench.stock_audio", json.dumps(asdict(job)), run["precision"], str(stock_dir)]
        stock = measure(stock_arguments, stock_dir)

    print(f"\n{job.model} on spoken-digits: batch {job.batch_size}, {job.epochs:g} epochs, both in {run['precision']}")
    print(run["device_name"], *(f"{name} {version}" for name, version in run["versions"].items()), sep=", ")
    for fallback in run["fallbacks"]:
        print("Used {used} in place of {wanted}: {reason}".format(**fallback))
    print(f"\n{'':<14}{'train_runtime':>15}{'peak memory':>14}{'accuracy':>10}")
    for name, side in (("stock Trainer", stock), ("gaudi-audio", ours)):
        print(f"{name:<14}{side.seconds:>13.1f} s{side.peak_gb:>11.2f} GB{side.accuracy:>10.3f}")
    print(
        f"\nSpeed: {stock.seconds / ours.seconds:.2f}x stock. Peak memory: {ours.peak_gb / stock.peak_gb:.2f}x stock."
    )


if __name__ == "__main__":
    main()
