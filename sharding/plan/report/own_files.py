"""Writing the small files that planning makes, never over somebody's work."""

from collections.abc import Callable
from pathlib import Path

from sharding.errors import InputError
from sharding.files import decode_text, replace_file, unwritable_parent

MAX_BYTES = 64 * 1024 * 1024  # of a file that is read back


def read_back(path: Path) -> str:
    """A text file that shardc may have written, as git or an editor has left it."""
    with path.open("rb") as file:
        return decode_text(file.read(MAX_BYTES), "replace").replace("\r\n", "\n")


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
    else:
        replace_file(path, data)


def _is_stream(path: Path) -> bool:
    """A pipe, or /dev/stdout."""
    return path.exists() and not path.is_file()
