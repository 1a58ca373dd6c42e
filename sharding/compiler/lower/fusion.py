"""The operators that join a formula, instead of each getting a kernel and a pass over memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import sympy
import torch

from sharding.compiler import mlir
from sharding.compiler.kernels.buffer import rounded
from sharding.compiler.kernels.formula import Formula, Place, Reader, spread
from sharding.compiler.kernels.reductions import LARGEST, SUM
from sharding.compiler.lower.function import Function, element_of
from sharding.compiler.lower.pointwise import ARITHMETIC, COMPARISONS, WORKING, cast
from sharding.ir.graph import Node, Op, Value
from sharding.trace.ops import look_up

aten = torch.ops.aten

_CHEAP = 4  # operators, which may be computed again for each use
_HEAD_WIDTH, _HEAD_COST = 256, 24


def fuse(function: Function, node: Node) -> Formula | None:
    """The node's result as a formula, where there is a rule for it."""
    values = [*node.operands, *node.results]
    if node.op not in _RULES or not all(value.dtype in WORKING and 0 not in value.shape for value in values):
        return None
    return _RULES[node.op](function, node)


def _operand(function: Function, value: Value, repeated: bool = False) -> Formula:
    formula, width = function.formula(value), value.shape[-1] if value.shape else 1
    is_narrow = isinstance(width, int) and width <= _HEAD_WIDTH and formula.cost <= _HEAD_COST
    if function.merges_launches and formula.sums_rows and is_narrow and not repeated:
        return formula  # a head's norm is cheaper to compute again within RoPE than a launch is
    if formula.cost > _CHEAP and (repeated or function.uses[value] > 1) and formula.shape[-1:] != (1,):
        return Formula.of(function.tensor(value))
    return formula


def _derived(
    function: Function,
    node: Node,
    sources: Sequence[Formula],
    compute: Callable[[Reader, Place], mlir.Register],
    cost: int = 0,
) -> Formula:
    (result,) = node.results
    return Formula(
        function.shape(result),
        element_of(result.dtype),
        compute,
        frozenset().union(*(source.sections for source in sources)),
        cost + sum(source.cost for source in sources),
        any(source.sums_rows for source in sources),
        math.gcd(*(source.shifts for source in sources)),
    )


def _broadcast(reader: Reader, source: Formula, place: Place) -> mlir.Register:
    own = place.indices[len(place.indices) - len(source.shape) :]
    indices = tuple(0 if size == 1 else index for size, index in zip(source.shape, own, strict=True))
    return reader.read(source, replace(place, indices=indices))


def _pointwise(function: Function, node: Node) -> Formula | None:
    (result,), arguments = node.results, list(node.arguments.values())
    if not all(isinstance(it, Value | int | float | str | None) or _is_size(it) for it in arguments):
        return None
    working = WORKING[_promoted(arguments) if node.op in COMPARISONS else result.dtype]
    operation = (COMPARISONS | ARITHMETIC)[node.op]
    if working not in operation.elements:
        return None
    sources = {value: _operand(function, value, value.shape != result.shape) for value in node.operands}
    sizes = {it: function.code.index(function.size(it)) for it in arguments if _is_size(it)}

    def compute(reader: Reader, place: Place) -> mlir.Register:
        code = reader.kernel.code
        read = {value: _broadcast(reader, source, place) for value, source in sources.items()}
        read |= {size: code.index(reader.kernel.size(it)) for size, it in sizes.items()}
        lanes = max(value.lanes for value in read.values())
        operands: list[Any] = []
        for name, it in node.arguments.items():
            if it in read:
                operands.append(spread(read[it] if name == "condition" else cast(read[it], working), lanes))
            else:
                operands.append(spread(code.constant(it, working), lanes) if name == "self" else it)
        return operation.compute(*operands)

    return _derived(function, node, list(sources.values()), compute, operation.cost)


def _is_size(argument: object) -> bool:
    return isinstance(argument, sympy.Expr) and bool(argument.is_integer)


