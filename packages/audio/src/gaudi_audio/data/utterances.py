"""Checking clips and their transcripts before training. No row goes without a word."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.vocabulary import Vocabulary, apply_orthography
from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.rows import Fault, Row

# Accents that an English vocabulary lacks cost a few percent. Another script costs nearly all.
_MOST_LOST_LETTERS = 1 / 3


@dataclass(frozen=True, slots=True)
class Utterance:
    """A clip with the token ids of its transcript."""

    clip: Clip
    target: list[int]


@dataclass
class CheckedSplit:
    """A split's rows, sorted into usable, faulty, and too long or too short."""

    utterances: list[Utterance] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    outside_limits: list[Fault] = field(default_factory=list)


def encode_transcripts(
    rows: Sequence[Row], purpose: str, vocabulary: Vocabulary, args: AsrArguments
) -> dict[Row, list[int]]:
    lacking: Counter[str] = Counter()
    texts = {row: apply_orthography(row.target, args) for row in rows if not row.fault}
    targets = {row: vocabulary.encode(text, lacking) for row, text in texts.items()}
    counts = listing([f"{character!r} x{count}" for character, count in lacking.most_common()], 30)
    letters = sum(_is_letter(character) for text in texts.values() for character in text)
    lost = sum(count for character, count in lacking.items() if _is_letter(character))
    if lost > _MOST_LOST_LETTERS * letters:
        raise UserError(
            f"The vocabulary lacks {lost / letters:.0%} of the letters in the {purpose} transcripts: {counts}.\n"
            "Add --new_vocabulary to build one from the training text, or give --tokenizer_name_or_path."
        )
    if lacking:
        notice(f"Removed from the {purpose} transcripts, since the vocabulary lacks them: {counts}.")
    if vocabulary.joins_words:
        notice(
            "As in the stock tokenizer, a space beside an entry of several letters gets no id, "
            "so such words are joined in the targets and the references."
        )
    announce_empty([row.name for row, target in targets.items() if not target], purpose)
    for row, target in targets.items() if args.verbose_logging else ():
        if (spelt := vocabulary.decode(target, merge_repeats=False)) != row.target:
            say(f"{row.name}: {row.target!r} becomes {spelt!r}")
    return targets


def mark_unspellable(row: Row, vocabulary: Vocabulary, args: AsrArguments) -> Row:
    """What `encode_transcripts` asks of a whole split, a stream asks of each row."""
    lacking: Counter[str] = Counter()
    vocabulary.encode(text := apply_orthography(row.target, args), lacking)
    lost = [character for character in lacking.elements() if _is_letter(character)]
    if row.fault or len(lost) <= _MOST_LOST_LETTERS * sum(map(_is_letter, text)):
        return row
    letters = listing(list(map(repr, dict.fromkeys(lost))))
    return replace(row, fault=f"the vocabulary lacks {letters}, and so much of its transcript")


def _is_letter(character: str) -> bool:
    return unicodedata.category(character).startswith("L")


def check_split(
    rows: Sequence[Row],
    targets: dict[Row, list[int]],
    reader: ClipReader,
    frames: Callable[[int], int],
    args: AsrArguments,
    is_later: bool = False,
) -> CheckedSplit:
    """`frames` gives the model's output frames for a number of samples. A stream's later rows are checked unseen."""
    # A short clip is judged below, since one under --min_duration_in_seconds is no fault.
    threads, remembers = args.preprocessing_num_workers, not (args.dry_run or is_later)
    clips, faults = replace(reader, min_samples=0).scan(rows, threads, is_later or args.disable_tqdm, remembers)
    checked, unalignable = CheckedSplit(faults=faults), []
    for clip in clips:
        name, target, seconds = clip.row.name, targets[clip.row], clip.samples / reader.rate
        if fault := outside_limits(name, seconds, args):
            checked.outside_limits.append(fault)
            continue
        overflow = _overflow(target, frames(clip.samples))
        if reason := reader.shortness(clip.samples) or (None if args.ctc_zero_infinity else overflow):
            checked.faults.append(Fault(name, reason))
        else:
            unalignable += [name] * bool(overflow)
            checked.utterances.append(Utterance(clip, target))
    if unalignable:
        notice(f"Too long for their clips, so --ctc_zero_infinity gives them no loss: {listing(unalignable, 5)}.")
    return checked


def _overflow(target: list[int], frames: int) -> str | None:
    needed = len(target) + sum(first == second for first, second in pairwise(target))  # a blank parts each repeat
    return (
        f"its transcript is too long for the clip: it needs {needed} frames, and has {frames}"
        if needed > frames
        else None
    )


def outside_limits(name: str, seconds: float, args: AsrArguments) -> Fault | None:
    if args.min_duration_in_seconds <= seconds <= args.max_duration_in_seconds:
        return None
    limit = "max" if seconds > args.max_duration_in_seconds else "min"
    return Fault(name, f"it lasts {seconds:.4g} s, past --{limit}_duration_in_seconds")


def announce_empty(names: Sequence[str], purpose: str) -> None:
    if names:
        notice(
            f"{len(names)} of the {purpose} transcripts are or become empty, and count as silence: {listing(names, 5)}."
        )
