"""A second name for a loaded library. A link would not do: the loader reads its search path only at start."""

import ctypes
import os
import struct
import tempfile
from itertools import chain
from pathlib import Path

# Of 64-bit ELF, as <elf.h> has them.
_HEADER, _SEGMENT = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ")
_SHARED_OBJECT, _READ_AND_WRITE, _SYMBOL_BYTES, _PAGE = 3, 6, 24, 65536
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _OWN_NAME = 1, 4, 5, 6, 10, 11, 14


def load_alias(name: str, real: str) -> None:
    """Load an empty library called `name` that needs the `real` one, and so has all its symbols."""
    with tempfile.TemporaryDirectory(prefix="shardc-") as folder:
        alias = Path(folder, name)
        alias.write_bytes(_empty_library(os.fsencode(name), os.fsencode(real)))
        ctypes.CDLL(str(alias))


def _empty_library(name: bytes, needed: bytes) -> bytes:
    no_symbols, strings = (
        struct.pack("=4I", 1, 1, 0, 0) + bytes(_SYMBOL_BYTES),
        b"\0%s\0%s\0" % (name, needed),
    )
    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    hash_at = dynamic_at + 8 * 16
    strings_at = hash_at + len(no_symbols)
    entries = {
        _OWN_NAME: 1,
        _NEEDED: len(name) + 2,
        _HASH: hash_at,
        _SYMBOLS: strings_at - _SYMBOL_BYTES,
        _SYMBOL_SIZE: _SYMBOL_BYTES,
        _STRINGS: strings_at,
        _STRINGS_SIZE: len(strings),
        0: 0,
    }
    dynamic = struct.pack("=16Q", *chain(*entries.items()))
    spans = [
        (_LOAD, 0, strings_at + len(strings), _PAGE),
        (_DYNAMIC, dynamic_at, len(dynamic), 8),
        (_STACK, 0, 0, 0),
    ]
    segments = [
        _SEGMENT.pack(kind, _READ_AND_WRITE, at, at, at, size, size, align) for kind, at, size, align in spans
    ]
    with open("/proc/self/exe", "rb") as program:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(program.read(_HEADER.size))
    sizes = (_HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0)
    header = _HEADER.pack(identity, _SHARED_OBJECT, machine, version, 0, _HEADER.size, 0, flags, *sizes)
    return b"".join([header, *segments, dynamic, no_symbols, strings])
