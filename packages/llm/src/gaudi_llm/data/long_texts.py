"""Tokenising long texts, with the tokens that the whole gives. A tokenizer needs over 100 bytes a character."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHARACTERS_PER_CALL = 1 << 18
_MARGIN = 256  # tokens beside a cut, which may differ from the whole text's
_LONGEST_WORD = 1 << 14  # characters
_CHARACTERS_PER_TOKEN = 5  # a first guess
_WORD_END = re.compile(r"(?<=\S)\s")


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    ends: NDArray[np.int64] | None
    """The character after each token, if that was asked for and the tokenizer knows it."""


def tokenise(tokenizer: Any, texts: Sequence[str], with_ends: bool = False) -> Iterator[Tokens]:
    """All of each text's tokens, in calls of a bounded size."""
    group, size = list[str](), 0
    for text in texts:
        if size + len(text) > _CHARACTERS_PER_CALL:
            yield from _call(tokenizer, group, with_ends)
            group, size = [], 0
        if len(text) > _CHARACTERS_PER_CALL and getattr(tokenizer, "is_fast", False):
            tokens = _in_parts(tokenizer, text)
            yield tokens if with_ends else Tokens(tokens.ids, None)
        else:
            group.append(text)
            size += len(text)
    yield from _call(tokenizer, group, with_ends)


def _call(tokenizer: Any, texts: list[str], with_ends: bool) -> list[Tokens]:
    if not texts:
        return []
    found = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=with_ends, verbose=False)
    return [
        Tokens(np.array(ids, np.int32), None if spans is None else np.array([end for _, end in spans], np.int64))
        for ids, spans in zip(found["input_ids"], found.get("offset_mapping") or [None] * len(texts), strict=True)
    ]


def _in_parts(tokenizer: Any, text: str) -> Tokens:
    """Parts overlap, and are joined where they agree. Where they do not, the earlier one grows."""

    def part(start: int, end: int) -> tuple[NDArray[np.int64], int]:
        """Rows of id and end, and where the part stops."""
        end = _word_end(text, end)
        ((ids, ends),) = _call(tokenizer, [text[start:end]], with_ends=True)
        assert ends is not None
        return np.column_stack([ids, ends + start]), end

    done, start, seam = [], 0, -1
    held, end = part(start, _CHARACTERS_PER_CALL)
    while end < len(text):
        if len(held) > 4 * _MARGIN:
            begins, first, last = (int(held[-each * _MARGIN, 1]) for each in (3, 2, 1))
            following, following_end = part(begins, end + _CHARACTERS_PER_CALL)
            ours, theirs = (each[(first < each[:, 1]) & (each[:, 1] <= last)] for each in (held, following))
            if seam < first < last and np.array_equal(ours, theirs):
                done.append(held[(seam < held[:, 1]) & (held[:, 1] <= first)])
                held, start, end, seam = following, begins, following_end, first
                continue
        held, end = part(start, 2 * end - start)
    joined = np.concatenate([*done, held[seam < held[:, 1]]])
    return Tokens(joined[:, 0].astype(np.int32), joined[:, 1])


def is_long(text: str, tokens: int) -> bool:
    """Whether finding the place of so many tokens is likely to cost less than tokenising it all."""
    return len(text) > 3 * _CHARACTERS_PER_TOKEN * (tokens + _MARGIN)


def cut_after(tokenizer: Any, text: str, start: int, tokens: int) -> int:
    """Where the text may end, so that the first `tokens` after `start` stay the same and more follow them."""
    size = _CHARACTERS_PER_TOKEN * (tokens + _MARGIN)
    while (end := _word_end(text, start + size)) < len(text) and not _holds(tokenizer, text[start:end], tokens):
        size *= 2
    return end


def cut_before(tokenizer: Any, text: str, end: int, tokens: int) -> int:
    """Where it may begin, likewise. Never inside a word, whose tokens all depend on its beginning."""
    size = _CHARACTERS_PER_TOKEN * (tokens + _MARGIN)
    while size < end:
        found = _WORD_END.search(text, end - size, end)
        if found and _holds(tokenizer, text[found.start() : end], tokens):
            return found.start()
        size *= 2
    return 0


def _holds(tokenizer: Any, text: str, tokens: int) -> bool:
    return len(next(tokenise(tokenizer, [text])).ids) >= tokens + _MARGIN


def _word_end(text: str, position: int) -> int:
    found = _WORD_END.search(text, position, position + _LONGEST_WORD)
    return found.start() if found else min(position + _LONGEST_WORD, len(text))
