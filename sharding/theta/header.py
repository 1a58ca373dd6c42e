"""The header of a safetensors file.

The safetensors library needs the whole file and does not tell byte offsets, so headers are parsed here.
"""

import json
from typing import Any

import ml_dtypes
import numpy as np

from sharding.errors import InputError
from sharding.theta.json_file import MAX_ITEMS, has_too_many_items
from sharding.theta.layout import DType
from sharding.theta.schemes import SUPPORTED_HINT
from sharding.theta.storage import FileStorage, WeightFile

LENGTH_BYTES = 8
PROBE_BYTES = 512  # enough to tell what a file is
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 32

CONVERT_HINT = (
    "shardc reads only safetensors: download the model's .safetensors files, "
    "or load it with transformers and call `save_pretrained`"
)
_DOWNLOAD_HINT = "download the file again"

_DTYPES: dict[str, DType] = {
    name: np.dtype(kind)
    for name, kind in {
        **{f"{letter.upper()}{8 * size}": f"<{letter}{size}" for letter in "iu" for size in (1, 2, 4, 8)},
        **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
        "BOOL": np.bool_,
        "C64": np.complex64,
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }.items()
}


class _MalformedError(Exception):
    """What is wrong with a header, in words."""


def header_end(probe: bytes, size: int, where: str) -> int:
    """Where the header ends and the data starts, from a file's first `PROBE_BYTES` and its size."""
    if size == 0:
        raise InputError(f"{where} is an empty file", hint=_DOWNLOAD_HINT)
    length = int.from_bytes(probe[:LENGTH_BYTES], "little")
    if size < LENGTH_BYTES or length > min(MAX_HEADER_BYTES, size - LENGTH_BYTES):
        raise _not_a_header(probe, length, size, where)
    return LENGTH_BYTES + length


def _not_a_header(probe: bytes, length: int, size: int, where: str) -> InputError:
    text = probe.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return InputError(
            f"{where} is a git-lfs pointer, not the weights", hint="run `git lfs pull` in its repository"
        )
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<body", b"<!--")):
        return InputError(
            f"{where} is an HTML page, not the weights",
            hint="a download saved an error page; check the address and your access, then download it again",
        )
    if len(probe) >= LENGTH_BYTES and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in probe[:64]):
        return InputError(
            f"{where} is text, not the weights: it begins {probe[:64].decode()!r}", hint=_DOWNLOAD_HINT
        )
    if probe.startswith(b"GGUF"):
        return InputError(f"{where} is a GGUF file", hint=CONVERT_HINT)
    if probe.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):
        return InputError(f"{where} is a zip archive or a pickled PyTorch checkpoint", hint=CONVERT_HINT)
    if length > MAX_HEADER_BYTES:
        return InputError(
            f"{where} is not a safetensors file: it claims a header of {length:,} bytes, "
            f"and the limit is {MAX_HEADER_BYTES:,}",
            hint=f"{_DOWNLOAD_HINT}; if it is in another format, convert it to safetensors",
        )
    missing = LENGTH_BYTES + length - size
    return InputError(
        f"{where} is truncated inside its header: at least {missing:,} bytes are missing", hint=_DOWNLOAD_HINT
    )


def parse_header(head: bytes, file: WeightFile, where: str) -> list[FileStorage]:
    """The tensors of a file, from its bytes up to `header_end`."""
    try:
        entries = _entries(head[LENGTH_BYTES:])
        extents = [_extent(file, key, entry, len(head)) for key, entry in entries.items()]
        end = _check_tiling(extents, len(head))
    except _MalformedError as error:
        raise InputError(
            f"{where} has a bad safetensors header: {error}",
            hint=f"{_DOWNLOAD_HINT}, or write it anew with the safetensors library",
        ) from None
    if end > file.size:
        raise InputError(f"{where} is truncated: {end - file.size:,} bytes are missing", hint=_DOWNLOAD_HINT)
    if end < file.size:
        raise InputError(
            f"{where} has {file.size - end:,} bytes after its last tensor that its header does not explain",
            hint=_DOWNLOAD_HINT,
        )
    return [storage for storage, _ in extents]


def _entries(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode()
        if has_too_many_items(text):
            raise _MalformedError(f"it has more than {MAX_ITEMS:,} JSON items")
        # To the safetensors library -0 is a float, and so no size.
        as_int = (lambda digits: -0.0 if digits == "-0" else int(digits)) if "-0" in text else None
        entries = json.loads(text, object_pairs_hook=_unique, parse_constant=_not_json, parse_int=as_int)
        if "\\u" in text:  # an escape may spell half a surrogate pair, which is no text
            json.dumps(entries, ensure_ascii=False).encode()
    except UnicodeError:
        raise _MalformedError("it is not valid Unicode") from None
    except RecursionError:
        raise _MalformedError("it is nested too deeply") from None
    except ValueError as error:
        raise _MalformedError(f"it is not JSON ({error})") from None
    if not isinstance(entries, dict):
        raise _MalformedError("it is not a JSON object")
    notes = entries.pop("__metadata__", None)
    if notes is not None and not (isinstance(notes, dict) and all(type(v) is str for v in notes.values())):
        raise _MalformedError("`__metadata__` must map text to text")
    return entries


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, _ in pairs:
            if key not in result:
                raise _MalformedError(f"the key `{key}` appears twice")
            del result[key]
    return result


def _not_json(word: str) -> None:
    raise _MalformedError(f"`{word}` is not JSON")


def _extent(file: WeightFile, key: str, entry: Any, base: int) -> tuple[FileStorage, int]:
    """A header's entry as a storage, and the position after its last byte."""
    try:
        name, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _MalformedError(f"`{key}` needs a dtype, a shape and two data_offsets") from None
    dtype = _DTYPES.get(name) if type(name) is str else None
    if dtype is None:
        if name in ("F4", "F6_E2M3", "F6_E3M2"):
            raise InputError(
                f"`{key}` in {file.name} has the dtype {name}, which is not supported", hint=SUPPORTED_HINT
            )
        raise _MalformedError(f"`{key}` has the unknown dtype `{name!s:.40}`")
    if type(start) is not int or type(stop) is not int or not 0 <= start <= stop < 2**64:
        raise _MalformedError(f"the data_offsets of `{key}` are not a range of bytes")
    if type(shape) is not list or len(shape) > MAX_DIMENSIONS:
        raise _MalformedError(f"the shape of `{key}` is not a list of at most {MAX_DIMENSIONS} sizes")
    needed = addressed = dtype.itemsize
    for size in shape:
        if type(size) is not int or size < 0 or (addressed := addressed * (size or 1)) >= 2**63:
            raise _MalformedError(f"the shape of `{key}` has the impossible size {size!r:.40}")
        needed *= size
    if needed != stop - start:
        raise _MalformedError(f"`{key}` is {name}{shape}, which takes {needed:,} bytes, not {stop - start:,}")
    return FileStorage(file, key, dtype, tuple(shape), base + start), base + stop


def _check_tiling(extents: list[tuple[FileStorage, int]], base: int) -> int:
    end, previous = base, ""
    for start, stop, key in sorted((storage.start, stop, storage.key) for storage, stop in extents):
        if start > end:
            raise _MalformedError(f"there is a hole of {start - end:,} bytes before `{key}`")
        if start < end:
            raise _MalformedError(f"`{key}` overlaps `{previous}`")
        end, previous = stop, key
    return end
