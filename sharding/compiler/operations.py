"""The operators that shardc lowers itself: those on weights and caches, reshapes and collectives."""

from collections.abc import Callable

import torch

from sharding.compiler import mlir
from sharding.compiler.function import Function, Held, Lowered, element_of
from sharding.compiler.kernels.interface import Kernels, Rows, Scoring
from sharding.compiler.mlir import Tensor, axes
from sharding.compiler.stored import Stored
from sharding.graph.program import ALL_GATHER, ALL_REDUCE, Node, Op
from sharding.graph.rewrites import look_up, multiply_batches, project
from sharding.models.ops import mix_experts, paged_attention, write_cache

aten = torch.ops.aten

VIEW = "!hal.buffer_view"

Lowering = Callable[[Function, Node, Kernels], Lowered | None]  # None leaves the node to the torch dialect


def _result_like(function: Function, node: Node, tensor: Tensor) -> Tensor:
    (result,) = node.results
    return function.code.convert(
        function.code.reshape(tensor, function.shape(result)), element_of(result.dtype)
    )


def _as_rows(function: Function, tensor: Tensor) -> Tensor:
    code = function.code
    return code.reshape(code.convert(tensor, "f32"), (code.product(tensor.shape[:-1]), tensor.shape[-1]))


def _project(function: Function, node: Node, kernels: Kernels) -> Tensor:
    x, weight = (
        _as_rows(function, function.tensor(node.arguments["x"])),
        function.weight(node.arguments["weight"]),
    )
    if weight.transposed and weight.quantization:
        weight = Stored.of(weight.as_tensor("f32"))
    if not all(isinstance(size, int) for size in weight.shape):
        product = _multiply(
            x, weight.as_tensor("f32"), "mk,nk->mn", (x.shape[0], function.shape(node.results[0])[-1])
        )
        return _result_like(function, node, product)
    return _result_like(function, node, kernels.project(x, weight))


def _multiply(left: Tensor, right: Tensor, formula: str, shape: tuple[mlir.Size, ...]) -> Tensor:
    if left.element[0] == "i":
        return left.code.einsum(
            formula, [left, right], shape, left.element, lambda _, a, b, total: total + a * b
        )
    return left.code.einsum(
        formula, [left, right], shape, "f32", lambda _, a, b, total: total + a.to_f32() * b.to_f32()
    )


def _multiply_batches(function: Function, node: Node, kernels: Kernels) -> Tensor:
    code = function.code
    left, right = (
        code.reshape(it, (code.product(it.shape[:-2]), *it.shape[-2:]))
        for it in map(function.tensor, node.operands)
    )
    return _result_like(
        function, node, _multiply(left, right, "bmk,bkn->bmn", (*left.shape[:2], right.shape[2]))
    )


def _look_up(function: Function, node: Node, _: Kernels) -> Tensor:
    weight, rows = function.weight(node.arguments["weight"]), function.tensor(node.arguments["rows"])
    if weight.transposed:
        weight = Stored.of(function.tensor(node.arguments["weight"]))
    element, letters = element_of(node.results[0].dtype), axes(len(rows.shape))

    def read(at: Callable[[str], mlir.Value], number: mlir.Value) -> mlir.Value:
        held = number.compare("ult", function.code.index(weight.shape[0]).cast("index_cast", number.type))
        value = weight.at([number.where(held, 0).to_index(), at("z")]).where(held, 0)
        return value.from_f32(element) if value.is_float else value

    return function.code.einsum(
        f"{letters}->{letters}z", [rows], function.shape(node.results[0]), element, read
    )


def _mix_experts(function: Function, node: Node, kernels: Kernels) -> Tensor:
    code = function.code
    x, chosen, shares = (function.tensor(node.arguments[name]) for name in ("x", "chosen", "shares"))
    gate, up, down = (function.weight(node.arguments[name]) for name in ("gate", "up", "down"))
    x, shares, each = _as_rows(function, x), _as_rows(function, shares), mlir.static(chosen.shape[-1])
    choices = code.reshape(chosen, (code.product(chosen.shape),))
    halves = [kernels.project_by_expert(x, choices, weight, each) for weight in (gate, up)]
    inner = code.map(halves, "f32", lambda gate, up: gate * up / ((gate * -1).exp() + 1))
    outer = code.reshape(kernels.project_by_expert(inner, choices, down, 1), (*shares.shape, x.shape[1]))

    def add(
        _: object, value: mlir.Value, expert: mlir.Value, share: mlir.Value, total: mlir.Value
    ) -> mlir.Value:
        return total + (value * share).where(expert.compare("sge", 0), 0)

    operands = [outer, code.reshape(chosen, shares.shape), shares]
    return _result_like(function, node, code.einsum("mcn,mc,mc->mn", operands, x.shape, "f32", add))


