"""Writing the small files that planning makes, never over somebody's work."""

import os
from collections.abc import Callable
from pathlib import Path

from sharding.errors import InputError
from sharding.writable import unwritable_parent

MAX_BYTES = 64 * 1024 * 1024  # of a file that is read back


def read_back(path: Path) -> str:
    """A text file that shardc may have written, as git or an editor has left it."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES).decode("utf-8-sig", "replace").replace("\r\n", "\n")


def check_replaceable(path: Path, is_ours: Callable[[str], bool], ours: str) -> None:
    """Refuse a file that has something in it, unless `is_ours` recognises that."""
    if path.is_dir():
        raise InputError(f"{path} is a folder", hint="give the name of a file to write")
    if not _is_stream(path) and (parent := unwritable_parent(path)):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")
    if path.is_file() and (text := read_back(path)) and not is_ours(text):
        raise InputError(f"{path} exists and is not {ours}", hint="choose another name, or remove it first")


def save(path: Path, text: str) -> None:
    """Afterwards the file is the old one or the new one, whole."""
    data = text.encode(errors="backslashreplace")
    if _is_stream(path):
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".shardc-{os.getpid()}.tmp")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe, or /dev/stdout."""
    return path.exists() and not path.is_file()