def _promoted(arguments: Sequence[Any]) -> torch.dtype:
    first, *others = (
        torch.empty([1] * len(it.shape), dtype=it.dtype)
        if isinstance(it, Value)
        else 1
        if _is_size(it)
        else it
        for it in arguments
    )
    return torch.result_type(first, others[0] if others else first)


def _convert(function: Function, node: Node) -> Formula:
    source, dtype = _operand(function, node.operands[0]), node.results[0].dtype

    def compute(reader: Reader, place: Place) -> mlir.Register:
        value = cast(reader.read(source, place), WORKING[dtype])
        return rounded(value, element_of(dtype)) if value.is_float else value

    return _derived(function, node, [source], compute)


def _expand(function: Function, node: Node) -> Formula:
    source = _operand(function, node.operands[0], repeated=True)
    return _derived(function, node, [source], lambda reader, place: _broadcast(reader, source, place))


def _reordered(function: Function, node: Node, taken_from: Sequence[int | None]) -> Formula:
    """The operand's dimension d is the result's `taken_from[d]`, or has size 1."""
    source = _operand(function, node.operands[0])

    def compute(reader: Reader, place: Place) -> mlir.Register:
        indices = tuple(0 if dim is None else place.indices[dim] for dim in taken_from)
        return reader.read(source, replace(place, indices=indices))

    return _derived(function, node, [source], compute)


def _view(function: Function, node: Node) -> Formula | None:
    """Only dimensions of size 1 may come and go. Any other view of memory is free anyway."""
    before, after = node.operands[0].shape, node.results[0].shape
    source, kept = function.values[node.operands[0]], [dim for dim, size in enumerate(after) if size != 1]
    if not isinstance(source, Formula) or [size for size in before if size != 1] != [
        after[dim] for dim in kept
    ]:
        return None
    # A row may become a column, of which each row reads one scalar; the reverse would need a gather.
    if (
        not before
        or not after
        or (before[-1] != after[-1] and (after[-1] != 1 or source.sections or source.sums_rows))
    ):
        return None
    dims = iter(kept)
    return _reordered(function, node, [None if size == 1 else next(dims) for size in before])


def _permute(function: Function, node: Node) -> Formula | None:
    rank = len(node.results[0].shape)
    order = [dim % rank for dim in node.arguments["dims"]]
    return (
        _reordered(function, node, list(map(order.index, range(rank)))) if order[-1:] == [rank - 1] else None
    )


def _slice(function: Function, node: Node) -> Formula | None:
    value, dim, start, _, step = node.arguments.values()
    dim, start, length = dim % len(value.shape), start or 0, node.results[0].shape[dim]
    if step != 1 or not isinstance(start, int) or start < 0:
        return None
    source, of_columns = _operand(function, value), dim == len(value.shape) - 1
    if (source.sections and of_columns) or (source.sums_rows and not of_columns):
        source = Formula.of(function.tensor(value))

    def compute(reader: Reader, place: Place) -> mlir.Register:
        indices = (*place.indices[:dim], place.indices[dim] + start, *place.indices[dim + 1 :])
        return reader.read(source, replace(place, indices=indices))

    sliced = _derived(function, node, [source], compute)
    return (
        replace(sliced, shifts=math.gcd(sliced.shifts, start if of_columns else 0)) if length != 0 else None
    )


def _concatenate(function: Function, node: Node) -> Formula | None:
    shape = node.results[0].shape
    if node.arguments["dim"] % len(shape) != len(shape) - 1 or not isinstance(shape[-1], int):
        return None
    sources = [_operand(function, value) for value in node.operands]
    starts = list(accumulate((value.shape[-1] for value in node.operands[:-1]), initial=0))

    def compute(reader: Reader, place: Place) -> mlir.Register:
        start, source = [pair for pair in zip(starts, sources, strict=True) if pair[0] <= place.section][-1]
        inside = Place((*place.indices[:-1], place.indices[-1] - start), place.lanes, place.section - start)
        return cast(reader.read(source, inside), WORKING[node.results[0].dtype])

    edges = {
        start + at for start, source in zip(starts, sources, strict=True) for at in (0, *source.sections)
    }
    return replace(_derived(function, node, sources, compute), sections=frozenset(edges - {0}))


