"""`predict` with a classifier."""

from collections.abc import Iterator
from typing import Any

from gaudi_audio.arguments import DEFAULT_MAX_SECONDS, PredictArguments
from gaudi_audio.classification.task import Classification, label_names
from gaudi_audio.loading import CLASSIFIER, load_extractor
from gaudi_audio.task import make_reader
from gaudi_core.console import notice
from gaudi_core.engine import Inference, place
from gaudi_core.errors import listing
from gaudi_core.evaluation import Pass, read_outputs
from gaudi_core.models import load_model
from gaudi_core.progress import track
from gaudi_core.runtime.base import Runtime


def predict_labels(args: PredictArguments, config: Any, runtime: Runtime) -> Iterator[dict[str, Any]]:
    """A label and a score for each file, in order."""
    extractor = load_extractor(args)
    trained_seconds = getattr(extractor, "max_length_seconds", DEFAULT_MAX_SECONDS)
    seconds = trained_seconds if args.max_length_seconds is None else args.max_length_seconds
    reader = make_reader(config, extractor, seconds)
    clips = reader.scan_files(args.files)
    if cropped := [clip.row.name for clip in clips if reader.is_cropped(clip)]:
        notice(f"Only the first {seconds:g} s are scored (--max_length_seconds) of {listing(cropped, 3)}.")

    task = Classification(load_model(args, config, CLASSIFIER, trains=False), extractor, reader, runtime)
    place(task, runtime)
    batches = Pass(task.examples(clips), args.per_device_eval_batch_size, runtime)
    labels, results = label_names(config), {}
    for batch, outputs in track(read_outputs(batches, Inference(task.module, runtime)), "Predicting", len(batches)):
        scores, indices = outputs["logits"].softmax(dim=-1).max(dim=-1)
        for row, score, index in zip(batch.rows, scores.tolist(), indices.tolist(), strict=False):
            results[row] = {"label": labels[index], "score": round(score, 6)}
    return (results[row] for row in range(len(clips)))
