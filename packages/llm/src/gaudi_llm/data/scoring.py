"""Whether a run scores its rows' prompts, or only their answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gaudi_core.common.console import notice
from gaudi_core.data.rows import Row
from gaudi_core.data.splits import Purpose
from gaudi_core.storage.checkpoints import saved_settings
from gaudi_llm.arguments import TuningArguments


def settle_scoring(rows: Mapping[Purpose, Sequence[Row]], args: TuningArguments, checkpoint: Path | None) -> None:
    """Sets `--train_on_inputs` where the rows decide, as in `sft`. Plain text and tokens have no answers."""
    has_answers = any(row.target != "text" for each in rows.values() for row in each if not row.fault)
    if args.train_on_inputs is None:
        args.train_on_inputs = not has_answers
        # Such a checkpoint is refused by its data's fingerprint, which cannot name the flag.
        if has_answers and checkpoint and "--train_on_inputs" not in saved_settings(checkpoint):
            notice(f"Only the answers are scored. If {checkpoint} scored the prompts too, add --train_on_inputs True.")
    elif not (has_answers or args.train_on_inputs):
        notice("--train_on_inputs False has no effect on plain text or tokens, which have no prompt.")
    elif has_answers and args.train_on_inputs and "train_on_inputs" not in args.given_names():
        notice(
            "The prompts are scored too, and training teaches the model to write them. "
            "--train_on_inputs False scores only the answers, which suits most tasks."
        )
