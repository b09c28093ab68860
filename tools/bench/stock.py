"""A peer's process: transformers' `Trainer`, on what a `stock_<package>` module prepares."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.jobs import Job


def build_trainer(job: Job, device: str, precision: str, output_dir: Path, tuning: dict[str, Any]) -> Any:
    """`tuning` holds training arguments, and may hold the model's `attention`."""
    transformers.set_seed(42)
    parts, options = _peer(job).trainer_parts(job, precision), job.trainer_flags() | tuning
    if attention := options.pop("attention", None):
        parts["model"].set_attn_implementation(attention)
    stock = parts["model"].get_base_model() if hasattr(parts["model"], "peft_config") else parts["model"]
    if device == "hpu" and getattr(stock, "use_kernels", False):
        stock.use_kernels = False  # the Hub's kernels have no Gaudi build, and make train() raise
    kind, arguments = parts.pop("kinds", (transformers.Trainer, transformers.TrainingArguments))
    args = arguments(str(output_dir), use_cpu=device == "cpu", bf16=precision == "bf16", **options)
    if args.device.type != device:
        sys.exit(f"The stock Trainer chose {args.device.type} and not {device}.")
    return kind(args=args, **parts)


def _peer(job: Job) -> Any:
    return importlib.import_module(f"bench.stock_{job.peer or job.package}")


def main(job: Job, device: str, precision: str, output_dir: Path, tuning: dict[str, Any]) -> None:
    trainer = build_trainer(job, device, precision, output_dir, tuning)
    metrics = trainer.train().metrics
    trainer.args.train_sampling_strategy = "random"  # grouping would reorder the evaluation too
    started = time.perf_counter()
    metrics |= getattr(_peer(job), "evaluate", transformers.Trainer.evaluate)(trainer)
    metrics["eval_runtime"] = time.perf_counter() - started
    if device != "cpu":
        metrics["max_memory_allocated (GB)"] = getattr(torch, device).max_memory_allocated() / 2**30
    trainer.save_model()
    (output_dir / "all_results.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), sys.argv[2], sys.argv[3], Path(sys.argv[4]), json.loads(sys.argv[5]))
