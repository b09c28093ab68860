"""From the data flags to each split's examples, with a word on whatever was cut or left out."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import cast

import numpy as np

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.heads import Head
from gaudi_core.data.provenance import DataRecord, record_data
from gaudi_core.data.rows import Fault, Row, list_faults, report_faults
from gaudi_core.data.splits import Purpose, has_evaluation_data, hold_out, most_rows, read_splits, require_rows
from gaudi_core.training.windows import Checked
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.data.encoding import Encoder, Example, Rendered
from gaudi_llm.data.forms import Cells
from gaudi_llm.data.messages import RowError
from gaudi_llm.data.reading import TextReader

_ROWS_PER_CALL = 1000
_MOST_SHOWN = 1500  # characters


def read_rows(args: TuningArguments) -> dict[Purpose, list[Row]]:
    """Only the splits that the run uses."""
    reader = TextReader(args)
    holds_out = args.do_eval and not has_evaluation_data(args, reader, args.cache_dir, args.token)
    size = getattr(args, "size_valid_set", None)
    flag = "size_valid_set" if size else "validation_split_percentage"
    if holds_out and not getattr(args, flag):
        raise UserError(
            "Evaluation needs data. Give --validation_file or --eval_split_name, "
            "or hold out training rows with --validation_split_percentage 5."
        )
    splits = read_splits(args, reader, holds_out)
    if holds_out:
        if size and isinstance(head := splits["train"].rows, Head):
            splits["train"] = replace(splits["train"], rows=Head.read(head.open_all, size + args.shuffle_buffer))
        total = len(splits["train"].rows)
        count = size or round(args.validation_split_percentage * total / 100)
        if not 0 < count < total:
            raise UserError(f"--{flag} holds out {count} of {total} rows. Choose another share.")
        splits = hold_out(splits.pop("train"), np.arange(total) < count, args, flag) | splits
    for name in sorted(args.given_names() & {"size_valid_set", "validation_split_percentage"}):
        if getattr(args, name) and not (holds_out and name == flag):
            reason = "there is validation data" if args.do_eval else "nothing is evaluated"
            notice(f"--{name} has no effect, since {f'--{flag} is given' if holds_out else reason}.")
    return {purpose: split.rows for purpose, split in splits.items()}


@dataclass
class _Scan:
    examples: list[Example] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    shortened: list[str] = field(default_factory=list)
    unscored: list[Fault] = field(default_factory=list)
    losses: dict[str, list[str]] = field(default_factory=dict)
    """The rows from which the chat template drops something, by what that is."""


def prepare(
    rows: dict[Purpose, list[Row]], encoder: Encoder, args: TuningArguments
) -> tuple[dict[Purpose, list[Example]], list[Fault]]:
    """Each split's examples, and the rows that were left out. A pair gives two examples, the chosen one first."""
    most = {purpose: most_rows(purpose, args) for purpose in rows}
    scans = {
        purpose: _scan(each if args.dataset_concatenation else each[: most[purpose]], encoder, args)
        for purpose, each in rows.items()
    }
    skipped = [fault for scan in scans.values() for fault in scan.faults]
    report_faults(skipped, args.skip_bad_samples)
    for purpose, scan in scans.items():
        _announce_cuts(scan, purpose, args)
        if scan.unscored:
            lines = list_faults(scan.unscored)
            notice(f"Leaving out {len(scan.unscored)} {purpose} rows, which skipped.csv lists:\n  {lines}")
            skipped += scan.unscored
    examples = {purpose: scan.examples for purpose, scan in scans.items()}
    require_rows(examples)
    shown = encoder.show(next(iter(examples.values()))[0].cut(0, args.max_seq_length))
    if len(shown) > _MOST_SHOWN:
        shown = f"{shown[: _MOST_SHOWN // 2]} [...] {shown[-_MOST_SHOWN // 2 :]}"
    if not args.dry_run:  # which shows it with the plan
        say(f"The first example, with what is scored between « and »:\n{shown}\n")
    if args.dataset_concatenation:
        for purpose, each in examples.items():
            if isinstance(rows[purpose], Head):
                examples[purpose] = window_blocks(each, args.max_seq_length)
            else:
                examples[purpose] = _cut_blocks(each, args.max_seq_length, purpose, args.cuts_rows)[: most[purpose]]
        require_rows(examples)
    return examples, skipped


def record_scored(
    purpose: Purpose, rows: Sequence[Row], examples: Sequence[Example], skipped: Sequence[Fault], args: TuningArguments
) -> DataRecord:
    """What `prepare` has made the `examples` of."""
    most, left_out = most_rows(purpose, args), {fault.row for fault in skipped}
    used = [row for row in (rows if args.dataset_concatenation else rows[:most]) if row.name not in left_out]
    remarks = [f"the first {most} blocks"] * (args.dataset_concatenation and len(examples) == most)
    remarks += ["answers only"] * (not args.train_on_inputs and any(row.target not in ("text", "pair") for row in used))
    return record_data(purpose, args, used, remarks)