def _rows(function: Function, node: Node) -> Rows:
    return Rows(*(function.tensor(node.arguments[name]) for name in ("start", "count", "page_table")))


def _write_cache(function: Function, node: Node, kernels: Kernels) -> Tensor:
    code, value = function.code, node.arguments["cache"]
    held = function.values[value]
    assert isinstance(held, Held)
    cache = code.tensor(
        function.shape(value),
        element_of(value.dtype),
        lambda it: f"hal.tensor.import consume {held.view.name} : {VIEW} -> {it.sized_type}",
    )
    keys, values = (function.tensor(node.arguments[name]) for name in ("keys", "values"))
    return kernels.write_cache(cache, keys, values, _rows(function, node))


def _attend(function: Function, node: Node, kernels: Kernels) -> Tensor:
    queries, cache, kv_head_of = (
        function.tensor(node.arguments[it]) for it in ("queries", "cache", "kv_head_of")
    )
    scoring = Scoring(*(node.arguments[name] for name in ("scale", "window", "soft_cap")))
    return kernels.attend(queries, cache, kv_head_of, _rows(function, node), scoring)


def _collective(function: Function, node: Node, _: Kernels) -> Tensor:
    code, shape = function.code, function.shape(node.results[0])
    given = code.owned(function.tensor(node.operands[0]))
    view = code.value(f"hal.tensor.export {given.name} : {given.sized_type} -> {VIEW}", VIEW)
    answer = code.value(f"func.call @comm.{node.op.name}({view.name}) : ({VIEW}) -> {VIEW}", VIEW)
    take = f"hal.tensor.import {answer.name} : {VIEW}"
    return code.tensor(shape, given.element, lambda it: f"{take} -> {it.sized_type}", "outside")


def _view(function: Function, node: Node, _: Kernels) -> Lowered:
    source, (result,) = node.operands[0], node.results
    if source.shape == result.shape:
        return function.values[source]
    return function.code.reshape(function.tensor(source), function.shape(result))


def _unchanged(function: Function, node: Node, _: Kernels) -> Lowered | None:
    """Values have no identity, so a copy, or a slice of everything, is the value itself."""
    source = node.operands[0]
    return function.values[source] if source.shape == node.results[0].shape else None


def _convert(function: Function, node: Node, _: Kernels) -> Lowered | None:
    source, (result,) = node.operands[0], node.results
    lowered = function.values[source]
    if source.dtype == result.dtype or (
        isinstance(lowered, Stored) and result.dtype == torch.float32 and source.dtype.is_floating_point
    ):
        return lowered
    if source.dtype.is_floating_point and result.dtype.is_floating_point:
        return function.code.convert(function.tensor(source), element_of(result.dtype))
    return None


def _permute(function: Function, node: Node, _: Kernels) -> Lowered | None:
    lowered = function.values[node.operands[0]]
    swaps = [dim % 2 for dim in node.arguments["dims"]] == [1, 0]
    return lowered.transpose() if swaps and isinstance(lowered, Stored) else None


LOWERINGS: dict[Op, Lowering] = {
    project: _project,
    multiply_batches: _multiply_batches,
    look_up: _look_up,
    mix_experts: _mix_experts,
    write_cache: _write_cache,
    paged_attention: _attend,
    ALL_REDUCE: _collective,
    ALL_GATHER: _collective,
    aten.view.default: _view,
    aten.clone.default: _unchanged,
    aten.slice.Tensor: _unchanged,
    aten.expand.default: _unchanged,
    aten._to_copy.default: _convert,
    aten.permute.default: _permute,
}
