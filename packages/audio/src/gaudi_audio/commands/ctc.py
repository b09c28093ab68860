"""The `asr` recipe for a CTC model."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.commands.trial import trial
from gaudi_audio.data.clips import ClipReader
from gaudi_audio.data.frames import output_frames
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.data.scoring import load_metrics
from gaudi_audio.data.transcribed import read_transcribed, settle_rows
from gaudi_audio.data.utterances import Utterance, check_split, encode_transcripts, mark_unspellable
from gaudi_audio.data.vocabulary import Vocabulary, apply_orthography, choose_vocabulary, has_ctc_head
from gaudi_audio.models.languages import load_for_language, require_adapters
from gaudi_audio.models.loading import RECOGNIZER, adapt, has_setting, load_extractor
from gaudi_audio.models.recognition import Recognition, TranscribedClips
from gaudi_audio.models.task import make_reader
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.data.heads import Head
from gaudi_core.data.rows import Fault, Row
from gaudi_core.data.splits import SCORED, Purpose
from gaudi_core.recipes.run import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_model
from gaudi_core.training.memory import check_full_training
from gaudi_core.training.row_stream import Feed, RowUpdates
from gaudi_core.training.windows import Checked


def fine_tune_ctc(args: AsrArguments, config: Any, runtime: Runtime, checkpoint: Path | None) -> dict[str, float]:
    args.settle_for_ctc()
    rows, other_metrics = read_transcribed(args), load_metrics(args)
    _check_flags(args, config)
    config.update(args.config_overrides())
    extractor = load_extractor(args, args.feature_extractor_name)
    texts = (apply_orthography(row.target, args) for row in rows.get("train", ()) if not row.fault)
    vocabulary, is_other = choose_vocabulary(args, config, texts)

    if language := args.target_language:
        set_seed(args.seed)
        model = load_for_language(args, config, language, vocabulary.tokenizer, trains=args.do_train, is_other=is_other)
    else:
        model = _load_for_vocabulary(args, config, vocabulary, runtime, replaces_head=is_other and has_ctc_head(config))
    reader = make_reader(config, extractor)
    conv = output_frames(model, extractor)
    utterances, skipped = _check_rows(rows, vocabulary, reader, conv, args)
    if args.preprocessing_only:
        return {}

    adapt(model, RECOGNIZER, extractor, args, runtime)
    task = Recognition(
        model, extractor, vocabulary, reader, runtime, args.gradient_checkpointing, other_metrics, language
    )
    if args.do_train:
        task.train_on(TranscribedClips(task, utterances["train"]), args, args.freeze_feature_encoder)
    task.eval_data, task.test_data = (
        TranscribedClips(task, utterances[each]) if each in utterances else None for each in SCORED
    )
    stream = None
    if isinstance(head := rows.get("train"), Head):
        check = partial(_check_later, vocabulary=vocabulary, reader=reader, conv=conv, args=args)
        stream = RowUpdates(
            Feed(head, check, partial(TranscribedClips, task)), task, args, runtime, checkpoint, skipped
        )
    tiny = None if runtime.record.kernels["forward"] == "stock" else trial("asr", config)
    names: dict[str, Any] = {"package": "gaudi-audio", "pipeline_tag": "automatic-speech-recognition"}
    return run_task(task, args, runtime, checkpoint=checkpoint, skipped=skipped, trial=tiny, stream=stream, **names)


def _check_flags(args: AsrArguments, config: Any) -> None:
    if args.add_adapter and not has_setting(config, "add_adapter"):
        raise UserError(f"A {config.model_type} model has no convolutional adapter. Remove --add_adapter.")
    if args.target_language is None:
        return
    if not re.fullmatch(r"\w[\w.-]*", args.target_language):
        raise UserError(f"--target_language {args.target_language!r} names a file. Give a code such as tur.")
    require_adapters(config, args.target_language, args)
    others = {"--add_adapter": args.add_adapter, "--lora_rank": args.lora_rank}
    others["--no_freeze_feature_encoder"] = not args.freeze_feature_encoder
    if flag := next(filter(others.get, others), None):
        raise UserError(f"--target_language trains only that language's adapter layers and head. Remove {flag}.")


def _load_for_vocabulary(
    args: AsrArguments, config: Any, vocabulary: Vocabulary, runtime: Runtime, replaces_head: bool
) -> Any:
    tokenizer = vocabulary.tokenizer
    if replaces_head and not args.do_train:
        raise UserError(
            f"{args.model_name_or_path} was trained for another vocabulary. Add --do_train, or use its own."
        )
    keeps_head = has_ctc_head(config) and not replaces_head
    # A tokenizer appends start and end tokens that a trained head may have no rows for.
    if not (keeps_head and config.vocab_size >= tokenizer.vocab_size):
        config.vocab_size = len(tokenizer)
    config.pad_token_id = tokenizer.pad_token_id
    if not keeps_head:
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    check_full_training(RECOGNIZER.auto_class, config, args, runtime)  # only now: w2v-BERT has no size before
    set_seed(args.seed)
    resizes = args.do_train and (replaces_head or args.ignore_mismatched_sizes)
    model = load_model(args, config, RECOGNIZER, trains=args.do_train, replaces_mismatched=resizes)
    if replaces_head:  # also one of the same size, whose rows stand for other characters
        notice("The checkpoint's head was trained for another vocabulary, and is replaced.")
        head = model.lm_head if hasattr(model, "lm_head") else model.ctc_head
        torch.nn.init.normal_(head.weight, std=getattr(config, "initializer_range", 0.02))
        torch.nn.init.zeros_(head.bias)
    return model


def _check_rows(
    rows: dict[Purpose, list[Row]], vocabulary: Vocabulary, reader: ClipReader, conv: ConvStack, args: AsrArguments
) -> tuple[dict[Purpose, list[Utterance]], list[Fault]]:
    # All transcripts first: a wrong vocabulary shows at once, where decoding the audio takes a while.
    targets = {purpose: encode_transcripts(each, purpose, vocabulary, args) for purpose, each in rows.items()}
    checked = {
        purpose: check_split(each, targets[purpose], reader, conv.frames, args) for purpose, each in rows.items()
    }
    return settle_rows(checked, rows, args)


def _check_later(
    rows: list[Row], vocabulary: Vocabulary, reader: ClipReader, conv: ConvStack, args: AsrArguments
) -> Checked:
    rows = [mark_unspellable(row, vocabulary, args) for row in rows]
    targets = encode_transcripts(rows, "train", vocabulary, args)
    checked = check_split(rows, targets, reader, conv.frames, args, is_later=True)
    return Checked(checked.utterances, checked.faults, checked.outside_limits)
