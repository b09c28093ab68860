"""The peers of `sft` and `dpo`: TRL's trainers. Rows are tokenised before their clock starts."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import trl

from bench import stock_llm
from bench.jobs import Job

_FILES = {"train_dataset": "train_file", "eval_dataset": "validation_file"}


def trainer_parts(job: Job, precision: str) -> dict[str, Any]:
    window = job.flags["max_seq_length"]
    rows: dict[str, Any]
    parts: dict[str, Any]
    if job.command == "sft":
        model, tokenizer = stock_llm.load(job, "fp32")  # as ours, whose trained weights are fp32 too
        rows = {name: stock_llm.read_rows(job.data[flag], tokenizer, window) for name, flag in _FILES.items()}
        parts = {"kinds": (trl.SFTTrainer, partial(trl.SFTConfig, max_length=window, eval_packing=False))}
    else:
        model, tokenizer = stock_llm.load(job, precision)
        rows = {name: json.loads(Path(job.data[flag]).read_text(encoding="utf-8")) for name, flag in _FILES.items()}
        for row in rows["train_dataset"]:  # for grouping by length
            row["length"] = len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"]))
        config = partial(trl.DPOConfig, max_length=window, beta=job.flags["beta"], remove_unused_columns=False)
        parts = {"kinds": (trl.DPOTrainer, config), "peft_config": stock_llm.lora_config(job)}
    parts |= {name: datasets.Dataset.from_list(each) for name, each in rows.items()}
    return parts | {"model": model, "processing_class": tokenizer}


def evaluate(trainer: Any) -> dict[str, float]:
    return dict(trainer.evaluate()) if isinstance(trainer, trl.DPOTrainer) else stock_llm.evaluate(trainer)
