"""The `gaudi-report` command."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gaudi_report.compare import describe, find_changes
from gaudi_report.runs import ReportError, Run

_A_RUN = "an output folder, or its all_results.json"


def percentage(word: str) -> float:
    if not (value := float(word.removesuffix("%"))) >= 0:
        raise ValueError
    return value


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gaudi-report")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Print what changed between two runs. Exits with 1 if the second is slower or worse."
    compare = commands.add_parser("compare", help=summary, description=summary)
    for name in ("baseline", "run"):
        compare.add_argument(name, type=Path, metavar=name.upper(), help=_A_RUN)
    for name, default in (("speed", 5), ("quality", 1)):
        flags = f"--max_{name}_loss", f"--max-{name}-loss"
        compare.add_argument(*flags, type=percentage, default=default, metavar="PERCENT", help=f"default: {default}")

    summary = "Draw one or more runs on a page that needs no network."
    html = commands.add_parser("html", help=summary, description=summary)
    html.add_argument("runs", type=Path, nargs="+", metavar="RUN", help=_A_RUN)
    html.add_argument("--output", "-o", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(words)
    try:
        return _compare(args) if args.command == "compare" else _html(args)
    except ReportError as error:
        print(f"gaudi-report: error: {error}", file=sys.stderr)
        return 2


def _compare(args: argparse.Namespace) -> int:
    baseline, run = Run.read(args.baseline), Run.read(args.run)
    changes = find_changes(baseline, run, args.max_speed_loss, args.max_quality_loss)
    print(*describe(changes, baseline, run), sep="\n")
    return int(any(change.fails for change in changes))


def _html(args: argparse.Namespace) -> int:
    from gaudi_report.page import render

    if args.output.suffix.lower() not in (".html", ".htm"):
        raise ReportError(f"--output {args.output} must end in .html, so that it cannot replace a run's own file.")
    page = render([Run.read(path) for path in args.runs])
    target = args.output.resolve()
    partial = target.with_name(f".partial-{target.name}")  # so that a failure leaves the earlier page
    try:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
        partial.replace(target)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise ReportError(f"Cannot write {args.output}: {error.strerror}. Choose another --output.") from error
    print(args.output)
    return 0
