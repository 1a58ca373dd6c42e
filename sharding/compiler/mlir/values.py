"""Typed MLIR values, whose Python operators write arithmetic, and the spelling of literals."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from sharding.compiler.mlir.code import Code

Number = int | float
Origin = Literal["here", "call", "outside"]  # who made a tensor's memory

FLOAT8 = "e4m3"  # only in caches, and to IREE as bytes

# Unless it knows the device of what a function imports, IREE copies the function's arguments on every call.
ON_THE_DEVICE = "on(#hal.device.promise<@__device_0>)"


def quoted(text: str | bytes) -> str:
    """A string literal that holds any text as text."""
    data = text.encode() if isinstance(text, str) else text
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(plain)}"'


def float_literal(number: float) -> str:
    """An f64 literal in hexadecimal, which is exact and covers infinities."""
    return "0x" + struct.pack(">d", number).hex().upper()


def names(values: Iterable[Register | Tensor]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Iterable[Register | Tensor]) -> str:
    return ", ".join(value.type for value in values)


def formals(values: Iterable[Register | Tensor]) -> str:
    return ", ".join(f"{value.name}: {value.type}" for value in values)


def shaped(kind: str, shape: Sequence[int | Register], element: str) -> str:
    element = "i8" if element == FLOAT8 else element
    return f"{kind}<{''.join('?x' if isinstance(size, Register) else f'{size}x' for size in shape)}{element}>"


@dataclass(frozen=True)
class Register:
    """A scalar or a one-dimensional vector. Python numbers mix with it as constants of its type."""

    code: Code
    name: str
    type: str

    @property
    def element(self) -> str:
        return re.sub(r"vector<\d+x(\w+)>", r"\1", self.type)

    @property
    def lanes(self) -> int:
        match = re.match(r"vector<(\d+)x", self.type)
        return int(match[1]) if match else 0

    @property
    def is_float(self) -> bool:
        return self.element[0] in "fb"

    def typed(self, element: str) -> str:
        return f"vector<{self.lanes}x{element}>" if self.lanes else element

    def like(self, other: Register | Number) -> Register:
        if not isinstance(other, Register):
            return self.code.constant(other, self.type)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def apply(self, operation: str, *others: Register | Number) -> Register:
        operands = names([self, *map(self.like, others)])
        return self.code.value(f"{operation} {operands} : {self.type}", self.type)

    def _arithmetic(self, on_floats: str, on_integers: str, other: Register | Number) -> Register:
        return self.apply(f"arith.{on_floats if self.is_float else on_integers}", other)

    def __add__(self, other: Register | Number) -> Register:
        return self._arithmetic("addf", "addi", other)

    def __sub__(self, other: Register | Number) -> Register:
        return self._arithmetic("subf", "subi", other)

    def __mul__(self, other: Register | Number) -> Register:
        return self._arithmetic("mulf", "muli", other)

    def __truediv__(self, other: Register | Number) -> Register:
        return self.apply("arith.divf", other)

    def __floordiv__(self, other: Register | int) -> Register:
        return self.apply("arith.divui", other)

    def __mod__(self, other: Register | int) -> Register:
        return self.apply("arith.remui", other)

    def __and__(self, other: Register | int) -> Register:
        return self.apply("arith.andi", other)

    def __lshift__(self, other: Register | int) -> Register:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Register | int) -> Register:
        return self.apply("arith.shrui", other)

    def unravel(self, shape: Sequence[Size]) -> tuple[Register, ...]:
        """The indices of the element with this number, in row-major order."""
        if len(shape) < 2:
            return (self,) * len(shape)
        return (*(self // shape[-1]).unravel(shape[:-1]), self % shape[-1])

    def times_plus(self, factor: Register, addend: Register) -> Register:
        """One fused instruction where the CPU has it."""
        product = f"arith.mulf {names([self, self.like(factor)])} fastmath<contract> : {self.type}"
        operands = names([self.code.value(product, self.type), addend])
        return self.code.value(f"arith.addf {operands} fastmath<contract> : {self.type}", self.type)

    def min(self, other: Register | Number) -> Register:
        return self._arithmetic("minnumf", "minsi", other)

    def max(self, other: Register | Number) -> Register:
        return self._arithmetic("maxnumf", "maxsi", other)

    def compare(self, predicate: str, other: Register | Number) -> Register:
        kind, operands = "f" if self.is_float else "i", names([self, self.like(other)])
        text = f"arith.cmp{kind} {predicate}, {operands} : {self.type}"
        return self.code.value(text, self.typed("i1"))

    def where(self, condition: Register, otherwise: Register | Number) -> Register:
        """This value where `condition` holds."""
        operands = names([condition, self, self.like(otherwise)])
        return self.code.value(f"arith.select {operands} : {condition.type}, {self.type}", self.type)

    def cast(self, operation: str, element: str) -> Register:
        if element == self.element:
            return self
        result = self.typed(element)
        return self.code.value(f"arith.{operation} {self.name} : {self.type} to {result}", result)

    def viewed(self, element: str) -> Register:
        """The same bits, as a vector of another type."""
        if element == self.element:
            return self
        own, new = (int(it.lstrip("bfi")) for it in (self.element, element))
        result = f"vector<{self.lanes * own // new}x{element}>"
        return self.code.value(f"vector.bitcast {self.name} : {self.type} to {result}", result)

    def to_index(self) -> Register:
        return self.cast("index_cast", "index")

    def to_f32(self) -> Register:
        return self.cast("truncf" if self.element == "f64" else "extf", "f32")

    def from_f32(self, element: str) -> Register:
        return self.cast("extf" if element == "f64" else "truncf", element)

    def tanh(self) -> Register:
        return self.apply("math.tanh")

    def exp(self) -> Register:
        return self.apply("math.exp")

    def broadcast(self, lanes: int) -> Register:
        result = f"vector<{lanes}x{self.type}>"
        return self.code.value(f"vector.broadcast {self.name} : {self.type} to {result}", result)

    def elements(self) -> list[Register]:
        """A vector's lanes, or the scalar itself."""
        picks = (
            f"vector.extract {self.name}[{at}] : {self.element} from {self.type}" for at in range(self.lanes)
        )
        return [self.code.value(pick, self.element) for pick in picks] or [self]

    def shuffle(self, other: Register, picks: Sequence[int]) -> Register:
        text = f"vector.shuffle {self.name}, {other.name} {list(picks)} : {self.type}, {other.type}"
        return self.code.value(text, f"vector<{len(picks)}x{self.element}>")

    def reduce(self, kind: str) -> Register:
        text = f"vector.reduction <{kind}>, {self.name} fastmath<reassoc> : {self.type} into {self.element}"
        return self.code.value(text, self.element)


Size = int | Register


def static(size: Size) -> int:
    assert isinstance(size, int)
    return size


@dataclass(frozen=True)
class Tensor:
    """An MLIR tensor, whose dynamic sizes are registers."""

    code: Code
    name: str
    shape: tuple[Size, ...]
    element: str
    origin: Origin = "here"

    @property
    def type(self) -> str:
        return shaped("tensor", self.shape, self.element)

    @property
    def dynamic_sizes(self) -> list[Register]:
        return [size for size in self.shape if isinstance(size, Register)]

    @property
    def sized_type(self) -> str:
        """The type followed by its dynamic sizes, as IREE's own operations spell it."""
        return self.type + (f"{{{names(self.dynamic_sizes)}}}" if self.dynamic_sizes else "")

    def __getitem__(self, indices: tuple[Size, ...]) -> Register:
        at = names(map(self.code.index, indices))
        return self.code.value(f"tensor.extract {self.name}[{at}] : {self.type}", self.element)
