"""The BERT job, for both trainers: does an instruction come with an input? Rows are tokenised before the clock."""

import json
from pathlib import Path
from typing import Any

import transformers

from bench.jobs import Job


def trainer_parts(job: Job, precision: str) -> dict[str, Any]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model)

    def rows(flag: str) -> list[dict[str, Any]]:
        return [
            {**tokenizer(row["instruction"], truncation=True), "labels": int(bool(row.get("input")))}
            for row in json.loads(Path(job.data[flag]).read_text(encoding="utf-8"))
        ]

    return {
        "model": transformers.AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=2),
        "train_dataset": rows("train_file"),
        "eval_dataset": rows("validation_file"),
        "processing_class": tokenizer,
        "compute_metrics": lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    }
