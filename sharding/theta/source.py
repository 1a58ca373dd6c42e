"""Where a checkpoint's files come from, and the source that is a folder on this machine."""

import os
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Protocol

from sharding.errors import InputError
from sharding.theta.header import PROBE_BYTES, header_end, parse_header
from sharding.theta.storage import FileStorage, WeightFile

HUB_PREFIX = "hf://"

Header = tuple[WeightFile, list[FileStorage]]


class Source(Protocol):
    """A folder or a repository. Names are relative to it."""

    warnings: tuple[str, ...]

    @property
    def location(self) -> str: ...

    def names(self) -> Collection[str]:
        """The files at its top."""

    def within(self, folder: str) -> "Source": ...

    def has(self, name: str) -> bool: ...

    def file(self, name: str) -> Path | None:
        """A file on this machine, downloaded if need be; None if the source has no such file."""

    def headers(self, names: Sequence[str]) -> list[Header]: ...

    def fetch(self, names: Sequence[str]) -> None:
        """Make these weight files readable."""


def stays_inside(name: str) -> bool:
    """Whether a relative name stays in its folder. Only the text counts: symlinks may lead anywhere."""
    readings = PurePosixPath(name), PureWindowsPath(name)
    relative = all(path.parts and not path.anchor and ".." not in path.parts for path in readings)
    return relative and not re.search("[\0\ud800-\udfff]", name)  # no file's name has these


class Folder:
    warnings: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def location(self) -> str:
        return str(self._path)

    def names(self) -> Collection[str]:
        try:
            return [entry.name for entry in os.scandir(self._path) if not entry.is_dir()]
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None

    def within(self, folder: str) -> "Folder":
        return Folder(self._path / folder)

    def has(self, name: str) -> bool:
        return os.path.lexists(self._path / name)

    def file(self, name: str) -> Path | None:
        return self._regular_file(name) if self.has(name) else None

    def headers(self, names: Sequence[str]) -> list[Header]:
        return [self._header(name) for name in names]

    def fetch(self, names: Sequence[str]) -> None:
        """The files are here already."""

    def _regular_file(self, name: str) -> Path:
        path = self._path / name
        if os.path.islink(path) and not os.path.exists(path):
            raise InputError(
                f"{path} is a link to {os.readlink(path)}, which does not exist",
                hint="copy a Hugging Face cache folder with `cp -L`, or download the file again",
            )
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise InputError(f"{path} is not a regular file")
        return path

    def _header(self, name: str) -> Header:
        path = self._regular_file(name)
        head, status = read_head(path)
        file = WeightFile(
            name, os.path.realpath(path), status.st_size, partial(Path, path), status.st_mtime_ns
        )
        return file, parse_header(head, file, str(path))


def read_head(path: Path) -> tuple[bytes, os.stat_result]:
    """A safetensors file's bytes up to the end of its header, and its status at that moment."""
    try:
        with path.open("rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            end = header_end(stream.read(PROBE_BYTES), status.st_size, str(path))
            stream.seek(0)
            return stream.read(end), status
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
