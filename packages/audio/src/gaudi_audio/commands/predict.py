"""The `predict` command."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from gaudi_audio.arguments import DEFAULT_MAX_SECONDS, PredictArguments
from gaudi_audio.commands.transcribe import transcribe
from gaudi_audio.commands.whisper_predict import transcribe_with_whisper
from gaudi_audio.data.decoding import EXTENSIONS
from gaudi_audio.data.splits import audio_column
from gaudi_audio.data.vocabulary import has_ctc_head
from gaudi_audio.models.classification import Classification
from gaudi_audio.models.loading import CLASSIFIER, RECOGNIZER, load_extractor
from gaudi_audio.models.task import make_reader
from gaudi_audio.models.whisper_loading import WHISPER, is_whisper
from gaudi_core.common.console import notice, show
from gaudi_core.common.errors import listing
from gaudi_core.data.inputs import NO_TARGET, read_media_inputs
from gaudi_core.data.rows import Layout, Row
from gaudi_core.data.scanning import scan_files
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_config, load_model


def predict(args: PredictArguments, runtime: Runtime) -> None:
    layout = Layout(
        "audio file", EXTENSIONS, audio_column(args.audio_column_name), NO_TARGET, has_segments=args.segments
    )
    rows = read_media_inputs(args.files, layout, args.cache_dir, args.encoding)
    config = load_config(args, CLASSIFIER, RECOGNIZER, WHISPER)
    if is_whisper(config):
        args.announce_idle(["target_language", "top_k"], "Whisper")
        results: Iterable[tuple[Row, dict[str, Any]]] = transcribe_with_whisper(args, rows, config, runtime)
    else:
        args.announce_idle(["language", "task", "top_k" if has_ctc_head(config) else "target_language"], "this model")
        results = (transcribe if has_ctc_head(config) else _predict_labels)(args, rows, config, runtime)
    for row, result in results:
        show(json.dumps({"file": row.file, **result}))


def _predict_labels(
    args: PredictArguments, rows: Sequence[Row], config: Any, runtime: Runtime
) -> Iterable[tuple[Row, dict[str, Any]]]:
    """What the model's kind of head says of each file, in order."""
    extractor = load_extractor(args)
    trained_seconds = getattr(extractor, "max_length_seconds", DEFAULT_MAX_SECONDS)
    seconds = trained_seconds if args.max_length_seconds is None else args.max_length_seconds
    reader = make_reader(config, extractor, seconds)
    clips = scan_files(reader.scan, rows, args.skip_bad_samples)
    if cropped := [clip.row.name for clip in clips if reader.is_cropped(clip)]:
        notice(f"Only the first {seconds:g} s are scored (--max_length_seconds) of {listing(cropped, 3)}.")

    task = Classification(load_model(args, config, CLASSIFIER, trains=False), extractor, reader, runtime)
    results = task.predict(task.examples(clips), args.per_device_eval_batch_size, runtime, args.top_k)
    return zip((clip.row for clip in clips), results, strict=True)
