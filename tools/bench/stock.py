"""The peer's process: transformers' `Trainer` at its defaults, on what a `stock_<package>` module prepares."""

import importlib
import json
import sys
from pathlib import Path

import torch
import transformers

from bench.jobs import Job


def main(job: Job, device: str, precision: str, output_dir: Path) -> None:
    transformers.set_seed(42)
    peer = importlib.import_module(f"bench.stock_{job.package}")
    parts = peer.trainer_parts(job, precision)
    args = transformers.TrainingArguments(
        output_dir=str(output_dir), use_cpu=device == "cpu", bf16=precision == "bf16", **job.trainer_flags()
    )
    trainer = transformers.Trainer(args=args, **parts)
    metrics = trainer.train().metrics | getattr(peer, "evaluate", transformers.Trainer.evaluate)(trainer)
    if device == "cuda":
        metrics["max_memory_allocated (GB)"] = torch.cuda.max_memory_allocated() / 2**30
    trainer.save_model()
    (output_dir / "all_results.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
