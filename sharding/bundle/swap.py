"""The file system operations that make replacing a folder safe against crashes and rivals."""

import ctypes
import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for an exclusive lock. Unlike `filelock`, leave no file behind in the user's folder."""
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _still_at(path, file.fileno()):
                continue  # the holder before us removed it
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _still_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False, with nothing changed, where the file system cannot."""
    libc = ctypes.CDLL(None)
    with suppress(AttributeError):
        if sys.platform == "darwin":
            return not libc.renamex_np(bytes(first), bytes(second), _SWAP)
        return not libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP)
    return False


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
