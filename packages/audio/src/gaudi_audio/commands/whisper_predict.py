"""`predict` with Whisper. A long recording is cut at its pauses, and is never whole in memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from gaudi_audio.arguments import PredictArguments
from gaudi_audio.data.decoding import stream
from gaudi_audio.data.recording import Waveform
from gaudi_audio.models.whisper_loading import check_static_whisper, load_whisper
from gaudi_audio.models.whisper_task import Whisper
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.progress import track
from gaudi_core.data.rows import Row
from gaudi_core.data.scanning import scan_files
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import Inference
from gaudi_core.training.placement import place
from gaudi_core.training.task import Batch

_SEARCHED_SHARE = 1 / 3  # of a window, at its end
_SILENCE = 1e-4  # 80 dB below full scale
_PAUSE_SHARE = 1 / 150  # 0.2 s of 30


def cut_at_pauses(blocks: Iterable[Waveform], most: int) -> Iterator[Waveform]:
    """Pieces of at most `most` samples. Each ends at the quietest moment of the last part of its window."""
    held, first, span = np.zeros(0, np.float32), most - int(most * _SEARCHED_SHARE), max(1, int(most * _PAUSE_SHARE))
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > most:
            energy = np.cumsum(np.square(held[first:most], dtype=np.float64))
            end = first + int(np.argmin(energy[span:] - energy[:-span])) + span // 2
            yield held[:end]
            held = held[end:]
    yield held


def transcribe_with_whisper(
    args: PredictArguments, rows: Sequence[Row], config: Any, runtime: Runtime
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """The text of each file, in order."""
    loaded = load_whisper(args, config, trains=False)
    check_static_whisper(loaded.model, loaded.extractor)
    task = Whisper(loaded.model, loaded.extractor, loaded.speller(), runtime)
    reader = task.audio.reader
    most = reader.max_samples if args.max_length_seconds is None else round(args.max_length_seconds * reader.rate)
    if not reader.max_samples // 30 <= most <= reader.max_samples:
        window = reader.max_samples / reader.rate
        raise UserError(f"--max_length_seconds must be between {window / 30:g} and {window:g} for this Whisper.")
    files = scan_files(reader.scan, rows, args.skip_bad_samples)
    place(task, runtime)

    pieces = (
        (index, piece)
        for index, clip in enumerate(files)
        for piece in cut_at_pauses(stream(clip.row.load(), reader.rate), most)
    )
    least = sum(-(-clip.samples // most) for clip in files)
    frames = task.audio.frames(min(most, max(clip.samples for clip in files)))
    decoded = _decode(task, pieces, min(args.per_device_eval_batch_size, least), frames, runtime)
    for index, own in groupby(track(decoded, "Transcribing", least), key=lambda pair: pair[0]):
        parts = [ids for _, ids in own]
        if any(map(task.speller.is_cut_off, parts)):
            notice(f"{files[index].row.name} has text cut off at the token limit. Try a lower --max_length_seconds.")
        yield files[index].row, {"text": " ".join(filter(None, map(task.speller.decode, parts)))}


def _decode(
    task: Whisper, pieces: Iterator[tuple[int, Waveform]], batch_size: int, frames: int, runtime: Runtime
) -> Iterator[tuple[int, list[int]]]:
    forward = Inference(task.module, runtime)
    while group := list(islice(pieces, batch_size)):
        indices, waveforms = zip(*group, strict=True)
        inputs = task.audio.inputs(waveforms, len(group) if runtime.max_shapes is None else batch_size, frames)
        tokens = task.infer(Batch(inputs, indices, count=0, tokens=0, positions=0), forward)["tokens"]
        for index, waveform, ids in zip(indices, waveforms, tokens.tolist(), strict=False):
            # Whisper invents words for silence.
            yield index, ids if np.abs(waveform).max() > _SILENCE else [task.speller.prompt.end]
