"""The `classify` recipe."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from gaudi_core.data.heads import Head
from gaudi_core.data.labels import scan_labelled
from gaudi_core.data.rows import Row
from gaudi_core.data.splits import SCORED
from gaudi_core.recipes.classification import label_names, problem_type, settle_labels
from gaudi_core.recipes.run import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.adapters import add_lora
from gaudi_core.storage.models import load_model
from gaudi_core.training.memory import check_full_training
from gaudi_core.training.row_stream import Feed, RowUpdates
from gaudi_core.training.windows import Checked
from gaudi_vision.arguments import ClassifyArguments
from gaudi_vision.commands.trial import stock_trial, trial
from gaudi_vision.data.images import announce_12_bits, scan
from gaudi_vision.data.splits import hold_out_share, read_image_splits
from gaudi_vision.models.loading import CLASSIFIER, kind_of, load_classifier_config, load_framing
from gaudi_vision.models.resolution import at_resolution, blank_image
from gaudi_vision.models.task import STATIC_KINDS, ImageClassification


def classify(args: ClassifyArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    splits = read_image_splits(args)
    config = load_classifier_config(args)
    kind, framing = kind_of(config, args), load_framing(args, args.image_processor_name, args.image_size)
    splits = settle_labels(config, splits, args)
    if args.do_eval and "eval" not in splits:
        splits = hold_out_share(splits.pop("train"), args, problem_type(config), checkpoint) | splits

    check_full_training(CLASSIFIER.auto_class, config, args, runtime)
    set_seed(args.seed)
    replaces = args.do_train and args.ignore_mismatched_sizes
    model = load_model(args, config, kind, trains=args.do_train, replaces_mismatched=replaces, replaces_head=True)
    if args.image_size is not None:
        model = at_resolution(model, args.image_size, keeps_weights=bool(args.lora_rank))
    if args.do_train and args.lora_rank:
        add_lora(model, kind.head, args, runtime, blank_image(model, framing.size))
    task = ImageClassification(model, framing, runtime, args.gradient_checkpointing, args)
    remembers = not args.dry_run
    check = partial(scan, threads=args.preprocessing_num_workers, hidden=args.disable_tqdm, remembers=remembers)
    pictures, skipped = scan_labelled(splits, label_names(config), check, args, args.seed)
    announce_12_bits([picture for each in pictures.values() for picture in each])
    if args.do_train:
        task.train_data = task.examples(pictures["train"], args.per_device_train_batch_size, trains=True)
    task.eval_data, task.test_data = (
        task.examples(pictures[each], args.per_device_eval_batch_size) if each in pictures else None for each in SCORED
    )
    task.weigh_classes(args)
    stream = None
    if args.do_train and isinstance(head := splits["train"].rows, Head):
        feed = Feed(
            head,
            check=partial(_check_later, threads=args.preprocessing_num_workers),
            examples=lambda usable: task.examples(usable, args.per_device_train_batch_size, trains=True),
        )
        stream = RowUpdates(feed, task, args, runtime, checkpoint, skipped)
    tiny = stock_trial() if runtime.record.kernels["forward"] == "stock" else trial(STATIC_KINDS[type(model)])
    tiny = task.with_own_loss(tiny)
    names: dict[str, Any] = {"package": "gaudi-vision", "pipeline_tag": "image-classification"}
    return run_task(task, args, runtime, checkpoint=checkpoint, skipped=skipped, trial=tiny, stream=stream, **names)


def _check_later(rows: list[Row], threads: int | None) -> Checked:
    pictures, faults = scan(rows, threads, hidden=True)
    announce_12_bits(pictures)
    return Checked(pictures, faults)
