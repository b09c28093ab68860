"""`predict` with a CTC model. Long recordings pass through overlapping windows, and are never whole in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from gaudi_audio.arguments import DEFAULT_MAX_SECONDS, PredictArguments
from gaudi_audio.data.clips import Clip
from gaudi_audio.data.decoding import stream
from gaudi_audio.data.frames import output_frames
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.data.recording import Waveform
from gaudi_audio.data.vocabulary import Vocabulary, load_language_tokenizer, load_tokenizer
from gaudi_audio.models.languages import load_for_language, require_adapters
from gaudi_audio.models.loading import RECOGNIZER, load_extractor
from gaudi_audio.models.recognition import Recognition
from gaudi_audio.models.task import make_reader
from gaudi_core.common.errors import UserError
from gaudi_core.common.prefetch import prefetch
from gaudi_core.common.progress import track
from gaudi_core.data.rows import Media, Row
from gaudi_core.data.scanning import scan_files
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_model
from gaudi_core.training.inference import Inference, read_outputs
from gaudi_core.training.placement import place
from gaudi_core.training.shapes import plan_shapes
from gaudi_core.training.task import Batch

_CONTEXT_SHARE = 1 / 8  # of a window, at each side that has a neighbour
_LEAST_WINDOW_FRAMES = 16


@dataclass(frozen=True)
class Window:
    """A stretch of a long recording, which is transcribed as one clip."""

    file: int
    start: int
    samples: int
    kept: slice
    """Its own frames. The others are context, and belong to a neighbour."""


def plan_windows(file: int, samples: int, window_frames: int, conv: ConvStack) -> Iterator[Window]:
    """Each frame of the recording is kept from exactly one window. All windows of a long one are as long."""
    total, context = conv.frames(samples), int(window_frames * _CONTEXT_SHARE)
    done = 0
    while done < total:
        first = max(0, min(done - context, total - window_frames))
        is_last = first + window_frames >= total
        end = total if is_last else first + window_frames - context
        length = samples - first * conv.hop if is_last else conv.samples(window_frames)
        yield Window(file, first * conv.hop, length, slice(done - first, end - first))
        done = end


def transcribe(
    args: PredictArguments, rows: Sequence[Row], config: Any, runtime: Runtime
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """The text of each file, in order."""
    extractor = load_extractor(args)
    reader = make_reader(config, extractor)
    files = scan_files(reader.scan, rows, args.skip_bad_samples)
    model, tokenizer = _load(args, config)
    conv = output_frames(model, extractor)
    seconds = DEFAULT_MAX_SECONDS if args.max_length_seconds is None else args.max_length_seconds
    window_frames = conv.frames(round(seconds * reader.rate))
    if window_frames < _LEAST_WINDOW_FRAMES:
        raise UserError(f"--max_length_seconds must be at least {conv.samples(_LEAST_WINDOW_FRAMES) / reader.rate:g}.")
    vocabulary = Vocabulary(tokenizer)
    task = Recognition(model, extractor, vocabulary, reader, runtime)
    place(task, runtime)

    windows = [
        each for index, clip in enumerate(files) for each in plan_windows(index, clip.samples, window_frames, conv)
    ]
    frames = _frame_ids(task, files, windows, args.per_device_eval_batch_size)
    for file, parts in groupby(zip(windows, frames, strict=True), key=lambda pair: pair[0].file):
        yield files[file].row, {"text": vocabulary.decode([each for window, ids in parts for each in ids[window.kept]])}


def _load(args: PredictArguments, config: Any) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    name, language = args.model_name_or_path, args.target_language
    if language is None:
        tokenizer = load_tokenizer(name, args)
        return load_model(args, config, RECOGNIZER, trains=False), tokenizer
    require_adapters(config, language, args)
    tokenizer = load_language_tokenizer(name, language, args)
    return load_for_language(args, config, language, tokenizer, trains=False), tokenizer


def _frame_ids(
    task: Recognition, files: Sequence[Clip], windows: Sequence[Window], batch_size: int
) -> Iterator[list[int]]:
    """The likeliest id of each frame, for each window in order."""
    waveforms = _read_windows(files, windows, task.reader.rate)

    def next_window() -> Media:
        return {"array": next(waveforms), "sampling_rate": task.reader.rate}

    # Batches are built in order by one thread, so each window loads as the next of one stream.
    audio = task.audio_inputs(
        [Clip(Row(files[each.file].row.name, next_window, ""), each.samples, b"") for each in windows]
    )
    groups = [range(len(windows))[start : start + batch_size] for start in range(0, len(windows), batch_size)]
    plan = plan_shapes(map(audio.needs, groups), task.runtime.max_shapes)

    def collate(rows: range) -> Batch:
        return audio.collate(rows, plan.fit(audio.needs(rows)), None)

    results = read_outputs(prefetch(collate, groups, threads=1), Inference(task.module, task.runtime))
    for batch, outputs in track(results, "Transcribing", len(groups)):
        yield from outputs["ids"].tolist()[: len(batch.rows)]


def _read_windows(files: Sequence[Clip], windows: Sequence[Window], rate: int) -> Iterator[Waveform]:
    for file, own in groupby(windows, key=lambda window: window.file):
        blocks, held, held_from = stream(files[file].row.load(), rate), np.zeros(0, np.float32), 0
        for window in own:
            held, held_from = held[window.start - held_from :], window.start
            while len(held) < window.samples and (block := next(blocks, None)) is not None:
                held = np.concatenate([held, block])
            yield held[: window.samples]
