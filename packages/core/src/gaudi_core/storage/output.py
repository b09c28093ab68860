"""The output folder: whether a run may use it, and what it resumes from. Nothing here imports torch."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gaudi_core.common.console import is_main_process, notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import PARTIAL_PREFIX, finish_replacing
from gaudi_core.config.arguments import ModelArguments, TrainingArguments
from gaudi_core.config.lora import LoraArguments
from gaudi_core.storage.checkpoints import (
    STATE_NAME,
    find_damage,
    list_checkpoints,
    newest_whole_checkpoint,
)

__all__ = ["ADAPTER_CONFIG_NAME", "PREDICTIONS_NAME", "SCRATCH_NAME", "check_output", "check_writable"]

ADAPTER_CONFIG_NAME = "adapter_config.json"
ADAPTED_CONFIG_NAME = "model_config.json"
"""Of the model that an adapter makes. Under its usual name, transformers would take the folder for a whole model."""
SCRATCH_NAME = ".scratch"
"""A task's caches. They outlive a crash, for the resume, and go when the run ends."""

PREDICTIONS_NAME = "eval_predictions.csv"
PER_CLASS_NAME = "eval_per_class.csv"
CONFUSION_NAME = "eval_confusion.csv"
CONFUSION_PAIRS_NAME = "eval_confusion_pairs.csv"
THUMBNAILS_NAME = "eval_thumbnails.json"
TABLE_NAMES = (PREDICTIONS_NAME, PER_CLASS_NAME, CONFUSION_NAME, CONFUSION_PAIRS_NAME, THUMBNAILS_NAME)
EVALUATIONS_NAME = "evaluations"
"""Has a folder of results for each set of data besides the run's own."""

CARD_NAMES = ("README.md", "model_card.md")
"""The second is for a folder whose README.md is a user's own."""
WEIGHTS_PREFIX = "weights-"
"""Of a folder with the model of a step whose checkpoint had no room."""

# What a run leaves before its first checkpoint, and so no reason to refuse the next one.
_LEFTOVERS = (SCRATCH_NAME, "runs", "profile", "skipped.csv", ".DS_Store")


@contextmanager
def locked(output_dir: Path) -> Iterator[None]:
    """Keep other runs out. The lock is on the folder itself, and goes with its process however that ends."""
    descriptor = os.open(output_dir, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is using {output_dir}. Wait for it, or choose another --output_dir."
            ) from None
        except OSError as error:
            notice(f"{output_dir} cannot be locked ({error.strerror}), so take care that no other run uses it.")
        finish_replacing(output_dir)
        yield
    finally:
        os.close(descriptor)


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / ADAPTER_CONFIG_NAME).exists()


def is_unused(output: Path) -> bool:
    names = (path.name for path in output.glob("*"))
    return all(name in _LEFTOVERS or name.startswith((PARTIAL_PREFIX, WEIGHTS_PREFIX)) for name in names)


def check_writable(output: Path, flag: str = "--output_dir") -> None:
    """Refuse a folder that cannot be made or written to. It need not exist yet."""
    existing = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write to {output}: {existing} is not a writable folder. Choose another {flag}.")


def check_output(args: TrainingArguments) -> Path | None:
    """Refuse a folder where the run would destroy something. Returns the checkpoint to resume, if any."""
    if not (args.do_train or args.do_eval or args.do_predict):
        raise UserError("There is nothing to do. Add --do_train, --do_eval or --do_predict.")
    if args.hub_model_id and not args.push_to_hub:
        notice("--hub_model_id has no effect without --push_to_hub.")
    output = Path(args.output_dir)
    check_writable(output)
    if output.exists() and is_main_process() and not getattr(args, "dry_run", False):
        with locked(output):  # only to find out now, before the slow part
            pass
    model = (
        Path(args.model_name_or_path).resolve()
        if isinstance(args, ModelArguments) and args.model_name_or_path
        else None
    )
    if not args.do_train:
        if args.push_to_hub and model != output.resolve():
            raise UserError("--push_to_hub needs a model in --output_dir. Add --do_train, or remove the flag.")
        if holds_model(output) and model != output.resolve() and not args.overwrite_output_dir:
            raise UserError(
                f"{output} holds another model, whose results this evaluation would replace. "
                "Choose another --output_dir, or add --overwrite_output_dir."
            )
        return None
    linked = (file.resolve().parent for file in model.glob("*.safetensors")) if model else ()
    if output.resolve() in (model, *linked):
        raise UserError(
            f"{output} is the starting model, which the new one would replace. Choose another --output_dir."
        )
    if isinstance(args, LoraArguments):  # the two would load as one model
        kinds = [("a whole model", "config.json"), ("an adapter", ADAPTER_CONFIG_NAME)]
        (other, its_file), (made, _) = kinds if args.lora_rank else kinds[::-1]
        if (output / its_file).exists():
            raise UserError(f"{output} holds {other}, and this run makes {made}. Choose another --output_dir.")
    checkpoints = list_checkpoints(output)
    if not (args.overwrite_output_dir or checkpoints or is_unused(output)):
        raise UserError(
            f"{output} is not empty and has no checkpoint to resume. "
            "Choose another --output_dir, or add --overwrite_output_dir."
        )
    if args.resume_from_checkpoint:
        if not Path(args.resume_from_checkpoint, STATE_NAME).exists():
            raise UserError(
                f"--resume_from_checkpoint {args.resume_from_checkpoint} has no {STATE_NAME}. "
                "Name a checkpoint-N folder."
            )
        if damage := find_damage(Path(args.resume_from_checkpoint)):
            raise UserError(f"{args.resume_from_checkpoint} is damaged: {damage}. Name an earlier checkpoint.")
        return Path(args.resume_from_checkpoint)
    if not args.overwrite_output_dir:
        return newest_whole_checkpoint(output, "choose another --output_dir, or add --overwrite_output_dir")
    if model and any(model.is_relative_to(folder.resolve()) for folder in checkpoints):
        raise UserError(
            f"--overwrite_output_dir would delete {model}, which is the starting model. Choose another --output_dir."
        )
    return None
