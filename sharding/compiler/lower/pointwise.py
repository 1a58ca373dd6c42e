"""Elementwise operators on scalars or vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sharding.compiler.kernels.formula import COSTLY
from sharding.compiler.mlir import Number, Register
from sharding.ir.graph import Op

aten = torch.ops.aten

WORKING = {torch.float32: "f32", torch.float16: "f32", torch.bfloat16: "f32"}
WORKING |= {torch.int32: "i32", torch.int64: "i64", torch.bool: "i1"}

# A turn in parts so short that their products with a count of turns are exact.
_TURN = (25 / 4, 17 / 512, math.tau - 25 / 4 - 17 / 512)


@dataclass(frozen=True)
class Operation:
    compute: Callable[..., Register]  # takes the operator's arguments; its tensors are of one type
    on_integers: bool = False
    cost: int = 1


def cast(value: Register, element: str) -> Register:
    if value.element == element:
        return value
    if value.element == "index":
        return cast(value.cast("index_cast", "i32"), element)
    if element == "i1":
        return value.compare("une" if value.is_float else "ne", 0)
    if value.is_float:
        return value.cast("fptosi", element)
    if element == "f32":
        return value.cast("uitofp" if value.element == "i1" else "sitofp", element)
    return value.cast({"i1": "extui", "i32": "extsi", "i64": "trunci"}[value.element], element)


def _scaled(x: Register, other: Register | Number, alpha: Number) -> Register:
    return x.like(other) if alpha == 1 else x.like(other) * alpha


def _clamp(x: Register, low: Register | Number | None, high: Register | Number | None) -> Register:
    x = x if low is None else x.apply("arith.maximumf" if x.is_float else "arith.maxsi", low)
    return x if high is None else x.apply("arith.minimumf" if x.is_float else "arith.minsi", high)


def _sigmoid(x: Register) -> Register:
    return x.like(1) / ((x * -1).exp() + 1)


def _gelu(x: Register, approximate: str) -> Register:
    if approximate == "tanh":
        return x * _sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("math.erf") + 1)


def _within_a_turn(angle: Register) -> Register:
    """IREE's own reduction loses the digits that far positions' rotary angles need."""
    turns = (angle * (1 / math.tau) + 0.5).apply("math.floor")
    for part in _TURN:
        angle -= turns * part
    return angle


def _comparing(on_floats: str, on_integers: str) -> Operation:
    return Operation(lambda x, other: x.compare(on_floats if x.is_float else on_integers, other), True)


def _with_scalars(operations: dict[str, Operation]) -> dict[Op, Operation]:
    return {
        getattr(getattr(aten, name), form): it
        for name, it in operations.items()
        for form in ("Tensor", "Scalar")
    }


COMPARISONS = _with_scalars(
    {"eq": _comparing("oeq", "eq"), "ne": _comparing("une", "ne")}
    | {name: _comparing(f"o{name}", f"s{name}") for name in ("lt", "le", "gt", "ge")}
)
ARITHMETIC = _with_scalars(
    {
        "add": Operation(lambda x, other, alpha: x + _scaled(x, other, alpha), True),
        "sub": Operation(lambda x, other, alpha: x - _scaled(x, other, alpha), True),
        "mul": Operation(lambda x, other: x * other, True),
        "div": Operation(lambda x, other: x / other),
    }
) | {
    aten.neg.default: Operation(lambda x: x * -1, True),
    aten.relu.default: Operation(lambda x: _clamp(x, 0, None), True),
    aten.clamp.default: Operation(_clamp, True),
    aten.where.self: Operation(lambda condition, x, other: x.where(condition, other), True),
    aten.rsqrt.default: Operation(lambda x: x.like(1) / x.apply("math.sqrt")),
    aten.exp.default: Operation(Register.exp, cost=COSTLY),
    aten.tanh.default: Operation(Register.tanh, cost=COSTLY),
    aten.sigmoid.default: Operation(_sigmoid, cost=COSTLY),
    aten.gelu.default: Operation(_gelu, cost=COSTLY),
    aten.sin.default: Operation(lambda x: _within_a_turn(x).apply("math.sin"), cost=COSTLY),
    aten.cos.default: Operation(lambda x: _within_a_turn(x).apply("math.cos"), cost=COSTLY),
}
