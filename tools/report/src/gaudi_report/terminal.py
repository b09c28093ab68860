"""A ranking as lines of text."""

from collections.abc import Iterator

from gaudi_report.ranking import Ranking


def printable(text: str) -> str:
    """With the characters spelt out on which a terminal would act."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def describe_ranking(ranking: Ranking) -> Iterator[str]:
    columns, arguments, groups = ranking.columns(), ranking.arguments(), ranking.groups()
    best = {name: run.best_checkpoint() for name, run in ranking.runs.items()}
    header = ["rank", "run", *columns, "best checkpoint", "arguments that differ"]
    rows = {
        name: [
            str(place or "-"),
            printable(name),
            *(f"{results[key]:.5g}" if key in results else "-" for key in columns),
            printable(best[name]) or "-",
            " ".join(f"{key}={value}" for key, value in arguments[name].items()) or "-",
        ]
        for group in groups
        for name, place in group.places.items()
        for results in [ranking.runs[name].results]
    }
    widths = [max(map(len, cells)) for cells in zip(header, *rows.values(), strict=True)]

    def line(cells: list[str]) -> str:
        return "  ".join(map(str.ljust, cells, widths)).rstrip()

    yield from (f"Ranked by {ranking.criterion}.", "", line(header))
    for group in groups:
        if group.title:
            yield f"{group.title}:"
        yield from (line(rows[name]) for name in group.places)
