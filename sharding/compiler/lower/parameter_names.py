"""A module's parameters as data: their names in one string, which its initializer walks.

A global for each would cost the compiler milliseconds apiece, so that deep models would compile slowly.
"""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from sharding.bundle.manifest import Parameter
from sharding.compiler.mlir import ON_THE_DEVICE, Code, Register, Tensor, quoted

_PLACEHOLDER = '"shardc.listing"'
_LIST, _TEXT, _FENCE = "!util.list<!hal.buffer>", "!util.buffer", "!hal.fence"
_USAGE = "TransferSource|TransferTarget|DispatchStorageRead|DispatchStorageWrite|SharingImmutable"
_WORD = 8


def names_literal(parameters: Sequence[Parameter]) -> str:
    """A string literal. By rising size: each one's number and name length, as int64, and its padded name."""
    entries = []
    for number, parameter in enumerate(parameters):
        name, size = parameter.name.encode(), math.prod(parameter.shape) * np.dtype(parameter.dtype).itemsize
        entries.append((size, struct.pack("<qq", number, len(name)) + name + bytes(-len(name) % _WORD)))
    return quoted(b"".join(entry for _, entry in sorted(entries)))


def with_names(text: bytes, listing: str) -> bytes:
    return text.replace(_PLACEHOLDER.encode(), listing.encode())


def loader(sizes: Sequence[int]) -> str:
    """The initializer that loads parameters of these byte sizes from the scope `model` into a list."""
    code = Code()
    listing = code.value(f"util.buffer.constant <alignment = {_WORD}> : {_TEXT} = {_PLACEHOLDER}", _TEXT)
    extent = code.value(f"util.buffer.size {listing.name} : {_TEXT}", "index")
    listed = code.value(f"util.list.create : {_LIST}", _LIST)
    code.line(f"util.list.resize {listed.name}, {code.index(len(sizes)).name} : {_LIST}")

    def word(at: Register) -> Register:
        where = f"{listing.name}[{at.name} for {code.index(_WORD).name}]"
        return code.value(f"util.buffer.load {where} : {_TEXT}{{{extent.name}}} -> i64", "i64").to_index()

    def load_next(size: int, _: Register, places: list[Register]) -> list[Register]:
        number, length, start = word(places[0]), word(places[0] + _WORD), places[0] + 2 * _WORD
        between = f"{_TEXT}{{{extent.name}}} -> {_TEXT}{{{length.name}}}"
        name = code.value(f"util.buffer.slice {listing.name}[{start.name}] : {between}", _TEXT)
        code.line(f"util.list.set {listed.name}[{number.name}], {_load(code, name, size).name} : {_LIST}")
        return [start + (length + (_WORD - 1)) // _WORD * _WORD]

    places = [code.index(0)]
    for size, count in sorted(Counter(sizes).items()):  # IREE takes a name as a value, but not a size
        places = code.loop(0, count, 1, partial(load_next, size), places)
    code.line(f"util.global.store {listed.name}, @parameters : {_LIST}")
    return f"util.global private @parameters : {_LIST}\nutil.initializer {{\n{code.text()}\n  util.return\n}}"


def _load(code: Code, name: Register, size: int) -> Register:
    device = code.value(f"stream.context.resolve {ON_THE_DEVICE} : !hal.device", "!hal.device")
    scope = code.value(f'util.buffer.constant : {_TEXT} = "model"', _TEXT)
    memory = code.value('hal.memory_type<"DeviceLocal"> : i32', "i32")
    usage = code.value(f'hal.buffer_usage<"{_USAGE}"> : i32', "i32")
    now = code.value(f"util.null : {_FENCE}", _FENCE)
    done = code.value(
        f'hal.fence.create device({device.name} : {device.type}) flags("None") : {_FENCE}', _FENCE
    )
    start, length = code.constant(0, "i64"), code.index(size)
    buffer = code.value(
        f"io_parameters.load<{device.name} : {device.type}> affinity({code.constant(-1, 'i64').name})"
        f" wait({now.name}) signal({done.name}) type({memory.name}) usage({usage.name})"
        f" {{ {scope.name}::{name.name}[{start.name}] : !hal.buffer{{{length.name}}} }}",
        "!hal.buffer",
    )
    forever = code.constant(-1, "i32")
    status = code.value(
        f'hal.fence.await until([{done.name}]) timeout_millis({forever.name}) flags("None") : i32', "i32"
    )
    code.line(f'util.status.check_ok {status.name}, "cannot load a parameter"')
    return buffer


def parameter_at(code: Code, number: Register, shape: Sequence[int], element: str) -> Tensor:
    listed = code.value(f"util.global.load @parameters : {_LIST}", _LIST)
    buffer = code.value(f"util.list.get {listed.name}[{number.name}] : {_LIST}", "!hal.buffer")
    take = f"hal.tensor.import {ON_THE_DEVICE} {buffer.name} : {buffer.type}"
    return code.tensor(shape, element, lambda it: f"{take} -> {it.type}", "outside")
