"""Where a tensor's bytes are, and the only code that moves them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sharding.errors import InputError, ShardcError
from sharding.theta.derived import DerivedStorage
from sharding.theta.layout import Array, DType, Shape, is_contiguous, runs, span

WINDOW_BYTES = 16 << 10  # short runs are picked out of so much at a time
_LONG_RUN_BYTES = 256


@dataclass(frozen=True)
class WeightFile:
    """One safetensors file of a checkpoint."""

    name: str = field(compare=False)  # within the checkpoint
    identity: str  # its real path, or its address at a commit
    size: int = field(compare=False)
    locate: Callable[[], Path | None] = field(compare=False, repr=False)  # None until it is downloaded
    modified: int | None = field(default=None, compare=False, repr=False)  # when its header was read

    @contextmanager
    def open(self, key: str) -> Iterator[FileIO]:
        path = self.locate()
        if path is None:
            raise InputError(
                f"`{key}` is known by its header alone: {self.identity} has not been downloaded",
                hint="call `theta.checkpoint.fetch(tensor.stored_keys)` before reading",
            )
        try:
            with FileIO(path) as file:
                self._check_unchanged(file)
                yield file
                self._check_unchanged(file)
        except OSError as error:
            raise ShardcError(f"cannot read `{key}` from {path}: {error.strerror}") from error

    def _check_unchanged(self, file: FileIO) -> None:
        status = os.fstat(file.fileno())
        if status.st_size != self.size or self.modified not in (None, status.st_mtime_ns):
            raise InputError(
                f"{file.name} changed after its header was read", hint="load the checkpoint again"
            )


class FileStorage(NamedTuple):
    """A tensor as a file holds it."""

    file: WeightFile
    key: str
    dtype: DType
    shape: Shape
    start: int  # bytes from the beginning of the file

    def copy(self, offset: int, strides: Shape, destination: Array) -> None:
        """Fill `destination` with the elements at `offset` and `strides`."""
        position = self.start + offset * self.dtype.itemsize
        with self.file.open(self.key) as file:
            if destination.flags.c_contiguous and is_contiguous(destination.shape, strides):
                _read_range(file, position, destination)
            else:
                _gather(file, position, strides, destination)


@dataclass(frozen=True, eq=False)
class MemoryStorage:
    """A clone's own row-major data."""

    array: Array

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def copy(self, offset: int, strides: Shape, destination: Array) -> None:
        _copy_strided(_bytes_of(self.array), offset * self.dtype.itemsize, strides, destination)


Storage = FileStorage | MemoryStorage | DerivedStorage


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _read_range(file: FileIO, position: int, destination: Array) -> None:
    file.seek(position)
    remaining = _bytes_of(destination)
    while remaining:
        count = file.readinto(remaining)
        if not count:
            raise InputError(f"{file.name} was cut short while it was being read")
        remaining = remaining[count:]


def _read_rows(file: FileIO, position: int, step: int, destination: Array) -> None:
    descriptor = file.fileno()
    for number, row in enumerate(destination.view(np.uint8)):
        if os.preadv(descriptor, [row], position + number * step) < len(row):
            _read_range(file, position + number * step, row)


def _gather(file: FileIO, position: int, strides: Shape, destination: Array) -> None:
    shape, width = destination.shape, destination.itemsize
    length = span(shape, strides) * width
    if strides[1:] == (1,) and destination.strides[1] == width and shape[1] * width >= _LONG_RUN_BYTES:
        _read_rows(file, position, strides[0] * width, destination)
        return
    if length > WINDOW_BYTES and shape[0] == 1:
        _gather(file, position, strides[1:], destination[0, ...])
        return
    if length > WINDOW_BYTES:
        dim = max(range(len(shape)), key=lambda dim: strides[dim] * (shape[dim] > 1))
        step = strides[dim] * width
        for start, stop in runs(shape[dim], max(1, min(WINDOW_BYTES // step, shape[dim] - 1))):
            part = destination[(*[slice(None)] * dim, slice(start, stop))]
            _gather(file, position + start * step, strides, part)
        return
    window = np.empty(length, np.uint8)  # not mapped: a file that is cut short meanwhile would raise SIGBUS
    _read_range(file, position, window)
    _copy_strided(window.data, 0, strides, destination)


def _copy_strided(buffer: memoryview, position: int, strides: Shape, destination: Array) -> None:
    # As plain integers, because numpy copies ml_dtypes' types one element at a time.
    words = destination.view(f"u{destination.itemsize}")
    steps = [stride * words.itemsize for stride in strides]
    np.copyto(words, np.ndarray(words.shape, words.dtype, buffer, position, steps))
