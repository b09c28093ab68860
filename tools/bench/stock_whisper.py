"""The peer's Whisper jobs, through `Seq2SeqTrainer`. Log-mel features are made before its clock starts."""

import csv
from pathlib import Path
from typing import Any

import jiwer
import torch
import transformers

from bench.jobs import Job
from bench.stock_audio import read_clip


def trainer_parts(job: Job, precision: str) -> dict[str, Any]:
    prompt = {"language": job.flags["language"], "task": "transcribe"}
    extractor = transformers.AutoFeatureExtractor.from_pretrained(job.model)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model, **prompt)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(job.model)
    vars(model.generation_config).update(prompt, forced_decoder_ids=None)
    if job.flags.get("freeze_encoder"):
        model.freeze_encoder()

    def rows(table: str) -> list[dict[str, Any]]:
        with Path(table).open(encoding="utf-8", newline="") as file:
            return [
                {
                    "input_features": torch.from_numpy(read_clip(Path(table).parent / row["audio"], extractor)),
                    "labels": torch.tensor(tokenizer(row["text"].lower()).input_ids[1:]),  # the model adds the first
                }
                for row in csv.DictReader(file)
            ]

    def collate(batch: list[dict[str, Any]]) -> dict[str, Any]:
        labels = torch.nn.utils.rnn.pad_sequence([row["labels"] for row in batch], batch_first=True, padding_value=-100)
        return {"input_features": torch.stack([row["input_features"] for row in batch]), "labels": labels}

    def word_error_rate(result: Any) -> dict[str, float]:
        references, predictions = (
            [tokenizer.decode(ids[ids >= 0], skip_special_tokens=True) for ids in each]
            for each in (result.label_ids, result.predictions)
        )
        return {"wer": jiwer.wer(references, predictions)}

    return {
        "kinds": (transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments),
        "model": model,
        "train_dataset": rows(job.data["train_file"]),
        "eval_dataset": rows(job.data["validation_file"]),
        "data_collator": collate,
        "compute_metrics": word_error_rate,
        "processing_class": extractor,
    }


def evaluate(trainer: Any) -> Any:
    trainer.args.predict_with_generate = True
    return trainer.evaluate()
