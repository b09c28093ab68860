"""What to type after a run has ended early. It depends on the flags, and on what the folder holds by then."""

import shlex
from pathlib import Path

from gaudi_core.config.arguments import ModelArguments, TrainingArguments
from gaudi_core.storage.checkpoints import list_checkpoints
from gaudi_core.storage.output import is_unused


def way_on(args: TrainingArguments, checkpoint: Path | None, with_other_flags: bool = False) -> str:
    """A sentence. `checkpoint` is this run's newest that can resume."""
    output, is_command = Path(args.output_dir), isinstance(args, ModelArguments)
    checkpoints = list_checkpoints(output)
    if checkpoint is None:
        is_free = not checkpoints and (args.overwrite_output_dir or is_unused(output))
        way = f"run the same command {'again' if is_free else 'with another --output_dir'}"
        return f"No checkpoint can resume this run. To start afresh, {way if is_command else 'run the script again'}."
    is_newest = checkpoints[-1:] == [checkpoint]
    if not is_command:
        return f"To go on, call train(resume_from_checkpoint={is_newest or str(checkpoint)!r})."
    if is_newest and not (args.overwrite_output_dir or args.resume_from_checkpoint or with_other_flags):
        return "To go on, run the same command again."
    return f"To go on, run the same command with --resume_from_checkpoint {shlex.quote(str(checkpoint))}."


def way_afresh(args: TrainingArguments) -> str:
    """What a run that resumes must do instead, as the end of a sentence."""
    if not isinstance(args, ModelArguments):
        return "leave resume_from_checkpoint out"
    unnamed = "remove --resume_from_checkpoint and " * bool(args.resume_from_checkpoint)
    return f"{unnamed}add --overwrite_output_dir or choose another --output_dir"
