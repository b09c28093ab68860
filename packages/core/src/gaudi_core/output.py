"""The output folder: whether a run may use it, and what it resumes from. Nothing here imports torch."""

import os
import re
import shutil
from pathlib import Path

from gaudi_core.arguments import ModelArguments, TrainingArguments
from gaudi_core.errors import UserError
from gaudi_core.files import PARTIAL_PREFIX

STATE_NAME = "trainer_state.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
SCRATCH_NAME = ".scratch"
"""A task's caches. They outlive a crash, for the resume, and go when the run ends."""

PREDICTIONS_NAME = "eval_predictions.csv"
PER_CLASS_NAME = "eval_per_class.csv"
CONFUSION_NAME = "eval_confusion.csv"
EVALUATION_NAMES = ("eval_results.json", "eval_run.json", PREDICTIONS_NAME, PER_CLASS_NAME, CONFUSION_NAME)

_RESULT_NAMES = ("train_results.json", "all_results.json", "skipped.csv", *EVALUATION_NAMES)
# What a run leaves before its first checkpoint, and so no reason to refuse the next one.
_LEFTOVERS = (SCRATCH_NAME, "runs", "profile", "skipped.csv", ".DS_Store")


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    whole = [folder for folder in folders if (folder / STATE_NAME).exists()]
    return sorted(whole, key=checkpoint_step)


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def check_writable(output: Path, flag: str = "--output_dir") -> None:
    existing = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write to {output}: {existing} is not a writable folder. Choose another {flag}.")


def check_output(args: TrainingArguments) -> Path | None:
    """Refuse a folder where the run would destroy something. Returns the checkpoint to resume, if any."""
    if not (args.do_train or args.do_eval):
        raise UserError("There is nothing to do. Add --do_train, --do_eval or both.")
    output = Path(args.output_dir)
    check_writable(output)
    model = Path(args.model_name_or_path).resolve() if isinstance(args, ModelArguments) else None
    if not args.do_train:
        holds_model = (output / "config.json").exists() or (output / ADAPTER_CONFIG_NAME).exists()
        if holds_model and model != output.resolve() and not args.overwrite_output_dir:
            raise UserError(
                f"{output} holds another model, whose results this evaluation would replace. "
                "Choose another --output_dir, or add --overwrite_output_dir."
            )
        return None
    checkpoints = list_checkpoints(output)
    contents = [path for path in output.glob("*") if not path.name.startswith(PARTIAL_PREFIX)]
    if not (args.overwrite_output_dir or checkpoints) and any(path.name not in _LEFTOVERS for path in contents):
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
        return Path(args.resume_from_checkpoint)
    if not args.overwrite_output_dir:
        return checkpoints[-1] if checkpoints else None
    if model in [folder.resolve() for folder in checkpoints]:
        raise UserError(
            f"--overwrite_output_dir would delete {model}, which is the starting model. Choose another --output_dir."
        )
    return None


def clear_earlier_run(output_dir: Path) -> None:
    """Remove an earlier run's checkpoints and results. Its model stays until the new one replaces it."""
    for folder in list_checkpoints(output_dir):
        shutil.rmtree(folder)
    for name in _RESULT_NAMES:
        (output_dir / name).unlink(missing_ok=True)
