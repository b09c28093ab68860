"""The `classify` recipe."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from gaudi_audio.arguments import ClassifyArguments
from gaudi_audio.commands.trial import trial
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.splits import read_audio_splits
from gaudi_audio.models.classification import Classification
from gaudi_audio.models.loading import CLASSIFIER, adapt, load_extractor
from gaudi_audio.models.task import make_reader
from gaudi_core.common.console import notice
from gaudi_core.data.heads import Head
from gaudi_core.data.labels import scan_labelled
from gaudi_core.data.rows import Column, Fault, Row, Split
from gaudi_core.data.splits import SCORED, Purpose
from gaudi_core.recipes.classification import label_names, settle_labels
from gaudi_core.recipes.run import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_config, load_model
from gaudi_core.training.memory import check_full_training
from gaudi_core.training.row_stream import Feed, RowUpdates
from gaudi_core.training.windows import Checked

_LABEL_COLUMNS = ("label", "labels", "class", "category")


def classify(args: ClassifyArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    splits = read_audio_splits(args, Column.named(args.label_column_name, _LABEL_COLUMNS, "--label_column_name"))
    config = load_config(args, CLASSIFIER)
    config.update(args.config_overrides())
    extractor = load_extractor(args, args.feature_extractor_name)
    extractor.max_length_seconds = args.max_length_seconds  # saved with it, so that predict crops as evaluation did
    splits = settle_labels(config, splits, args)

    check_full_training(CLASSIFIER.auto_class, config, args, runtime)
    set_seed(args.seed)
    replaces_head = args.do_train and args.ignore_mismatched_sizes
    model = load_model(args, config, CLASSIFIER, trains=args.do_train, replaces_mismatched=replaces_head)
    reader = make_reader(config, extractor, args.max_length_seconds)
    clips, skipped = _check_clips(splits, label_names(config), reader, args)

    adapt(model, CLASSIFIER, extractor, args, runtime)
    task = Classification(model, extractor, reader, runtime, args.gradient_checkpointing)
    if args.do_train:
        task.train_on(task.examples(clips["train"]), args, args.freeze_feature_encoder)
    task.eval_data, task.test_data = (task.examples(clips[each]) if each in clips else None for each in SCORED)
    task.weigh_classes(args)
    stream = None
    if args.do_train and isinstance(head := splits["train"].rows, Head):
        feed = Feed(head, partial(_check_later, reader=reader, args=args), task.examples)
        stream = RowUpdates(feed, task, args, runtime, checkpoint, skipped)
    tiny = None if runtime.record.kernels["forward"] == "stock" else task.with_own_loss(trial("classify", config))
    names: dict[str, Any] = {"package": "gaudi-audio", "pipeline_tag": "audio-classification"}
    return run_task(task, args, runtime, checkpoint=checkpoint, skipped=skipped, trial=tiny, stream=stream, **names)


def _check_clips(
    splits: dict[Purpose, Split], labels: list[str], reader: ClipReader, args: ClassifyArguments
) -> tuple[dict[Purpose, list[Clip]], list[Fault]]:
    remembers = not args.dry_run
    scan = partial(reader.scan, threads=args.preprocessing_num_workers, hidden=args.disable_tqdm, remembers=remembers)
    clips, faults = scan_labelled(splits, labels, scan, args, args.seed)
    for purpose, usable in clips.items():
        _announce_crops(usable, purpose, reader, args)
    return clips, faults


def _check_later(rows: list[Row], reader: ClipReader, args: ClassifyArguments) -> Checked:
    clips, faults = reader.scan(rows, args.preprocessing_num_workers, hidden=True)
    _announce_crops(clips, "train", reader, args)
    return Checked(clips, faults)


def _announce_crops(clips: list[Clip], purpose: Purpose, reader: ClipReader, args: ClassifyArguments) -> None:
    if cropped := sum(map(reader.is_cropped, clips)):
        limit = f"--max_length_seconds {args.max_length_seconds:g}"
        notice(f"{cropped} of {len(clips)} {purpose} clips are cut to {limit}.")
