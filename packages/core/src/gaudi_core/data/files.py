"""A data set's files, wherever they are: on disk, on the Hub, compressed, or in a zip archive."""

# A Path for each of 100,000 files takes seconds, and cannot hold a URL.
# ruff: noqa: PTH110, PTH112, PTH123, PTH208

import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from lzma import LZMAError
from pathlib import Path
from posixpath import join, normpath, splitext
from typing import IO, Any

from gaudi_core.common.errors import UserError, first_line

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini")
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, LZMAError, NotImplementedError)


def extension(path: str) -> str:
    """In lower case, and of the content where the file is compressed."""
    stem, last = splitext(path.lower())
    return splitext(stem)[1] if last in _COMPRESSIONS else last


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_remote(path: str) -> bool:
    return "://" in path


def below(folder: str, path: str) -> str:
    """Without `.` and `..`, so that two names of one file compare equal."""
    protocol, mark, rest = join(folder, path).rpartition("://")
    return protocol + mark + normpath(rest)


def list_folder(folder: str) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder's."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (each.name, os.path.isdir(each) if each.is_symlink() else each.is_dir())
                for each in entries
                if not is_hidden(each.name)
            )
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error


def walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """All files below `folder`, through symbolic links but not round a loop of them."""
    if (real := os.path.realpath(folder)) not in above:
        for name, is_folder in list_folder(folder):
            yield from walk(f"{folder}/{name}", above | {real}) if is_folder else [f"{folder}/{name}"]


class Files:
    """Paths are text. A remote one is a URL, and a member of an archive is named as if the archive were a folder."""

    def __init__(self, token: str | None = None) -> None:
        self._token = token
        self._archives: dict[str, zipfile.ZipFile] = {}

    def unpack(self, paths: list[str]) -> list[str]:
        """With its members in the place of each archive. Nothing is extracted."""
        return [each for path in paths for each in (self._members(path) if extension(path) == ".zip" else [path])]

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with _explaining(path), ExitStack() as stack:
            file = stack.enter_context(self._open(path))
            if compression := _COMPRESSIONS.get(splitext(path.lower())[1]):
                from fsspec.compression import compr

                if compression not in compr:
                    library = compression.replace("zstd", "zstandard")
                    raise UserError(f"{path} is compressed with {compression}. Run: pip install {library}")
                file = stack.enter_context(compr[compression](file, mode="rb"))
            yield file

    def is_plain(self, path: str) -> bool:
        """Whether any library can open it by its name."""
        return not is_remote(path) and self._member(path) is None

    def names(self, folder: str) -> list[str]:
        """What is directly in a folder. Nothing, for one in an archive, since all members are listed anyway."""
        if self._member(f"{folder}/"):
            return []
        with _explaining(folder):
            if is_remote(folder):
                return sorted(self._remote("xlistdir", folder))
            return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def find(self, folder: str, cell: str) -> str:
        """The file that a table in `folder` names. As it was typed if there is none."""
        if self.exists(as_typed := join(folder, typed := cell.strip())):
            return as_typed
        # Windows writes backslashes, macOS and Linux compose accents differently, and Common Voice leaves out clips/.
        portable = typed.replace("\\", "/")
        spellings = (portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
        paths = (join(folder, each) for each in dict.fromkeys((*spellings, f"clips/{portable}")))
        return next(filter(self.exists, (path for path in paths if path != as_typed)), as_typed)

    def exists(self, path: str) -> bool:
        if member := self._member(path):
            return member[1] in member[0].NameToInfo
        if is_remote(path):
            with _explaining(path):
                return "::" not in path and bool(self._remote("xisfile", below("", path)))  # "::" would chain URLs
        return os.path.exists(path)

    def media(self, path: str) -> Path | bytes:
        """A missing file is left for the decoder to name."""
        if self.is_plain(path) or not self.exists(path):
            return Path(path)
        with self.open(path) as file:
            return file.read()

    def _members(self, path: str) -> list[str]:
        if path not in self._archives:
            with _explaining(path):
                self._archives[path] = zipfile.ZipFile(self._open(path) if is_remote(path) else path)
        names = [name for name in self._archives[path].namelist() if not name.endswith("/")]
        return [f"{path}/{name}" for name in sorted(names) if not any(map(is_hidden, name.split("/")))]

    def _member(self, path: str) -> tuple[zipfile.ZipFile, str] | None:
        end = path.lower().find(".zip/") + 4 if self._archives else 0
        archive = self._archives.get(path[:end])
        return (archive, normpath(path[end + 1 :])) if archive else None

    def _open(self, path: str) -> IO[bytes]:
        if member := self._member(path):
            if member[0].getinfo(member[1]).flag_bits & 1:
                raise UserError(f"{path} needs a password. Unpack the archive.")
            return member[0].open(member[1])
        return self._remote("xopen", below("", path), "rb") if is_remote(path) else open(path, "rb")

    def _remote(self, function: str, *arguments: str) -> Any:
        from datasets import DownloadConfig
        from datasets.utils import file_utils  # these try again when a connection drops

        return getattr(file_utils, function)(*arguments, download_config=DownloadConfig(token=self._token))


@contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        suspect = "the network" if is_remote(path) else "the path and the file"
        raise UserError(f"Cannot read {path}: {reason}. Check {suspect}.") from error
