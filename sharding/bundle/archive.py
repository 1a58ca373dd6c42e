"""IREE's parameter archive (IRPA, version 0), written as a stream.

IREE's own writer needs every tensor in memory or in a file of its own, and cannot hash what it writes.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from sharding.bundle.manifest import Device
from sharding.bundle.reading import Bundle
from sharding.theta import Dense, Tensor
from sharding.theta.storage import FileStorage, WeightFile

ALIGNMENT = 64  # IREE uses data at such an address without copying it
CHUNK_BYTES = 8 << 20

_FILE_ALIGNMENT = 4096
_DATA_ENTRY = 2
# Magic, version, header size, next header, flags, entry count; the ranges of the entries, names and data.
_HEADER = struct.Struct("<4sIQQQQ 2Q2Q2Q")
# Entry size, type, flags; the ranges of the name and the metadata; alignment; the range of the data.
_ENTRY = struct.Struct("<QIQ 2Q2Q Q 2Q")
_TABLE_ALIGNMENT = 16


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def archive_size(tensors: Sequence[Dense]) -> int:
    return aligned(len(_head(tensors)) + sum(aligned(it.nbytes) for it in tensors), _FILE_ALIGNMENT)


def archive_chunks(tensors: Sequence[Dense]) -> Iterator[bytes | memoryview]:
    """The file's bytes, with each tensor under its name. No chunk is larger than `CHUNK_BYTES`."""
    head = _head(tensors)
    yield head
    for tensor in tensors:
        yield from tensor.chunks(CHUNK_BYTES)
        yield bytes(-tensor.nbytes % ALIGNMENT)
    yield bytes(-(len(head) + sum(aligned(it.nbytes) for it in tensors)) % _FILE_ALIGNMENT)


def _padded(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


def _head(tensors: Sequence[Dense]) -> bytes:
    names = [tensor.name.encode() for tensor in tensors]
    name_starts = list(accumulate(map(len, names), initial=0))
    data_starts = list(accumulate((aligned(tensor.nbytes) for tensor in tensors), initial=0))
    entries = (
        _ENTRY.pack(_ENTRY.size, _DATA_ENTRY, 0, name_at, len(name), 0, 0, ALIGNMENT, data_at, tensor.nbytes)
        for tensor, name, name_at, data_at in zip(tensors, names, name_starts, data_starts, strict=False)
    )
    table = b"".join(_padded(entry, _TABLE_ALIGNMENT) for entry in entries)
    table_at = aligned(_HEADER.size, _TABLE_ALIGNMENT)
    names_at = table_at + len(table)
    ranges = (
        table_at,
        len(table),
        names_at,
        name_starts[-1],
        aligned(names_at + name_starts[-1]),
        data_starts[-1],
    )
    header = _HEADER.pack(b"IRPA", 0, _HEADER.size, 0, 0, len(tensors), *ranges)
    return _padded(_padded(header, _TABLE_ALIGNMENT) + table + b"".join(names), ALIGNMENT)


def archived_tensors(bundle: Bundle, device: Device) -> dict[str, Tensor]:
    """Its parameters by name, as views of its archive. Reading fails once that is not as it was hashed."""
    path = bundle.folder / bundle.archive_of(device).name
    before = path.stat() if path.is_file() else None  # one on the hub may not be here yet
    bundle.checked(bundle.archive_of(device))
    status = before or path.stat()
    archive = WeightFile(path.name, str(path), status.st_size, lambda: path, status.st_mtime_ns)
    with archive.open("the header") as file:
        *_, count, table_at, _, names_at, _, data_at, _ = _HEADER.unpack(file.read(_HEADER.size))
        file.seek(0)
        head = file.read(data_at)
    starts = {}
    for number in range(count):
        entry = _ENTRY.unpack_from(head, table_at + number * aligned(_ENTRY.size, _TABLE_ALIGNMENT))
        _, _, _, name_at, name_length, *_, start, _ = entry
        starts[head[names_at + name_at :][:name_length].decode()] = data_at + start
    return {
        it.name: Tensor.whole(FileStorage(archive, it.name, np.dtype(it.dtype), it.shape, starts[it.name]))
        for it in device.parameters
        if it.name in starts
    }
