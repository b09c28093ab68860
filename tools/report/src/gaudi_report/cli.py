"""The `gaudi-report` command."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gaudi_report.compare import describe_better, describe_changes, describe_differences, find_changes
from gaudi_report.ranking import rank
from gaudi_report.runs import ReportError, Run, names_of, read_finished
from gaudi_report.terminal import describe_ranking, printable

_A_RUN = "an output folder, or its all_results.json"
_METRIC = "metric to rank by, such as test_wer (default: the runs' --metric_for_best_model, else the main one)"
_MOST_LOSS = {"speed": 5.0, "quality": 1.0}


def percentage(word: str) -> float:
    if not (value := float(word.removesuffix("%"))) >= 0:
        raise ValueError
    return value


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gaudi-report")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Rank runs by quality. Of two, print what changed, and exit with 1 if the second is slower or worse."
    compare = commands.add_parser("compare", help=summary, description=summary)
    compare.add_argument("baseline", type=Path, metavar="RUN", help=f"{_A_RUN}; of two runs, the baseline")
    compare.add_argument(
        "run", type=Path, nargs="*", default=[], metavar="RUN", help="more runs to compare with the first"
    )
    for name, default in _MOST_LOSS.items():
        flags = f"--max_{name}_loss", f"--max-{name}-loss"
        meaning = f"how much {name} the second of two runs may lose before the command fails (default: {default})"
        compare.add_argument(*flags, type=percentage, metavar="PERCENT", help=meaning)

    summary = "Draw one or more runs on a page that needs no network."
    html = commands.add_parser("html", help=summary, description=summary)
    html.add_argument("runs", type=Path, nargs="+", metavar="RUN", help=_A_RUN)
    html.add_argument(
        "--output",
        "-o",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="the page to write (default: report.html)",
    )
    for command in (compare, html):
        command.add_argument("--metric", metavar="NAME", help=_METRIC)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(words)  # argparse leaves over the runs that follow a flag
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    paths = [*([args.baseline, *args.run] if args.command == "compare" else args.runs), *map(Path, rest)]
    try:
        return (_html if args.command == "html" else _compare if len(paths) == 2 else _rank)(paths, args)
    except ReportError as error:
        print(f"gaudi-report: error: {printable(str(error))}", file=sys.stderr)
        return 2


def _compare(paths: Sequence[Path], args: argparse.Namespace) -> int:
    ranking = rank(dict(zip(names_of(paths), map(Run.read, paths), strict=True)), args.metric)
    speed, quality = (_MOST_LOSS | _given_limits(args)).values()
    changes = find_changes(ranking, speed, quality, is_asked=args.metric is not None)
    _print([*describe_changes(changes), "", *describe_better(ranking, changes), *ranking.cautions(), ""])
    _print(describe_differences(*ranking.runs.values()))
    if any(change.fails for change in changes):
        return 1
    if all(change.is_of_other_data for change in changes if change.allowed_loss is not None):
        raise ReportError("Nothing could be compared. Evaluate both runs on the same data.")
    return 0


def _rank(paths: Sequence[Path], args: argparse.Namespace) -> int:
    if limits := _given_limits(args):
        raise ReportError(f"--max_{min(limits)}_loss is for a baseline and one run, not {len(paths)}. Name two runs.")
    runs, unfinished = read_finished(paths)
    ranking = rank(runs, args.metric)
    notes = [*ranking.cautions(), *unfinished]
    _print([*describe_ranking(ranking), *[""] * bool(notes), *notes])
    return 0


def _given_limits(args: argparse.Namespace) -> dict[str, float]:
    return {name: value for name in _MOST_LOSS if (value := getattr(args, f"max_{name}_loss")) is not None}


def _print(lines: Iterable[str]) -> None:
    print(*map(printable, lines), sep="\n")


def _html(paths: Sequence[Path], args: argparse.Namespace) -> int:
    from gaudi_report.page import render

    if args.output.suffix.lower() not in (".html", ".htm"):
        raise ReportError(f"--output {args.output} must end in .html, so that it cannot replace a run's own file.")
    runs, unfinished = read_finished(paths)
    page = render(rank(runs, args.metric), unfinished)
    for note in unfinished:
        print(f"gaudi-report: {printable(note)}", file=sys.stderr)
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
