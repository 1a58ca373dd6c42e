"""An expectation as a file of bounded size, so that a host without torch or the checkpoint can verify."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import save

from sharding.bundle import Bundle
from sharding.bundle.reference import (
    MARK,
    RECORD_HINT,
    VERSION,
    Heading,
    interface_of,
    metadata_of,
    read_heading,
)
from sharding.errors import InputError
from sharding.files import key_of, replace_file, unwritable_parent
from sharding.ir.paging import PoolSizes
from sharding.runtime.tensor_files import read_inputs
from sharding.theta.layout import Array
from sharding.verify.expectation import Call, Cost, Expectation, Wanted
from sharding.verify.trials import PERIOD

MAX_BYTES = 19_000_000
_MOST_FOR_INPUTS = 0.75  # of that
_BYTES_TO_LIST = 500  # an array in the header and in the contents, at most
_SAMPLE_BYTES = 12  # an element of up to 64 bits, and its row's largest


@dataclass(frozen=True)
class _Stored:
    name: str  # of a flat tensor, which repeats until it fills the shape
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Result:
    shape: tuple[int, ...]
    values: _Stored
    by_row: bool
    is_exact: bool
    step: int
    largest: _Stored | None


@dataclass(frozen=True)
class _Call:
    function: str
    inputs: dict[str, _Stored]
    wanted: dict[str, _Result]
    by_token: bool


@dataclass(frozen=True)
class _Contents:
    reference: str
    tolerance: float
    pools: PoolSizes
    calls: list[_Call]
    cost: Cost | None


class _Arrays:
    """Each is named by its content, so equal ones are stored once and damage shows."""

    def __init__(self, tensors: dict[str, Array]) -> None:
        self.tensors = tensors

    def add(self, array: Array) -> _Stored:
        flat = np.ascontiguousarray(array).reshape(-1)
        for period in (it for it in (1, PERIOD) if it < len(flat)):
            if flat[period:].tobytes() == flat[:-period].tobytes():
                flat = flat[:period]
                break
        self.tensors[name := _name_of(flat)] = flat
        return _Stored(name, array.shape)

    def get(self, stored: _Stored) -> Array:
        return np.resize(self.tensors[stored.name], stored.shape)


def _name_of(flat: Array) -> str:
    return hashlib.sha256(flat.dtype.name.encode() + flat.tobytes()).hexdigest()[:16]


def check_record_path(path: Path) -> None:
    """Before any work."""
    if path.exists() and not (path.is_file() and (metadata_of(path) or not path.stat().st_size)):
        hint = "choose another name, or remove it first"
        raise InputError(f"--record would overwrite {path}, which is no recorded reference", hint=hint)
    if not path.resolve().parent.is_dir() or unwritable_parent(path):
        raise InputError(f"cannot write --record {path}: {path.resolve().parent} is not a writable folder")


def write_record(path: Path, bundle: Bundle, expectation: Expectation) -> int:
    """Gives its size. Results that do not fit are sampled evenly."""
    calls = list(expectation.calls)
    if _bytes_but_results(calls) > _MOST_FOR_INPUTS * MAX_BYTES:
        calls = [call for number, call in enumerate(calls) if number not in expectation.spare]
    if (fixed := _bytes_but_results(calls)) > _MOST_FOR_INPUTS * MAX_BYTES:
        raise InputError(
            f"the inputs of this reference take {fixed:,} bytes, and the whole may take {MAX_BYTES:,}",
            hint="give fewer or smaller samples with --inputs",
        )
    arrays = _Arrays({})
    share = _fair_share(
        [it.values.nbytes for call in calls for it in call.wanted.values()], MAX_BYTES - fixed
    )

    def result(wanted: Wanted) -> _Result:
        if wanted.values.nbytes > share:
            step = math.ceil(wanted.values.size / max(1, share // _SAMPLE_BYTES))
            while math.gcd(step, wanted.values.size) > 1:  # or it would meet only some of the columns
                step += 1
            wanted = wanted.sampled(step)
        largest = None if wanted.largest is None else arrays.add(wanted.largest)
        return _Result(
            wanted.shape, arrays.add(wanted.values), wanted.by_row, wanted.is_exact, wanted.step, largest
        )

    stored = [
        _Call(
            call.function,
            {name: arrays.add(it) for name, it in call.inputs.items()},
            {name: result(it) for name, it in call.wanted.items()},
            call.by_token,
        )
        for call in calls
    ]
    contents = _Contents(
        expectation.reference, expectation.tolerance, expectation.pools, stored, expectation.cost
    )
    heading = Heading(VERSION, interface_of(bundle.manifest), expectation.weights)
    metadata = {
        name: msgspec.json.encode(it).decode() for name, it in ((MARK, heading), ("contents", contents))
    }
    replace_file(path, data := save(arrays.tensors, metadata | {"digest": key_of(metadata["contents"])}))
    return len(data)


def read_record(path: Path, bundle: Bundle) -> Expectation:
    heading, metadata = read_heading(path, bundle), metadata_of(path)
    arrays, text = _Arrays(dict(read_inputs(path))), metadata.get("contents", "")
    if metadata.get("digest") != key_of(text) or any(
        _name_of(it) != name for name, it in arrays.tensors.items()
    ):
        raise InputError(f"the reference {path} is damaged", hint=f"copy it again, or {RECORD_HINT}")
    contents = msgspec.json.decode(text, type=_Contents)

    def wanted(it: _Result) -> Wanted:
        whole = Wanted(it.shape, arrays.get(it.values), it.by_row, it.is_exact, it.step)
        return replace(whole, largest=arrays.get(it.largest)) if it.largest else whole

    calls = [
        Call(
            call.function,
            {name: arrays.get(it) for name, it in call.inputs.items()},
            {name: wanted(it) for name, it in call.wanted.items()},
            call.by_token,
        )
        for call in contents.calls
    ]
    return Expectation(
        contents.reference, contents.tolerance, contents.pools, calls, heading.weights, contents.cost
    )


def _bytes_but_results(calls: Sequence[Call]) -> int:
    arrays = _Arrays({})
    listed = len([arrays.add(it) for call in calls for it in call.inputs.values()])
    listed += sum(len(call.wanted) for call in calls)
    return listed * _BYTES_TO_LIST + sum(it.nbytes for it in arrays.tensors.values())


def _fair_share(sizes: list[int], room: int) -> int:
    """The most that any may take, if the smaller ones leave what they do not need to the others."""
    for number, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - number)):
            return share
        room -= size
    return max(sizes, default=0)
