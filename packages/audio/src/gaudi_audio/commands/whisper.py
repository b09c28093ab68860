"""The `asr` recipe for a Whisper checkpoint."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.data.clips import Clip
from gaudi_audio.data.scoring import load_metrics
from gaudi_audio.data.transcribed import read_transcribed, settle_rows
from gaudi_audio.data.utterances import CheckedSplit, Utterance, announce_empty, outside_limits
from gaudi_audio.data.vocabulary import apply_orthography
from gaudi_audio.data.whisper_batches import Transcripts, WhisperAudio
from gaudi_audio.data.whisper_text import Speller
from gaudi_audio.models.selfcheck import clips_of
from gaudi_audio.models.whisper_loading import NARROW, WHISPER, check_static_whisper, load_whisper
from gaudi_audio.models.whisper_task import Whisper
from gaudi_core.common.console import notice, say
from gaudi_core.data.heads import Head
from gaudi_core.data.rows import Fault, Row
from gaudi_core.data.splits import PURPOSES
from gaudi_core.recipes.run import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.adapters import add_lora
from gaudi_core.training.memory import check_full_training
from gaudi_core.training.row_stream import Feed, RowUpdates
from gaudi_core.training.stepcheck import ROWS, Trial
from gaudi_core.training.task import Task
from gaudi_core.training.windows import Checked


def fine_tune_whisper(args: AsrArguments, config: Any, runtime: Runtime, checkpoint: Path | None) -> dict[str, float]:
    args.settle_for_whisper()
    rows, other_metrics = read_transcribed(args), load_metrics(args)
    config.update(args.whisper_overrides())
    check_full_training(WHISPER.auto_class, config, args, runtime)
    transformers.set_seed(args.seed)
    loaded = load_whisper(args, config, args.do_train, args.feature_extractor_name, args.tokenizer_name_or_path)
    model, audio = loaded.model, WhisperAudio(config, loaded.extractor)

    remembers = not args.dry_run
    scans = {
        purpose: audio.reader.scan(each, args.preprocessing_num_workers, args.disable_tqdm, remembers)
        for purpose, each in rows.items()
    }
    checked = {purpose: CheckedSplit(faults=faults) for purpose, (_, faults) in scans.items()}
    clips = {purpose: _fitting(found, checked[purpose], audio, args) for purpose, (found, _) in scans.items()}
    if heard := next(filter(None, clips.values()), None):
        loaded.detect_language(heard, audio, can_listen=not runtime.is_dry)
    speller = loaded.speller(args.generation_max_length, args.do_lower_case)
    for purpose, each in clips.items():
        _encode(each, checked[purpose], purpose, speller, config, args)
    utterances, skipped = settle_rows(checked, rows, args)
    if args.preprocessing_only:
        return {}

    if args.freeze_encoder:
        model.model.encoder.requires_grad_(False)
    if args.do_train:
        add_lora(model, WHISPER.head, args, runtime)
    check_static_whisper(model, loaded.extractor)
    decodes = args.predict_with_generate
    task = Whisper(model, loaded.extractor, speller, runtime, args.gradient_checkpointing, decodes, other_metrics)
    task.train_data, task.eval_data, task.test_data = (
        Transcripts(utterances[each], audio) if each in utterances else None for each in PURPOSES
    )
    stream = None
    if isinstance(head := rows.get("train"), Head):
        own = copy.copy(speller)
        own.tokenizer = copy.deepcopy(speller.tokenizer)  # saving changes it, which fails while a thread encodes
        check = partial(_check_later, audio=audio, speller=own, args=args)
        feed = Feed(head, check, partial(Transcripts, audio=audio))
        stream = RowUpdates(feed, task, args, runtime, checkpoint, skipped)
    names: dict[str, Any] = {"package": "gaudi-audio", "pipeline_tag": "automatic-speech-recognition"}
    return run_task(
        task, args, runtime, checkpoint=checkpoint, skipped=skipped, trial=WHISPER_TRIAL, stream=stream, **names
    )


def _check_later(rows: list[Row], audio: WhisperAudio, speller: Speller, args: AsrArguments) -> Checked:
    clips, faults = audio.reader.scan(rows, args.preprocessing_num_workers, hidden=True)
    checked = CheckedSplit(faults=faults)
    _encode(_fitting(clips, checked, audio, args), checked, "train", speller, audio.config, args)
    return Checked(checked.utterances, checked.faults, checked.outside_limits)


def _fitting(clips: Sequence[Clip], checked: CheckedSplit, audio: WhisperAudio, args: AsrArguments) -> list[Clip]:
    """The others go into `checked`."""
    fitting, reader = [], audio.reader
    for clip in clips:
        seconds, window = clip.samples / reader.rate, reader.max_samples / reader.rate
        if fault := outside_limits(clip.row.name, seconds, args):
            checked.outside_limits.append(fault)
        elif reader.is_cropped(clip):
            reason = f"it lasts {seconds:.4g} s, and Whisper hears {window:g} s; cut it with start and end columns"
            checked.faults.append(Fault(clip.row.name, reason))
        else:
            fitting.append(clip)
    return fitting


def _encode(
    clips: Sequence[Clip], checked: CheckedSplit, purpose: str, speller: Speller, config: Any, args: AsrArguments
) -> None:
    lowered, empty, limit = 0, [], config.max_target_positions
    for clip in clips:
        name, text = clip.row.name, apply_orthography(clip.row.target, args)
        if args.do_lower_case and text != text.lower():
            lowered, text = lowered + 1, text.lower()
        if args.verbose_logging and text != clip.row.target:
            say(f"{name}: {clip.row.target!r} becomes {text!r}")
        empty += [name] * (not text)
        target = speller.encode(text)
        if len(target) - 1 > limit:
            reason = f"its transcript takes {len(target) - 1} tokens with the prompt, and Whisper's limit is {limit}"
            checked.faults.append(Fault(name, reason))
        elif max(target) >= config.vocab_size:
            checked.faults.append(Fault(name, "its transcript has a token that the model's embedding lacks"))
        else:
            checked.utterances.append(Utterance(clip, target))
    if lowered:
        notice(f"{lowered} {purpose} transcripts are put in lower case. --do_lower_case false keeps their capitals.")
    announce_empty(empty, purpose)


def _build_trial(runtime: Runtime, dropout: float) -> Task:
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout)
    masks = {"apply_spec_augment": True, "mask_time_length": 1, "decoder_layerdrop": 0.2}
    settings: dict[str, Any] = NARROW | rates | masks | {"d_model": 32, "init_std": 0.1}
    config = transformers.WhisperConfig(**settings)
    unread: Any = None  # only evaluation and saving need a tokenizer
    model, recomputes = (
        transformers.WhisperForConditionalGeneration(config),
        vars(runtime.args)["gradient_checkpointing"],
    )
    task = Whisper(model, transformers.WhisperFeatureExtractor(), unread, runtime, recomputes, decodes=False)
    rng = np.random.default_rng(0)
    clips = clips_of([rng.standard_normal(900 + 200 * row, np.float32) for row in range(ROWS)], task.audio.reader.rate)
    utterances = [Utterance(clip, [1, 2, 2, 3, 4, 5][: 4 + row % 3]) for row, clip in enumerate(clips)]
    task.train_data = Transcripts(utterances, task.audio)
    return task


WHISPER_TRIAL = Trial("asr (Whisper)", _build_trial)
