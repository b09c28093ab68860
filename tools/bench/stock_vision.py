"""The peer's image jobs. Images are decoded and normalised before its clock starts."""

from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from bench.jobs import Job


def trainer_parts(job: Job, precision: str) -> dict[str, Any]:
    processor = AutoImageProcessor.from_pretrained(job.model)
    labels = sorted(path.name for path in Path(job.data["train_dir"]).iterdir() if path.is_dir())

    def row(path: Path) -> dict[str, Any]:
        pixels = processor(Image.open(path).convert("RGB"), return_tensors="pt")["pixel_values"][0]
        return {"pixel_values": pixels, "labels": labels.index(path.parent.name)}

    def rows(flag: str) -> list[dict[str, Any]]:
        return [row(path) for path in sorted(Path(job.data[flag]).glob("*/*"))]

    options: dict[str, Any] = {"num_labels": len(labels), "ignore_mismatched_sizes": True}
    return {
        "model": transformers.AutoModelForImageClassification.from_pretrained(job.model, **options),
        "train_dataset": rows("train_dir"),
        "eval_dataset": rows("validation_dir"),
        "compute_metrics": lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    }
