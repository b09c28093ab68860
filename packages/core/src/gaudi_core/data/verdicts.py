"""What earlier runs found in the media that passed their check, kept in the user's cache folder."""

import os
import sqlite3
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from threading import Lock

from xxhash import xxh3_64_digest, xxh3_128_digest

from gaudi_core.common.console import notice
from gaudi_core.common.errors import first_line
from gaudi_core.common.versions import package_versions
from gaudi_core.config.caches import cache_folder
from gaudi_core.data.rows import Media

__all__ = ["Verdicts", "decoder_version", "file_state"]

_MOST_ENTRIES = 5_000_000
_SETTLED_SECONDS = 2  # the coarsest clock of a file system: until it ticks, a second change would leave no trace
_SEAL_BYTES = 8


def file_state(path: Path) -> tuple[int, ...] | None:
    """What any change to a file alters. None where that cannot be relied on."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return None
    # A program can put the old mtime back, but not the ctime.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def decoder_version(module_file: str, *libraries: str) -> str:
    """Changes with the code in the module's folder, and with the libraries' versions."""
    code = b"".join(path.read_bytes() for path in sorted(Path(module_file).parent.glob("*.py")))
    versions = package_versions(*libraries)
    return repr((xxh3_128_digest(code), [versions.get(name) for name in ("gaudi-core", "numpy", *libraries)]))


class Verdicts:
    """A context in which any thread may `recall`. Faults are not kept, and a cache that fails only costs time."""

    def __init__(self, settings: str, writes: bool) -> None:
        """`settings` holds all that a check's result depends on, besides the media."""
        self._settings = xxh3_128_digest(settings.encode())
        self._writes = writes
        self._path = cache_folder("checked.sqlite").absolute()
        self._reader: sqlite3.Connection | None = None
        self._lock = Lock()
        self._new: list[tuple[bytes, bytes]] = []

    def __enter__(self) -> "Verdicts":
        # Without locks, which are slow on a network's disk. A read that meets another rank's write fails its seal.
        with suppress(sqlite3.Error):
            address = f"{self._path.as_uri()}?mode=ro&immutable=1"
            self._reader = sqlite3.connect(address, uri=True, check_same_thread=False)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._reader:
                self._reader.close()
        if self._new:
            try:
                self._store()
            except (OSError, sqlite3.Error) as error:
                _announce(self._path, first_line(error))

    def recall(self, check: Callable[[Media], bytes], media: Media) -> bytes:
        """`check(media)`, which raises for a fault, or what it gave before."""
        if (identity := _identity(media)) is None:
            return check(media)
        key = xxh3_128_digest(self._settings + repr(identity).encode())
        if (result := self._find(key)) is None:
            result = check(media)
            if self._writes and _identity(media) == identity:
                self._new.append((key, _sealed(key, result)))
        return result

    def _find(self, key: bytes) -> bytes | None:
        if self._reader:
            with self._lock, suppress(sqlite3.Error):
                for (value,) in self._reader.execute("SELECT value FROM passed WHERE key = ?", (key,)):
                    if isinstance(value, bytes) and value == _sealed(key, value[:-_SEAL_BYTES]):
                        return value[:-_SEAL_BYTES]
        return None

    def _store(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._insert()
        except sqlite3.OperationalError:  # busy, read-only or full
            raise
        except sqlite3.DatabaseError:  # damaged
            self._path.unlink(missing_ok=True)
            self._insert()

    def _insert(self) -> None:
        with closing(sqlite3.connect(self._path, timeout=20)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("BEGIN IMMEDIATE")
            database.execute("CREATE TABLE IF NOT EXISTS passed (key BLOB UNIQUE, value BLOB)")
            # Ranks bring the same entries, and must not push older ones out with each copy.
            database.executemany(
                "INSERT INTO passed VALUES (?, ?) "
                "ON CONFLICT (key) DO UPDATE SET value = excluded.value WHERE value IS NOT excluded.value",
                sorted(self._new),
            )
            database.execute("DELETE FROM passed WHERE rowid <= (SELECT max(rowid) FROM passed) - ?", (_MOST_ENTRIES,))


def _identity(media: Media) -> object:
    if isinstance(media, bytes):
        return xxh3_128_digest(media)
    if isinstance(media, Path):
        return (state := file_state(media)) and (os.path.abspath(media), state)  # noqa: PTH100 (it is faster)
    if isinstance(media, Mapping) and "recording" in media:
        return (recording := _identity(media["recording"])) and (recording, media["start"], media["end"])
    return None


def _sealed(key: bytes, result: bytes) -> bytes:
    return result + xxh3_64_digest(key + result)


@cache  # once, however many splits and chunks are checked
def _announce(path: Path, reason: str) -> None:
    notice(f"The data's check cannot be kept in {path} ({reason}), so each run repeats it. Set XDG_CACHE_HOME.")
