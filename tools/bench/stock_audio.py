"""The peer's Wav2Vec2 jobs, padded to each batch's longest clip.

Clips are decoded and normalised before its clock starts.
"""

import csv
from pathlib import Path
from typing import Any

import jiwer
import soundfile
import soxr
import torch
import transformers

from bench.jobs import Job


def read_clip(path: Path, extractor: Any) -> Any:
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    samples = soxr.resample(samples.mean(axis=1), rate, extractor.sampling_rate)
    return extractor(samples, sampling_rate=extractor.sampling_rate)[extractor.model_input_names[0]][0]


def classification(job: Job, extractor: Any) -> dict[str, Any]:
    labels = sorted(path.name for path in Path(job.data["train_dir"]).iterdir() if path.is_dir())

    def rows(folder: str) -> list[dict[str, Any]]:
        paths = sorted(Path(folder).glob("*/*.wav"))
        return [
            {"input_values": read_clip(path, extractor), "labels": labels.index(path.parent.name)} for path in paths
        ]

    return {
        "model": transformers.AutoModelForAudioClassification.from_pretrained(job.model, num_labels=len(labels)),
        "train_dataset": rows(job.data["train_dir"]),
        "eval_dataset": rows(job.data["validation_dir"]),
        "compute_metrics": lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    }


def recognition(job: Job, extractor: Any) -> dict[str, Any]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model)
    known = {*tokenizer.get_vocab(), " "}

    def rows(folder: str) -> list[dict[str, Any]]:
        with Path(folder, "metadata.csv").open(encoding="utf-8", newline="") as file:
            table = list(csv.DictReader(file))
        texts = [" ".join("".join(filter(known.__contains__, row["text"].upper())).split()) for row in table]
        return [
            {"input_values": read_clip(Path(folder, row["file_name"]), extractor), "labels": tokenizer(text).input_ids}
            for row, text in zip(table, texts, strict=True)
        ]

    def collate(batch: list[dict[str, Any]]) -> dict[str, Any]:
        inputs = extractor.pad([{"input_values": row["input_values"]} for row in batch], return_tensors="pt")
        labels = [torch.tensor(row["labels"]) for row in batch]
        return {**inputs, "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)}

    def word_error_rate(result: Any) -> dict[str, float]:
        references = [tokenizer.decode(ids[ids >= 0], group_tokens=False) for ids in result.label_ids]
        return {"wer": jiwer.wer(references, [tokenizer.decode(ids) for ids in result.predictions.argmax(-1)])}

    return {
        "model": transformers.AutoModelForCTC.from_pretrained(job.model, ctc_loss_reduction="mean", **job.flags),
        "train_dataset": rows(job.data["train_dir"]),
        "eval_dataset": rows(job.data["validation_dir"]),
        "data_collator": collate,
        "compute_metrics": word_error_rate,
    }


def trainer_parts(job: Job, precision: str) -> dict[str, Any]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(job.model)
    parts = (classification if job.command == "classify" else recognition)(job, extractor)
    parts["model"].freeze_feature_encoder()
    return parts | {"processing_class": extractor}
