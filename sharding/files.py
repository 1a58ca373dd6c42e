"""What every package does with files: reading text, replacing a file, and a checksummed store."""

import hashlib
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """`SHARDC_CACHE`, or the platform's usual place. The folder may not exist yet."""
    chosen = os.environ.get("SHARDC_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("shardc")


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def unwritable_parent(path: Path) -> Path | None:
    """The nearest thing above `path` that exists, unless that is a folder which can be written to."""
    parent = next(folder for folder in Path(os.path.realpath(path)).parents if os.path.lexists(folder))
    return None if parent.is_dir() and os.access(parent, os.W_OK | os.X_OK) else parent


def replace_file(path: Path, data: bytes) -> None:
    """Afterwards the file is the old one or the new one, whole. A link to it stays a link."""
    target = Path(os.path.realpath(path))
    unfinished = target.with_name(f".shardc-{secrets.token_hex(8)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(data)
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            unfinished.unlink()


def key_of(*parts: object) -> str:
    """A key for values that JSON can hold. The order of a mapping's keys does not count."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Store:
    """Bytes by key, without locks: a reader gets all of an entry, or a miss. It never fails its caller."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(key, data):
            return None
        with suppress(OSError):
            os.utime(path)  # so that what was used longest ago can go first
        return data

    def put(self, key: str, data: bytes) -> None:
        with suppress(OSError):
            replace_file(self._path(key), _checksum(key, data) + data)

    @staticmethod
    def entry_size(data: bytes) -> int:
        return _CHECKSUM_BYTES + len(data)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key_of(key)}.entry"


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
