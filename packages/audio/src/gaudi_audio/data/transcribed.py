"""What both kinds of speech recogniser do with their rows, before and after their own checks."""

from collections.abc import Mapping, Sequence

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.data.splits import read_audio_splits
from gaudi_audio.data.utterances import CheckedSplit, Utterance
from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import listing
from gaudi_core.data.rows import Column, Fault, Row, report_faults
from gaudi_core.data.splits import Purpose, most_rows, require_rows

_TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript", "normalized_text")


def read_transcribed(args: AsrArguments) -> dict[Purpose, list[Row]]:
    splits = read_audio_splits(args, Column.named(args.text_column_name, _TEXT_COLUMNS, "--text_column_name"), False)
    for purpose, split in splits.items():
        del split.rows[most_rows(purpose, args) or len(split.rows) :]  # in place, as they may be a stream's `Head`
    return {purpose: split.rows for purpose, split in splits.items()}


def settle_rows(
    checked: Mapping[Purpose, CheckedSplit], rows: Mapping[Purpose, Sequence[Row]], args: AsrArguments
) -> tuple[dict[Purpose, list[Utterance]], list[Fault]]:
    """Stop at faults, and say what is left out. Returns the usable rows and the others."""
    skipped = [fault for split in checked.values() for fault in split.faults]
    report_faults(skipped, args.skip_bad_samples)
    for purpose, split in checked.items():
        if split.outside_limits:
            limits = f"{args.min_duration_in_seconds:g} to {args.max_duration_in_seconds:g} s"
            notice(
                f"Leaving out {len(split.outside_limits)} of {len(rows[purpose])} {purpose} rows that do not last "
                f"{limits}, which skipped.csv lists: {listing([fault.row for fault in split.outside_limits], 3)}."
            )
            skipped += split.outside_limits
    utterances = {purpose: split.utterances for purpose, split in checked.items()}
    require_rows(utterances)
    if args.preprocessing_only:
        say(f"The data is usable: {', '.join(f'{len(each)} {purpose} rows' for purpose, each in utterances.items())}")
    return utterances, skipped
