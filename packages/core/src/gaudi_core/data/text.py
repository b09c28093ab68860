"""From a file's bytes to its text, a block at a time."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from gaudi_core.common.errors import UserError
from gaudi_core.data.files import extension

# Windows-1252 alone stands for the Latin alphabet: beside its neighbours, Spanish and French are often misread.
_LEGACY = ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "euc_jp", "gb18030", "big5", "cp949"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]{1,60}[\x00-\x7f]?")
_BLOCK_BYTES = 2**16
_SAMPLE_BLOCKS = 16
_FIRST_LINES = 20
_MOST_LINE_BYTES = 2**24
_MOST_JSON_LINE_BYTES = 2**30  # a whole array often stands on one
_CURE = "Save it as UTF-8, or name its encoding with --encoding."


def read_blocks(file: IO[bytes], name: str) -> Iterator[bytes]:
    most, length = _MOST_JSON_LINE_BYTES if extension(name) == ".json" else _MOST_LINE_BYTES, 0
    while block := file.read(_BLOCK_BYTES):
        last_end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        length = length + len(block) if last_end < 0 else len(block) - last_end
        if length > most:
            raise UserError(f"{name} has a line of over {most >> 20} MB. Give one example on each line.")
        yield block


def decode(blocks: Iterator[bytes], name: str, encoding: str | None, announce: Callable[[str], None]) -> Iterator[str]:
    """Without the marks that Windows puts at a file's start and end."""
    texts = filter(None, _decode(blocks, name, encoding, announce))
    held = next(texts, "").lstrip("\ufeff")
    for text in texts:
        if text.strip("\x1a"):
            yield held
            held = ""
        held += text
    yield held.rstrip("\x1a")


def _decode(blocks: Iterator[bytes], name: str, encoding: str | None, announce: Callable[[str], None]) -> Iterator[str]:
    line = 1
    if encoding is None:
        for block in blocks:  # ASCII reads alike in every candidate, and says nothing of the rest
            if not block.isascii() or b"\0" in block:
                sample = b"".join([block, *islice(blocks, _SAMPLE_BLOCKS)])
                encoding, blocks = _detect(sample, name, announce), chain([sample], blocks)
                break
            line += block.count(b"\n")
            yield block.decode("ascii")
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    for block in chain(blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            raise UserError(f"{name}, line {line}: the text is not {encoding}. {_CURE}") from error
        if "\0" in text:
            raise UserError(f"{name} is not a text file. Save it as UTF-8 CSV or JSON Lines.")
        line += text.count("\n")
        yield text


def _detect(sample: bytes, name: str, announce: Callable[[str], None]) -> str:
    """A file that starts as UTF-8 is held to it: one damaged line must not garble all the others."""
    is_wide = b"\0" in sample
    if not is_wide and (first := _BEYOND_ASCII.search(sample + b"\n")):
        with suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(first[0])
            return "UTF-8"
    from charset_normalizer import from_bytes

    if not is_wide:
        # The library looks at a few places only, and would miss the rare lines that differ between encodings.
        lines = sample.splitlines()
        lines = lines[:-1] if len(sample) > 2**20 and len(lines) > 2 else lines  # it may end inside a character
        sample = b"\n".join(line for number, line in enumerate(lines) if number < _FIRST_LINES or not line.isascii())
    matches = from_bytes(sample, cp_isolation=_WIDE if is_wide else _LEGACY, preemptive_behaviour=False)
    found = matches.best()
    if found is None or "\0" in str(found):
        raise UserError(f"{name} is not a text file, or its encoding cannot be told. {_CURE}")
    # Of equal scores the library takes a multi-byte encoding, which joins an English apostrophe with the next letter.
    equals = [each for each in matches if each.chaos <= found.chaos and each.coherence >= found.coherence]
    encoding = "cp1252" if any("cp1252" in each.could_be_from_charset for each in equals) else found.encoding
    text = sample.decode(encoding, "ignore").lstrip("\ufeff")
    example = next((f", as in {line[-60:]!r}" for line in text.splitlines() if not line.isascii()), "")
    announce(f"{name} is not UTF-8, and is read as {encoding}{example}. If that is wrong, give --encoding.")
    return encoding


def with_line_feeds(texts: Iterable[str]) -> Iterator[str]:
    """In the place of any other line ending."""
    endings = io.IncrementalNewlineDecoder(None, translate=True)
    return (endings.decode(text, final=not text) for text in chain(filter(None, texts), [""]))


def split_lines(texts: Iterable[str]) -> Iterator[str]:
    """Each with its ending, which is always a line feed."""
    start: list[str] = []
    for text in with_line_feeds(texts):
        *whole, rest = text.split("\n")
        for line in whole:
            yield "".join([*start, line, "\n"])
            start = []
        start.append(rest)
    if last := "".join(start):
        yield last
