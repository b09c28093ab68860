"""The `classify` recipe."""

from pathlib import Path
from typing import Any

from transformers import set_seed

from gaudi_audio.arguments import ClassifyArguments
from gaudi_audio.clips import Clip, ClipReader
from gaudi_audio.decoding import EXTENSIONS
from gaudi_audio.loading import label_names, load_classifier, load_config, load_extractor, set_labels
from gaudi_audio.task import Classification, make_reader
from gaudi_core.console import notice
from gaudi_core.data.labels import class_names, mark_unknown_labels
from gaudi_core.data.rows import Column, Fault, Layout, Split, report_faults
from gaudi_core.data.sources import Purpose, read_split, sample
from gaudi_core.errors import UserError
from gaudi_core.recipe import run_task
from gaudi_core.runtime.base import Runtime

_AUDIO_COLUMNS = ("audio", "file_name", "file", "path", "filename", "audio_path", "audio_filepath", "file_path", "wav")
_LABEL_COLUMNS = ("label", "labels", "class", "category")


def classify(args: ClassifyArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    splits = _read_splits(args)
    config = load_config(args)
    config.update(args.config_overrides())
    extractor = load_extractor(args, args.feature_extractor_name)
    if args.do_train:
        labels = class_names(splits["train"])
        if set(labels) != set(label_names(config)):  # a head for the same classes keeps its order
            set_labels(config, labels)

    set_seed(args.seed)
    replaces_head = args.do_train and args.ignore_mismatched_sizes
    model = load_classifier(args, config, trains=args.do_train, replaces_mismatched=replaces_head)
    is_frozen = args.freeze_feature_encoder and _freeze_encoder(model)
    reader = make_reader(config, extractor, args.max_length_seconds)
    clips, skipped = _check_clips(splits, label_names(config), reader, args)

    task = Classification(model, extractor, reader, runtime, args.gradient_checkpointing)
    if args.do_train:
        task.train_on(clips["train"], cache_args=args if is_frozen and args.encoder_cache else None)
    if args.do_eval:
        task.eval_data = task.examples(clips["eval"])
    names = {"package": "gaudi-audio", "pipeline_tag": "audio-classification"}
    return run_task(task, args, runtime, checkpoint=checkpoint, skipped=skipped, **names)


def _read_splits(args: ClassifyArguments) -> dict[Purpose, Split]:
    layout = Layout(
        "audio file",
        EXTENSIONS,
        Column.named(args.audio_column_name, _AUDIO_COLUMNS, "--audio_column_name"),
        Column.named(args.label_column_name, _LABEL_COLUMNS, "--label_column_name"),
    )
    if not args.do_eval and (args.validation_dir or args.validation_file):
        notice("The validation data is not used without --do_eval.")
    wanted: dict[Purpose, bool] = {"train": args.do_train, "eval": args.do_eval}
    return {each: read_split(each, args, layout, args.cache_dir, args.token) for each in wanted if wanted[each]}


def _freeze_encoder(model: Any) -> bool:
    """False for a model that has no convolutional encoder."""
    if hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
        return True
    return False


def _check_clips(
    splits: dict[Purpose, Split], labels: list[str], reader: ClipReader, args: ClassifyArguments
) -> tuple[dict[Purpose, list[Clip]], list[Fault]]:
    clips: dict[Purpose, list[Clip]] = {}
    faults: list[Fault] = []
    for purpose, split in splits.items():
        chosen = sample(split, args.max_train_samples if purpose == "train" else args.max_eval_samples, args.seed)
        clips[purpose], found = reader.scan(mark_unknown_labels(chosen.rows, labels), args.disable_tqdm)
        faults += found
    report_faults(faults, args.skip_bad_samples)
    for purpose, usable in clips.items():
        if not usable:
            raise UserError(f"No {purpose} row is left. Mend the rows above.")
        if cropped := sum(map(reader.is_cropped, usable)):
            limit = f"--max_length_seconds {args.max_length_seconds:g}"
            notice(f"{cropped} of {len(usable)} {purpose} clips are cut to {limit}.")
    return clips, faults
