"""The peer's LoRA job, with stock PEFT: answers only, padded to each batch's longest row.

Rows are tokenised before its clock starts.
"""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from bench.jobs import Job
from gaudi_llm.data.forms import prompt_text


def read_rows(path: str, tokenizer: Any, window: int) -> list[dict[str, list[int]]]:
    rows = []
    for row in json.loads(Path(path).read_text(encoding="utf-8")):
        prompt = prompt_text({"form": "alpaca", "prompt": row["instruction"], "input": row.get("input")})
        found = tokenizer(prompt + row["output"], return_offsets_mapping=True)
        in_prompt = sum(end <= len(prompt) for _, end in found.offset_mapping)
        ids = [*found.input_ids, tokenizer.eos_token_id][:window]
        rows.append({"input_ids": ids, "labels": ([-100] * in_prompt + ids[in_prompt:])[:window]})
    return rows


def lora_config(job: Job) -> Any:
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=job.flags["lora_rank"],
        lora_alpha=job.flags["lora_alpha"],
        lora_dropout=job.flags["lora_dropout"],
        target_modules=job.flags["lora_target_modules"],
    )


def load(job: Job, precision: str) -> tuple[Any, Any]:
    """The model, with its weights in `precision`, and its tokenizer."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, use_cache=False), tokenizer


def trainer_parts(job: Job, precision: str) -> dict[str, Any]:
    model, tokenizer = load(job, precision)
    return {
        "model": peft.get_peft_model(model, lora_config(job)),
        "train_dataset": read_rows(job.data["train_file"], tokenizer, job.flags["max_seq_length"]),
        "eval_dataset": read_rows(job.data["validation_file"], tokenizer, job.flags["max_seq_length"]),
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer),
        "processing_class": tokenizer,
    }


@torch.no_grad()
def evaluate(trainer: Any) -> dict[str, float]:
    """The loss weighted by tokens, where `Trainer.evaluate` would weigh each batch's mean by its rows."""
    total = count = 0
    for batch in trainer.get_eval_dataloader():
        scored = int((batch["labels"][:, 1:] != -100).sum())
        total, count = total + scored * trainer.model.eval()(**batch).loss.item(), count + scored
    return {"eval_loss": total / count}