def _reduce(function: Function, node: Node) -> Formula | None:
    value, dims, keep = (node.arguments[name] for name in ("self", "dim", "keepdim"))
    floats = value.dtype.is_floating_point and node.results[0].dtype.is_floating_point
    if len(dims or ()) != 1 or not value.shape or not floats:
        return None
    dim, reduction = dims[0] % len(value.shape), LARGEST if node.op is aten.amax.default else SUM
    if dim < len(value.shape) - 1:
        source = function.formula(value)
        total = reduction.across_rows(
            Formula.of(function.tensor(value)) if source.sums_rows else source, dim, keep
        )
    elif not keep:
        return None
    else:
        total = reduction.along_rows(function.formula(value))
    count = function.size(value.shape[dim]) if node.op is aten.mean.dim else 1

    def compute(reader: Reader, place: Place) -> mlir.Register:
        return reader.read(total, place) / cast(reader.kernel.code.index(reader.kernel.size(count)), "f32")

    return _derived(function, node, [total], compute)


def _look_up(function: Function, node: Node) -> Formula:
    weight, rows = function.weight(node.arguments["weight"]), function.formula(node.arguments["rows"])
    if rows.sections or rows.sums_rows:
        rows = Formula.of(function.tensor(node.arguments["rows"]))

    def compute(reader: Reader, place: Place) -> mlir.Register:
        code, number = reader.kernel.code, reader.read(rows, Place(place.indices[:-1]))
        held = number.compare("ult", cast(code.index(reader.kernel.size(weight.outputs)), number.type))
        row, column = number.where(held, 0).to_index(), code.index(place.indices[-1])
        parts = {role: reader.kernel.buffer(part) for role, part in weight.parts.items()}
        if weight.quantization is None and not weight.transposed:
            return parts["values"].vector((row, column), place.lanes).where(held, 0)
        order = -1 if weight.transposed else 1
        values = [weight.at((row, column + lane)[::order], parts) for lane in range(place.lanes or 1)]
        return (code.vector(values) if place.lanes else values[0]).where(held, 0)

    return _derived(function, node, [], compute, rows.cost + 1)


def _count(function: Function, node: Node) -> Formula | None:
    start, step, working = node.arguments["start"], node.arguments["step"], WORKING[node.results[0].dtype]
    if not isinstance(start, int) or not isinstance(step, int):
        return None

    def compute(reader: Reader, place: Place) -> mlir.Register:
        code = reader.kernel.code
        index = cast(code.index(place.indices[0]), "i32")
        lanes = (
            code.constant(range(place.lanes), f"vector<{place.lanes}xi32>") + index if place.lanes else index
        )
        return cast(lanes, working) * step + start

    return _derived(function, node, [], compute)


def _fill(function: Function, node: Node) -> Formula | None:
    number, working = (
        node.arguments.get("fill_value", node.arguments.get("s")),
        WORKING[node.results[0].dtype],
    )
    if not isinstance(number, int | float):
        return None
    return _derived(
        function,
        node,
        [],
        lambda reader, _: reader.kernel.code.constant(bool(number) if working == "i1" else number, working),
    )


_RULES: dict[Op, Callable[[Function, Node], Formula | None]] = {
    **dict.fromkeys([*ARITHMETIC, *COMPARISONS], _pointwise),
    **dict.fromkeys([aten.sum.dim_IntList, aten.mean.dim, aten.amax.default], _reduce),
    **dict.fromkeys([aten.full.default, aten.scalar_tensor.default], _fill),
    aten._to_copy.default: _convert,
    aten.expand.default: _expand,
    look_up: _look_up,
    aten.view.default: _view,
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.cat.default: _concatenate,
    aten.arange.start_step: _count,
}
