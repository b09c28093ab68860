"""The `predict` command."""

import json
from pathlib import Path

from gaudi_audio.arguments import DEFAULT_MAX_SECONDS, PredictArguments
from gaudi_audio.loading import label_names, load_classifier, load_config, load_extractor
from gaudi_audio.task import Classification, make_reader
from gaudi_core.console import notice
from gaudi_core.data.rows import Row
from gaudi_core.engine import Inference, place
from gaudi_core.errors import UserError, listing
from gaudi_core.evaluation import Pass, read_outputs
from gaudi_core.files import read_json_object
from gaudi_core.progress import track
from gaudi_core.runtime.base import Runtime


def predict(args: PredictArguments, runtime: Runtime) -> None:
    config = load_config(args)
    extractor = load_extractor(args)
    seconds = (
        _trained_seconds(Path(args.model_name_or_path)) if args.max_length_seconds is None else args.max_length_seconds
    )
    reader = make_reader(config, extractor, seconds)
    clips, faults = reader.scan([Row.of_file(Path(file), name=file) for file in args.files])
    if faults:
        lines = listing([f"{fault.row}: {fault.reason}" for fault in faults], 20, "\n  ")
        raise UserError(f"Some files cannot be used:\n  {lines}\nMend them or leave them out.")
    if cropped := [clip.row.name for clip in clips if reader.is_cropped(clip)]:
        notice(f"Only the first {seconds:g} s are scored (--max_length_seconds) of {listing(cropped, 3)}.")

    task = Classification(load_classifier(args, config, trains=False), extractor, reader, runtime)
    place(task, runtime)
    batches = Pass(task.examples(clips), args.per_device_eval_batch_size, runtime)
    labels, lines_by_row = label_names(config), {}
    for batch, outputs in track(read_outputs(batches, Inference(task.module, runtime)), "Predicting", len(batches)):
        scores, indices = outputs["logits"].softmax(dim=-1).max(dim=-1)
        for row, score, index in zip(batch.rows, scores.tolist(), indices.tolist(), strict=False):
            lines_by_row[row] = json.dumps({"file": args.files[row], "label": labels[index], "score": round(score, 6)})
    print(*(lines_by_row[row] for row in range(len(clips))), sep="\n", flush=True)


def _trained_seconds(model: Path) -> float:
    """The run's own limit, so that a prediction sees what evaluation saw."""
    arguments = read_json_object(model / "run.json").get("arguments", {}) if (model / "run.json").exists() else {}
    return float(arguments.get("max_length_seconds", DEFAULT_MAX_SECONDS))
