"""The `gaudi-report` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gaudi_report.compare import describe, find_changes
from gaudi_report.runs import ReportError, Run


def percentage(word: str) -> float:
    if not (value := float(word.removesuffix("%"))) >= 0:
        raise ValueError
    return value


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gaudi-report")
    summary = "Print what changed between two runs. Exits with 1 if the second is slower or worse."
    compare = parser.add_subparsers(dest="command", required=True).add_parser(
        "compare", help=summary, description=summary
    )
    for name in ("baseline", "run"):
        compare.add_argument(name, type=Path, metavar=name.upper(), help="an output folder, or its all_results.json")
    for name, default in (("speed", 5), ("quality", 1)):
        flags = f"--max_{name}_loss", f"--max-{name}-loss"
        compare.add_argument(*flags, type=percentage, default=default, metavar="PERCENT", help=f"default: {default}")
    args = parser.parse_args(words)
    try:
        baseline, run = Run.read(args.baseline), Run.read(args.run)
        changes = find_changes(baseline, run, args.max_speed_loss, args.max_quality_loss)
    except ReportError as error:
        print(f"gaudi-report: error: {error}", file=sys.stderr)
        return 2
    print(*describe(changes, baseline, run), sep="\n")
    return int(any(change.fails for change in changes))
