"""The compile cache: results by the hash of all that shaped them, and reproducers of failures.

It takes no locks. An entry appears by a rename and carries a checksum, so a reader gets all of it or a miss.
"""

import hashlib
import json
import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sharding.folders import cache_folder

SIZE_LIMIT = 2 * 2**30
REPRODUCER_LIMIT = 256 * 2**20
ABANDONED_AFTER_SECONDS = 3600

# SHARDC_CACHE may name a folder that holds other things, so only names of these forms are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_UNFINISHED = re.compile(r"[0-9a-f]{64}\.[0-9a-f]{16}\.partial")
_REPRODUCER = re.compile(r"[0-9a-f]{16}\.(mlir|log)")
_CHECKSUM_BYTES = 32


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


def key_of(*parts: object) -> str:
    """A key for values that JSON can hold. The order of a mapping's keys does not count."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class CompileCache:
    """A cache that cannot be read or written only misses; it never fails an export."""

    def __init__(self, enabled: bool = True, limit: int = SIZE_LIMIT) -> None:
        self._enabled = enabled
        self._limit = limit
        self._root = cache_folder()
        self._folder = self._root / "compiled"

    def get(self, key: str) -> bytes | None:
        if not self._enabled:
            return None
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(key, data):
            return None
        with suppress(OSError):
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        size = _CHECKSUM_BYTES + len(data)
        if not self._enabled or size > self._limit:
            return
        path = self._path(key)
        unfinished = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._make_room(size)
            try:
                unfinished.write_bytes(_checksum(key, data) + data)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def usage(self) -> Usage:
        entries = len(_files(self._folder, _ENTRY))
        return Usage(self._root, entries, sum(file.size for file in self._own_files()), self._limit)

    def clear(self) -> None:
        for file in self._own_files():
            file.path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key_of(key)}.entry"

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


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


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