def check_later(rows: Sequence[Row], encoder: Encoder, args: TuningArguments) -> Checked:
    """The later rows of a stream."""
    scan = _scan(rows, encoder, args)
    _announce_cuts(scan, "train", args)
    return Checked(scan.examples, scan.faults, scan.unscored)


def window_blocks(examples: Sequence[Example], size: int) -> list[Example]:
    """The tokens after a window's last full block make a shorter one, so that none is lost."""
    if not examples:
        return []
    joined = Example(*map(np.concatenate, zip(*examples, strict=True)))
    blocks = (joined.cut(start, start + size) for start in range(0, len(joined.ids), size))
    return [block for block in blocks if block.scored.any()]


def _announce_cuts(scan: _Scan, purpose: Purpose, args: TuningArguments) -> None:
    for lost, rows_with_it in scan.losses.items():
        names = listing(rows_with_it, 3, "; ")
        notice(f"The chat template leaves out {lost} in {len(rows_with_it)} {purpose} rows: {names}.")
    if scan.truncated:
        limit, names = f"--max_seq_length {args.max_seq_length}", listing(scan.truncated, 3, "; ")
        notice(f"{len(scan.truncated)} {purpose} rows are cut to {limit}, and so have no EOS: {names}.")
    if scan.shortened:
        names = listing(scan.shortened, 3, "; ")
        notice(f"--max_prompt_length cuts off the beginning of {len(scan.shortened)} {purpose} rows: {names}.")


def _scan(rows: Sequence[Row], encoder: Encoder, args: TuningArguments) -> _Scan:
    scan = _Scan()
    for start in range(0, len(rows), _ROWS_PER_CALL):
        rendered: list[tuple[str, list[Rendered]]] = []
        for row in rows[start : start + _ROWS_PER_CALL]:
            try:
                if row.fault:
                    raise RowError(row.fault)
                cells = cast(Cells, row.load())
                sides = [encoder.render(each) for each in cells.get("sides", [cells])]
                if args.cuts_rows:
                    sides = encoder.abridge(sides, args.max_seq_length, getattr(args, "max_prompt_length", None))
                rendered.append((row.name, sides))
                for lost in dict.fromkeys(lost for side in sides for lost in side.losses):
                    scan.losses.setdefault(lost, []).append(row.name)
            except RowError as error:
                scan.faults.append(Fault(row.name, str(error)))
        encoded = iter(encoder.encode([side for _, sides in rendered for side in sides]))
        for name, sides in rendered:
            _fit_window(scan, name, list(islice(encoded, len(sides))), args)
    return scan


def _fit_window(scan: _Scan, name: str, wholes: list[Example], args: TuningArguments) -> None:
    """Add a row's one example, or a pair's two."""
    prompt = min(int(each.scored.argmax()) if len(each.ids) else 0 for each in wholes)
    start = max(0, prompt - (getattr(args, "max_prompt_length", None) or prompt))
    end = start + args.max_seq_length if args.cuts_rows else sys.maxsize
    examples, limit = [whole.cut(start, end) for whole in wholes], f"--max_seq_length {args.max_seq_length}"
    if not args.cuts_rows:  # all of it goes into blocks, as context if for nothing else
        scan.examples += wholes
    elif not all(each.scored.any() for each in examples):
        reason = f"its prompt fills {limit}" if all(each.scored[1:].any() for each in wholes) else "it has no answer"
        scan.unscored.append(Fault(name, f"nothing to score, as {reason}"))
    elif len(examples) == 2 and np.array_equal(examples[0].ids, examples[1].ids):
        scan.unscored.append(Fault(name, f"its two answers have the same tokens within {limit}"))
    else:
        scan.truncated += [name] * any(len(whole.ids) > end for whole in wholes)
        scan.shortened += [name] * (start > 0)
        # Inside a block, a row's first token does follow something.
        examples[0].scored[0] = args.dataset_concatenation and wholes[0].scored[0]
        scan.examples += examples


def _cut_blocks(examples: Sequence[Example], size: int, purpose: Purpose, keeps_all: bool) -> list[Example]:
    joined = Example(*map(np.concatenate, zip(*examples, strict=True)))
    count, rest = divmod(len(joined.ids), size)
    if not count:
        raise UserError(
            f"The {purpose} rows have {rest} tokens, which do not fill one block of {size}. "
            "Make the blocks smaller, or do not join the rows."
        )
    say(f"The {len(examples)} {purpose} rows make {count} blocks. The {rest} tokens after the last are not used.")
    blocks = [joined.cut(start, start + size) for start in range(0, count * size, size)]
    # Where rows are cut first, checkpoints count on every block's place.
    kept = [block for block in blocks if keeps_all or block.scored.any()]
    if len(kept) < count:
        notice(f"Leaving out {count - len(kept)} {purpose} blocks, in which nothing is scored.")
    require_rows({purpose: kept})
    return kept
