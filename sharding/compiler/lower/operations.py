"""The operators that shardc lowers itself: those on weights and state, reshapes and collectives."""

from collections.abc import Callable

import torch

from sharding.compiler import mlir
from sharding.compiler.kernels import slots
from sharding.compiler.kernels.interface import Rows, Scoring
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.calls import VIEW
from sharding.compiler.lower.function import Function, Lowered, element_of
from sharding.compiler.mlir import ON_THE_DEVICE, Code, Tensor
from sharding.ir.graph import ALL_GATHER, ALL_REDUCE, Constant, Node, Op, Value
from sharding.trace.ops import (
    mix_experts,
    multiply_batches,
    paged_attention,
    project,
    read_slots,
    write_cache,
    write_slots,
)

aten = torch.ops.aten

_UNLESS_RESIZED = {aten.view.default, aten.clone.default, aten.slice.Tensor, aten.expand.default}


def shortcut(function: Function, node: Node) -> Lowered | None:
    """The result of a node that needs no code, and leaves a weight as it is stored."""
    if not node.operands:
        return None
    source, result = node.operands[0], node.results[0]
    lowered, is_weight = function.values[source], isinstance(function.values[source], WeightParts)
    if node.op in _UNLESS_RESIZED and source.shape == result.shape:
        return lowered
    if node.op is aten._to_copy.default:
        widens = is_weight and source.dtype.is_floating_point and result.dtype == torch.float32
        return lowered if widens or source.dtype == result.dtype else None
    if node.op is aten.permute.default and isinstance(lowered, WeightParts) and len(source.shape) == 2:
        return lowered.transpose() if node.arguments["dims"][0] % 2 else lowered
    return None


def constant(code: Code, op: Constant) -> Tensor:
    element = element_of(op.data.dtype)
    data = str(op.data.tolist()).lower() if element == "i1" else f'"0x{op.bytes.hex()}"'
    return code.tensor(
        op.data.shape, element, lambda it: f"arith.constant dense<{data}> : {it.type}", "outside"
    )


def _result_like(function: Function, node: Node, tensor: Tensor) -> Tensor:
    (result,) = node.results
    return function.convert(function.code.reshape(tensor, function.shape(result)), element_of(result.dtype))


def _as_rows(function: Function, value: Value) -> Tensor:
    code, tensor = function.code, function.tensor(value, "f32")
    return code.reshape(tensor, (code.product(tensor.shape[:-1]), tensor.shape[-1]))


def _project(function: Function, node: Node) -> Tensor:
    x, matrix = _as_rows(function, node.arguments["x"]), node.arguments["weight"]
    weight = function.weight(matrix)
    if not all(isinstance(size, int) for size in matrix.shape):
        right = WeightParts.of(function.tensor(matrix)).transpose().as_tensor()
        left, right = (function.code.reshape(it, (1, *it.shape)) for it in (x, right))
        return _result_like(function, node, function.kernels.multiply_batches(left, right))
    if weight.transposed and weight.quantization:
        weight = WeightParts.of(weight.as_tensor())
    return _result_like(function, node, function.kernels.project(x, weight))


def _multiply_batches(function: Function, node: Node) -> Tensor:
    code = function.code
    left, right = (
        code.reshape(it, (code.product(it.shape[:-2]), *it.shape[-2:]))
        for it in map(function.tensor, node.operands)
    )
    return _result_like(function, node, function.kernels.multiply_batches(left, right))


def _mix_experts(function: Function, node: Node) -> Tensor:
    code, kernels, chosen = function.code, function.kernels, function.tensor(node.arguments["chosen"])
    x, shares = (_as_rows(function, node.arguments[name]) for name in ("x", "shares"))
    gate, up, down = (function.weight(node.arguments[name]) for name in ("gate", "up", "down"))
    choices = code.reshape(chosen, (code.product(chosen.shape),))
    halves = [kernels.project_by_expert(x, choices, it, mlir.static(chosen.shape[-1])) for it in (gate, up)]
    inner = code.map(halves, "f32", lambda gate, up: gate * up / ((gate * -1).exp() + 1))
    outer = code.reshape(kernels.project_by_expert(inner, choices, down, 1), (*shares.shape, x.shape[1]))

    def add(
        _: object, value: mlir.Register, expert: mlir.Register, share: mlir.Register, total: mlir.Register
    ) -> mlir.Register:
        return total + (value * share).where(expert.compare("sge", 0), 0)

    operands = [outer, code.reshape(chosen, shares.shape), shares]
    return _result_like(function, node, code.einsum("mcn,mc,mc->mn", operands, x.shape, "f32", add))


def _tensors(function: Function, node: Node, *names: str) -> list[Tensor]:
    return [function.tensor(node.arguments[name]) for name in names]


def _write_cache(function: Function, node: Node) -> Tensor:
    cache, keys, values, *rows = _tensors(
        function, node, "cache", "keys", "values", "start", "count", "page_table"
    )
    return function.kernels.write_cache(cache, keys, values, Rows(*rows))


def _attend(function: Function, node: Node) -> Tensor:
    queries, cache, kv_head_of = _tensors(function, node, "queries", "cache", "kv_head_of")
    rows = Rows(*_tensors(function, node, "start", "count", "page_table"))
    scoring = Scoring(*(node.arguments[name] for name in ("scale", "window", "soft_cap")))
    return function.kernels.attend(queries, cache, kv_head_of, rows, scoring)


def _read_slots(function: Function, node: Node) -> list[Tensor]:
    return slots.read(function.kernels, *_tensors(function, node, "state", "slots", "start"))


def _write_slots(function: Function, node: Node) -> Tensor:
    return slots.write(function.kernels, *_tensors(function, node, "state", "slots", "values"))


def _collective(function: Function, node: Node) -> Tensor:
    code, shape = function.code, function.shape(node.results[0])
    given = function.handed_out(node.operands[0])
    view = code.value(f"hal.tensor.export {given.name} : {given.sized_type} -> {VIEW}", VIEW)
    answer = code.value(f"util.call @comm.{node.op.name}({view.name}) : ({VIEW}) -> {VIEW}", VIEW)
    take = f"hal.tensor.import {ON_THE_DEVICE} {answer.name} : {VIEW}"
    return code.tensor(shape, given.element, lambda it: f"{take} -> {it.sized_type}", "outside")


def _view(function: Function, node: Node) -> Tensor:
    return function.code.reshape(function.tensor(node.operands[0]), function.shape(node.results[0]))


LOWERINGS: dict[Op, Callable[[Function, Node], Tensor | list[Tensor]]] = {
    project: _project,
    multiply_batches: _multiply_batches,
    mix_experts: _mix_experts,
    write_cache: _write_cache,
    paged_attention: _attend,
    read_slots: _read_slots,
    write_slots: _write_slots,
    ALL_REDUCE: _collective,
    ALL_GATHER: _collective,
    aten.view.default: _view,
}
