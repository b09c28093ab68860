"""The first rows of a stream, on which a recipe prepares itself as it would on a whole split."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from gaudi_core.data.rows import Row

__all__ = ["Head"]


class Head(list[Row]):
    """Under `--streaming`, the rows of the training split are one of these."""

    def __init__(self, rows: Iterable[Row], open_all: Callable[[], Iterator[Row]]) -> None:
        super().__init__(rows)
        self.open_all = open_all
        """Reads the stream from its first row."""

    @classmethod
    def read(cls, open_all: Callable[[], Iterator[Row]], count: int) -> "Head":
        return cls(islice(open_all(), count), open_all)

    def without(self, places: Iterable[int]) -> "Head":
        gone, open_all = set(places), self.open_all

        def kept(rows: Iterable[Row]) -> Iterator[Row]:
            return (row for place, row in enumerate(rows) if place not in gone)

        return Head(kept(self), lambda: kept(open_all()))

    def first(self, most: int | None) -> "Head":
        """Of a stream that ends after `most` rows."""
        open_all = self.open_all
        return Head(self[:most], lambda: islice(open_all(), most))
