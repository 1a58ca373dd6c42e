"""Elementwise operators on scalars or vectors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from sharding.compiler.kernels.formula import COSTLY
from sharding.compiler.lower import division
from sharding.compiler.lower import float_functions as floats
from sharding.compiler.mlir import Number, Register
from sharding.ir.graph import Op

aten = torch.ops.aten

WORKING = {torch.float32: "f32", torch.float16: "f32", torch.bfloat16: "f32"}
WORKING |= {torch.int32: "i32", torch.int64: "i64", torch.bool: "i1"}

FLOATS, NUMBERS, ALL = ("f32",), ("f32", "i32", "i64"), ("f32", "i32", "i64", "i1")
_FORMS = ("default", "Tensor", "Scalar", "Tensor_Scalar", "Tensor_Tensor", "Scalar_Tensor")

Operand = Register | Number


@dataclass(frozen=True)
class Operation:
    compute: Callable[..., Register]  # takes the operator's arguments; its tensors are of one type
    elements: tuple[str, ...] = FLOATS  # the types that it takes
    cost: int = 1


def cast(value: Register, element: str) -> Register:
    if value.element == element:
        return value
    if value.element == "index":
        return cast(value.cast("index_cast", "i64" if element == "i64" else "i32"), element)
    if element == "i1":
        return value.compare("une" if value.is_float else "ne", 0)
    if value.is_float:
        return value.cast("fptosi", element)
    if element == "f32":
        return value.cast("uitofp" if value.element == "i1" else "sitofp", element)
    return value.cast({"i1": "extui", "i32": "extsi", "i64": "trunci"}[value.element], element)


def _by_type(x: Register, other: Operand, on_floats: str, on_integers: str, on_truths: str) -> Register:
    name = on_floats if x.is_float else on_truths if x.element == "i1" else on_integers
    return x.apply(f"arith.{name}", other)


def _scaled(x: Register, other: Operand, alpha: Number) -> Register:
    return x.like(other) if alpha == 1 else x.like(other) * alpha


def _maximum(x: Register, other: Operand) -> Register:
    return _by_type(x, other, "maximumf", "maxsi", "ori")


def _minimum(x: Register, other: Operand) -> Register:
    return _by_type(x, other, "minimumf", "minsi", "andi")


def _clamp(x: Register, low: Operand | None, high: Operand | None) -> Register:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _sign(x: Register) -> Register:
    above, below = (cast(COMPARISONS[it].compute(x, 0), x.element) for it in (aten.gt.Scalar, aten.lt.Scalar))
    return above - below


def _power(x: Register, exponent: Operand) -> Register:
    if x.is_float:
        return floats.power(x, exponent)
    count, result, square = x.like(exponent), x.like(1), x
    for bit in range(int(x.element[1:]) - 1):
        result, square = (result * square).where((count & 1 << bit).compare("ne", 0), result), square * square
    return result.where(floats.either(count.compare("sge", 0), floats.size_of(x).compare("eq", 1)), 0)


def _shifting(name: str) -> Operation:
    """A shift by the width or more, or by a negative count, moves every bit out."""

    def compute(x: Register, other: Operand) -> Register:
        count, width = x.like(other), int(x.element[1:])
        is_within = count.compare("ult", width)
        shifted = x.apply(f"arith.{name}", count.where(is_within, width - 1))
        return shifted.where(is_within, 0) if name == "shli" else shifted

    return Operation(compute, NUMBERS[1:])


def _bitwise(name: str) -> Operation:
    return Operation(lambda x, other: x.apply(f"arith.{name}i", other), ALL[1:])


def _comparing(name: str) -> Operation:
    def compute(x: Register, other: Operand) -> Register:
        prefix = "" if name in ("eq", "ne") else "u" if x.element == "i1" else "s"
        return x.compare(("u" if name == "ne" else "o") + name if x.is_float else prefix + name, other)

    return Operation(compute, ALL)


def _in_all_forms(operations: Mapping[str, Operation]) -> dict[Op, Operation]:
    return {
        getattr(getattr(aten, name), form): operation
        for name, operation in operations.items()
        for form in _FORMS
        if form in getattr(aten, name).overloads()
    }


_COSTLY: dict[str, Callable[..., Register]] = {
    **{name: getattr(floats, name) for name in ("log", "log1p", "log2", "log10", "expm1", "sigmoid", "gelu")},
    **{name: getattr(floats, name) for name in ("sin", "cos", "asin", "acos", "atan2")},
    **{name: getattr(floats, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    "exp": Register.exp,
    "exp2": lambda x: floats.power(x.like(2), x),
    "tanh": Register.tanh,
    "tan": lambda x: floats.sin(x) / floats.cos(x),
    "atan": lambda x: floats.atan2(x, 1),
    "erf": lambda x: x.apply("math.erf").where(x.compare("ord", x), x),
}
# These compute in their operands' common type, and all others in their result's.
COMPARISONS = _in_all_forms(
    {name: _comparing(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    | {
        "isnan": Operation(lambda x: x.compare("uno", x)),
        "isinf": Operation(lambda x: floats.size_of(x).compare("oeq", math.inf)),
        "signbit": Operation(floats.is_negative, NUMBERS),
    }
)
ARITHMETIC = _in_all_forms(
    {name: Operation(compute, cost=COSTLY) for name, compute in _COSTLY.items()}
    | {f"{kind}_{name}": _bitwise(name) for kind in ("bitwise", "logical") for name in ("and", "or", "xor")}
    | dict.fromkeys(["bitwise_not", "logical_not"], Operation(lambda x: x.apply("arith.xori", -1), ALL[1:]))
    | dict.fromkeys(["bitwise_left_shift", "__lshift__"], _shifting("shli"))
    | dict.fromkeys(["bitwise_right_shift", "__rshift__"], _shifting("shrsi"))
    | dict.fromkeys(["clamp", "hardtanh"], Operation(_clamp, NUMBERS))
    | {
        "add": Operation(
            lambda x, other, alpha: _by_type(x, _scaled(x, other, alpha), "addf", "addi", "ori"), ALL
        ),
        "sub": Operation(lambda x, other, alpha: x - _scaled(x, other, alpha), NUMBERS),
        "mul": Operation(lambda x, other: _by_type(x, other, "mulf", "muli", "andi"), ALL),
        "div": Operation(lambda x, other: x / other),
        "fmod": Operation(division.fmod, NUMBERS, COSTLY),
        "remainder": Operation(division.remainder, NUMBERS, COSTLY),
        "pow": Operation(_power, NUMBERS, COSTLY),
        "neg": Operation(lambda x: x * -1, NUMBERS),
        "abs": Operation(floats.size_of, NUMBERS),
        "sign": Operation(_sign, NUMBERS),
        "copysign": Operation(floats.with_sign),
        "floor": Operation(floats.floor, NUMBERS),
        "ceil": Operation(lambda x: floats.floor(x * -1) * -1, NUMBERS),
        "trunc": Operation(floats.truncated, NUMBERS),
        "round": Operation(floats.nearest, NUMBERS),
        "relu": Operation(lambda x: _maximum(x, 0), NUMBERS),
        "maximum": Operation(_maximum, ALL),
        "minimum": Operation(_minimum, ALL),
        "fmax": Operation(lambda x, other: _by_type(x, other, "maxnumf", "maxsi", "ori"), ALL),
        "fmin": Operation(lambda x, other: _by_type(x, other, "minnumf", "minsi", "andi"), ALL),
        "sqrt": Operation(floats.sqrt),
        "rsqrt": Operation(lambda x: x.like(1) / floats.sqrt(x)),
        "reciprocal": Operation(lambda x: x.like(1) / x),
    }
) | {
    **dict.fromkeys(
        [aten.div.Tensor_mode, aten.div.Scalar_mode], Operation(division.divide, NUMBERS, COSTLY)
    ),
    aten.where.self: Operation(lambda condition, x, other: x.where(condition, other), ALL),
}
