"""The peer: Wav2Vec2 classification with the stock `Trainer` at its defaults, padded to each batch's longest clip.

Clips are decoded and normalised before its clock starts.
"""

import json
import sys
from pathlib import Path
from typing import Any

import soundfile
import soxr
import transformers

from bench.jobs import Job


def read_clips(folder: Path, labels: list[str], extractor: Any) -> list[dict[str, Any]]:
    clips = []
    for path in sorted(folder.glob("*/*.wav")):
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        samples = soxr.resample(samples.mean(axis=1), rate, extractor.sampling_rate)
        values = extractor(samples, sampling_rate=extractor.sampling_rate)["input_values"][0]
        clips.append({"input_values": values, "labels": labels.index(path.parent.name)})
    return clips


def accuracy(result: Any) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def main(job: Job, precision: str, output_dir: Path) -> None:
    transformers.set_seed(42)
    labels = sorted(path.name for path in Path(job.data, "train").iterdir() if path.is_dir())
    extractor = transformers.AutoFeatureExtractor.from_pretrained(job.model)
    model = transformers.AutoModelForAudioClassification.from_pretrained(job.model, num_labels=len(labels))
    model.freeze_feature_encoder()
    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            output_dir=str(output_dir),
            use_cpu=True,
            bf16=precision == "bf16",
            num_train_epochs=job.epochs,
            per_device_train_batch_size=job.batch_size,
            learning_rate=job.learning_rate,
            warmup_steps=job.warmup_ratio,  # a share, as it is below 1
            adam_epsilon=job.adam_epsilon,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=read_clips(Path(job.data, "train"), labels, extractor),
        eval_dataset=read_clips(Path(job.data, "test"), labels, extractor),
        processing_class=extractor,
        compute_metrics=accuracy,
    )
    metrics = trainer.train().metrics | trainer.evaluate()
    (output_dir / "all_results.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), sys.argv[2], Path(sys.argv[3]))
