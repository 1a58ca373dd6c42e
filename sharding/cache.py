"""The compile cache: results by the hash of all that shaped them, and reproducers of failures."""

import hashlib
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from sharding.files import Store, cache_folder

SIZE_LIMIT = 2 * 2**30
REPRODUCER_LIMIT = 256 * 2**20
ABANDONED_AFTER_SECONDS = 3600

# SHARDC_CACHE may name a folder that holds other things, so only names of these forms are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_UNFINISHED = re.compile(r"(\.shardc-|[0-9a-f]{64}\.)[0-9a-f]{16}\.partial")
_REPRODUCER = re.compile(r"[0-9a-f]{16}\.(mlir|log)")


@dataclass(frozen=True)
class Usage:
    folder: Path
    entries: int
    bytes: int  # reproducers included
    limit: int


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    used_at: float


class CompileCache:
    """A cache that cannot be read or written only misses; it never fails an export."""

    def __init__(self, enabled: bool = True, limit: int = SIZE_LIMIT) -> None:
        self._enabled = enabled
        self._limit = limit
        self._root = cache_folder()
        self._folder = self._root / "compiled"

    def get(self, key: str) -> bytes | None:
        return Store(self._folder).get(key) if self._enabled else None

    def put(self, key: str, data: bytes) -> None:
        size = Store.entry_size(data)
        if self._enabled and size <= self._limit:
            with suppress(OSError):
                self._make_room(size)
                Store(self._folder).put(key, data)

    def usage(self) -> Usage:
        entries = len(_files(self._folder, _ENTRY))
        return Usage(self._root, entries, sum(file.size for file in self._own_files()), self._limit)

    def clear(self) -> None:
        for file in self._own_files():
            file.path.unlink(missing_ok=True)

    def _own_files(self) -> list[_File]:
        reproducers = _files(_reproducer_folder(), _REPRODUCER)
        return _files(self._folder, _ENTRY) + _files(self._folder, _UNFINISHED) + reproducers

    def _make_room(self, size: int) -> None:
        _keep_newest(_files(self._folder, _ENTRY), self._limit - size)
        for file in _files(self._folder, _UNFINISHED):
            if file.used_at < time.time() - ABANDONED_AFTER_SECONDS:
                file.path.unlink(missing_ok=True)


def save_reproducer(name: str, source: bytes, report: bytes, folder: Path | None = None) -> Path:
    """Keep a failed compilation's input and report under a name of 16 hex digits; give the report's path."""
    folder = folder or _reproducer_folder()
    folder.mkdir(parents=True, exist_ok=True)
    _keep_newest(_files(folder, _REPRODUCER), REPRODUCER_LIMIT)
    (folder / f"{name}.mlir").write_bytes(source)
    path = folder / f"{name}.log"
    path.write_bytes(report)
    return path


def _reproducer_folder() -> Path:
    return cache_folder() / "reproducers"


def _files(folder: Path, names: re.Pattern[str]) -> list[_File]:
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for item in listing:
            if names.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):  # another export evicted it
                    status = item.stat()
                    found.append(_File(Path(item.path), status.st_size, status.st_mtime))
    return found


def _keep_newest(files: list[_File], room: int) -> None:
    for file in sorted(files, key=lambda file: file.used_at, reverse=True):
        room -= file.size
        if room < 0:
            file.path.unlink(missing_ok=True)


@cache
def code_digest(*libraries: str) -> str:
    """Of shardc's own code and these libraries' versions, for the key of anything that they compute."""
    digest = hashlib.sha256(" ".join(map(metadata.version, libraries)).encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
