"""The operators that shardc lowers itself: those on weights and state, reshapes and collectives."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial

import torch

from sharding.compiler.kernels import convolution, indexing, recurrent, sampling, selection, serial
from sharding.compiler.kernels.chunked_scan import Recurrence
from sharding.compiler.kernels.formula import Formula
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.kernels.interface import Attending, Indexed, Whole
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.calls import VIEW, exported, imported
from sharding.compiler.lower.function import Function, Lowered, element_of
from sharding.compiler.mlir import Code, Size, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.graph import (
    ALL_GATHER,
    ALL_REDUCE,
    CHOOSE_TOKENS,
    FROM_EXPERTS,
    TO_EXPERTS,
    Collective,
    Constant,
    Node,
    Op,
    Value,
)
from sharding.ir.paging import TOKENS_DIM
from sharding.trace.ops import (
    accumulated,
    batch_matmul,
    best_so_far,
    causal_convolution,
    choose_keys,
    complete_groups,
    indexed_attention,
    linear,
    linear_by_expert,
    order_of,
    paged_attention,
    read_slots,
    scan,
    scatter_into,
    whole_attention,
    write_cache,
    write_groups,
    write_slots,
)

aten = torch.ops.aten

_UNLESS_RESIZED = {aten.view.default, aten.clone.default, aten.slice.Tensor, aten.expand.default}
_MOST_WINDOWS = 2**24  # elements, of one item of a convolution's batch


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
    if node.op is aten.permute.default and isinstance(lowered, WeightParts) and len(source.shape) in (2, 3):
        *experts, rows, columns = range(len(source.shape))
        order = [dim % len(source.shape) for dim in node.arguments["dims"]]
        return lowered.transpose() if order == [*experts, columns, rows] else None
    if isinstance(lowered, WeightParts) and _is_read_by_head(function, lowered) and not lowered.transposed:
        return _rows_by_head(lowered, node)
    return None


def _is_read_by_head(function: Function, weight: WeightParts) -> bool:
    """Whether its heads are multiplied as experts are. A card has a faster kernel for plain batches."""
    return bool(weight.quantization) or function.kernels.threads_per_row == 1


def _rows_by_head(weight: WeightParts, node: Node) -> WeightParts | None:
    """Latent attention takes some of each head's rows of one matrix."""
    before, after = node.operands[0].shape, node.results[0].shape
    if len(after) != 3 or before[-1] != after[-1] or not all(isinstance(size, int) for size in after):
        return None
    if node.op is aten.view.default and len(before) == 2 and node.results[0].dtype.is_floating_point:
        return replace(weight, shape=after, window=(after[1], 0))
    if node.op is aten.slice.Tensor and weight.window:
        _, dim, start, stop, step = node.arguments.values()
        if dim % 3 == 1 and step == 1:
            stride, first = weight.window
            return replace(weight, shape=after, window=(stride, first + range(before[1])[start:stop].start))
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
    code, tensor = function.code, function.tensor(value, "f32" if value.dtype == torch.float64 else None)
    return code.reshape(tensor, (code.product(tensor.shape[:-1]), tensor.shape[-1]))


def _pending(function: Function, value: Value, is_taken: bool = False) -> Formula | None:
    """The value as a formula, if it is still one and the kernel that reads it can compute it."""
    lowered = function.values[value]
    is_taken = (is_taken or function.kernels.takes_formulas) and value.dtype != torch.float64
    return lowered if is_taken and isinstance(lowered, Formula) else None


def _product_element(node: Node) -> str:
    return element_of(node.results[0].dtype).replace("f64", "f32")


def _linear(function: Function, node: Node) -> Tensor:
    x, matrix = node.arguments["x"], node.arguments["weight"]
    if not all(isinstance(size, int) for size in matrix.shape):
        right = WeightParts.of(function.tensor(matrix)).transpose().as_tensor()
        left, right = (function.code.reshape(it, (1, *it.shape)) for it in (_as_rows(function, x), right))
        return _result_like(function, node, function.kernels.batch_matmul(left, right))
    rows = _pending(function, x) or _as_rows(function, x)
    return _result_like(
        function, node, function.kernels.linear(rows, function.weight(matrix), _product_element(node))
    )


def _batch_matmul(function: Function, node: Node) -> Tensor:
    code, matrices = function.code, function.values[node.arguments["right"]]
    if (
        isinstance(matrices, WeightParts)
        and (matrices.quantization or matrices.window)
        and len(matrices.shape) == 3
    ):
        x, each = _as_rows(function, node.arguments["left"]), function.size(node.results[0].shape[1])
        chosen = code.generate(x.shape[:1], "i32", lambda row: (row // each).cast("index_cast", "i32"))
        return _result_like(
            function,
            node,
            function.kernels.linear_by_expert(x, chosen, matrices.transpose(), 1, _product_element(node)),
        )
    left, right = (
        code.reshape(it, (code.product(it.shape[:-2]), *it.shape[-2:]))
        for it in map(function.tensor, node.operands)
    )
    return _result_like(function, node, function.kernels.batch_matmul(left, right))


def _linear_by_expert(function: Function, node: Node) -> Tensor:
    code, (x, chosen, experts) = function.code, node.operands
    weight, choices = function.weight(experts), function.tensor(chosen)
    flat = code.reshape(choices, (code.product(choices.shape),))
    result = function.kernels.linear_by_expert(
        _pending(function, x) or _as_rows(function, x),
        flat,
        weight,
        chosen.shape[-1] // x.shape[-2],
        _product_element(node),
    )
    return _result_like(function, node, result)


def _tensors(function: Function, node: Node, *names: str) -> list[Tensor]:
    return [function.tensor(node.arguments[name]) for name in names]


def _optional(function: Function, node: Node, name: str) -> Tensor | None:
    return function.tensor(node.arguments[name]) if node.arguments[name] else None


def _held(function: Function, node: Node) -> HeldSlots:
    """`partition/split_cache.py` adds this argument."""
    if first := node.arguments.get("first_slot"):
        return HeldSlots(node.arguments["cache"].shape[TOKENS_DIM], function.tensor(first))
    return WHOLE_PAGES


def _write_cache(function: Function, node: Node) -> Tensor:
    written = filter(None, (node.arguments[name] for name in ("keys", "values")))
    planes = [_pending(function, it, function.merges_launches) or function.tensor(it) for it in written]
    if (queries := node.arguments.get("queries")) and (formula := _pending(function, queries, True)):
        assert isinstance(function.kernels, GpuKernels)  # `merging.py` adds this argument
        cache, function.values[queries] = function.kernels.write_cache_and_evaluate(
            function.tensor(node.arguments["cache"]),
            planes,
            _rows(function, node),
            _held(function, node),
            formula,
        )
        return cache
    return function.kernels.write_cache(
        function.tensor(node.arguments["cache"]), planes, _rows(function, node), _held(function, node)
    )


def _attend(function: Function, node: Node) -> Tensor:
    queries, cache, kv_head_of = _tensors(function, node, "queries", "cache", "kv_head_of")
    rows = _rows(function, node)
    tensors = {
        name: _optional(function, node, name) for name in ("sinks", "key_bias", "distance_bias", "last_seen")
    }
    table = list(function.tables.get(node.arguments["kv_head_of"], ()))
    group = max(Counter(table).values()) if table and table == sorted(table) else 0
    given = {**node.arguments, **tensors, "held": _held(function, node), "group": group}
    how = Attending(*(given[field.name] for field in fields(Attending)))
    return function.kernels.attend(queries, cache, kv_head_of, rows, how)


def _attend_to_all(function: Function, node: Node) -> Tensor:
    queries, keys, values = _tensors(function, node, "queries", "keys", "values")
    return function.kernels.attend_to_all(
        Whole(queries, keys, values, _optional(function, node, "mask"), node.arguments["scale"])
    )


def _read_slots(function: Function, node: Node) -> list[Tensor]:
    return recurrent.read_slots(function.kernels, *map(function.tensor, node.operands))


def _write_slots(function: Function, node: Node) -> Tensor:
    return recurrent.write_slots(function.kernels, *map(function.tensor, node.operands))


def _convolve(function: Function, node: Node) -> list[Tensor]:
    x, weight, *others = map(function.tensor, node.operands)
    return recurrent.convolve(function.kernels, x, WeightParts.of(weight).transpose().as_tensor(), *others)


def _convolution(function: Function, node: Node) -> Tensor | None:
    x, weight, _, *settings, transposed, _, groups = node.arguments.values()
    shape, dims = node.results[0].shape, len(x.shape) - 2
    sizes = (*x.shape[1:], *shape[1:], *weight.shape)
    is_plain = not transposed and groups == 1 and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    if not is_plain or not all(isinstance(it, int) and it for it in sizes):
        return None
    if math.prod((*shape[2:], *weight.shape[1:])) > _MOST_WINDOWS:
        return None
    sliding = list(zip(*((list(it) * dims)[:dims] for it in settings), strict=True))
    tensors = function.tensor(x), function.tensor(weight), _optional(function, node, "bias")
    return convolution.convolve(function.kernels, *tensors, sliding, function.shape(node.results[0]))


def _scan(function: Function, node: Node) -> list[Tensor]:
    values, queries, keys, decay, memory, offsets, count = _tensors(
        function, node, "values", "queries", "keys", "decay", "memory", "offsets", "count"
    )
    rows = Rows(offsets, count, count, count)
    return recurrent.scan(
        function.kernels,
        Recurrence(values, queries, keys, decay, _optional(function, node, "beta"), memory, rows),
    )


def _rows(function: Function, node: Node) -> Rows[Tensor]:
    return Rows(*_tensors(function, node, "offsets", "start", "count", "page_table"))


def _complete_groups(function: Function, node: Node) -> list[Tensor]:
    x, tail, offsets, start, count = map(function.tensor, node.operands)
    rows, groups = Rows(offsets, start, count, count), function.size(node.results[0].shape[1])
    return indexing.complete_groups(function.kernels, x, tail, rows, node.arguments["group"], groups)


def _write_groups(function: Function, node: Node) -> Tensor:
    cache, entries = _tensors(function, node, "cache", "entries")
    return indexing.write_groups(
        function.kernels, cache, entries, _rows(function, node), node.arguments["group"]
    )


def _choose_keys(function: Function, node: Node) -> Tensor:
    (queries, cache), weights = (
        _tensors(function, node, "queries", "cache"),
        _optional(function, node, "weights"),
    )
    sizes = (node.arguments[name] for name in ("group", "block", "recent", "budget"))
    indexer = indexing.Indexer(queries, weights, cache, _rows(function, node), *sizes)
    kernels, indexer = function.kernels, replace(indexer, held=_held(function, node))
    if slots := node.arguments.get("slots_by_rank"):
        own = indexing.score_keys(kernels, indexer, max(stop - start for start, stop in slots))
        of_ranks = _exchange(function, ALL_GATHER, own, (len(slots), *own.shape))
        return indexing.best_keys(kernels, indexer, indexing.join_scores(kernels, indexer, of_ranks, slots))
    return indexing.best_keys(kernels, indexer, indexing.score_keys(kernels, indexer))


def _attend_to_chosen(function: Function, node: Node) -> list[Tensor]:
    queries, cache, kv_head_of = _tensors(function, node, "queries", "cache", "kv_head_of")
    numbers = {
        name: node.arguments[name] for name in ("group", "scale", "value_start", "value_width", "most_heads")
    }
    chosen, rows = _optional(function, node, "chosen"), _rows(function, node)
    numbers["most_heads"] = min(numbers["most_heads"], static(queries.shape[2]))
    given = Indexed(queries, cache, rows, kv_head_of, chosen, **numbers, held=_held(function, node))
    return function.kernels.attend_to_chosen(given)


def _largest(function: Function, node: Node) -> list[Lowered]:
    source, count, *_ = node.arguments.values()
    values, columns = selection.largest(function.kernels, function.tensor(source), count)
    if function.merges_launches:
        narrow = Formula.of(columns)
        return [
            values,
            Formula(narrow.shape, "i64", lambda reader, at: reader.read(narrow, at).cast("extsi", "i64")),
        ]
    return [values, function.code.map([columns], "i64", lambda column: column.cast("extsi", "i64"))]


def _along_rows(kernel: Callable[..., Tensor], function: Function, node: Node) -> Tensor:
    rows, setting = node.arguments.values()
    return _result_like(function, node, kernel(function.kernels, _as_rows(function, rows), setting))


def _scatter_into(function: Function, node: Node) -> Tensor:
    target, places, values = map(function.tensor, node.operands)
    return serial.scatter_into(function.kernels, target, places, values, node.arguments["how"])


def _exchange(function: Function, op: Collective, given: Tensor, shape: Sequence[Size]) -> Tensor:
    function.collectives.add(op.name)
    answer = function.code.value(
        f"util.call @comm.{op.name}({exported(given).name}) : ({VIEW}) -> {VIEW}", VIEW
    )
    return imported(answer, shape, given.element)


def _collective(function: Function, node: Node) -> Tensor:
    return _exchange(
        function, node.op, function.handed_out(node.operands[0]), function.shape(node.results[0])
    )


def _choose_tokens(function: Function, node: Node) -> list[Tensor]:
    ranks = node.arguments["ranks"]

    def of_all_ranks(own: Tensor) -> Tensor:
        shape = (ranks, *own.shape)
        return _exchange(function, ALL_GATHER, own, shape) if ranks > 1 else function.code.reshape(own, shape)

    given = sampling.Given(*map(function.tensor, node.operands))
    return sampling.choose_tokens(function.kernels, given, of_all_ranks)


def _view(function: Function, node: Node) -> Tensor:
    return function.code.reshape(function.tensor(node.operands[0]), function.shape(node.results[0]))


# One that gives None leaves the node to IREE.
LOWERINGS: dict[Op, Callable[[Function, Node], Tensor | Sequence[Lowered] | None]] = {
    aten.topk.default: _largest,
    aten.convolution.default: _convolution,
    order_of: partial(_along_rows, serial.order_of),
    best_so_far: partial(_along_rows, serial.best_so_far),
    accumulated: partial(_along_rows, serial.accumulated),
    scatter_into: _scatter_into,
    linear: _linear,
    batch_matmul: _batch_matmul,
    linear_by_expert: _linear_by_expert,
    causal_convolution: _convolve,
    scan: _scan,
    write_cache: _write_cache,
    paged_attention: _attend,
    whole_attention: _attend_to_all,
    indexed_attention: _attend_to_chosen,
    choose_keys: _choose_keys,
    complete_groups: _complete_groups,
    write_groups: _write_groups,
    read_slots: _read_slots,
    write_slots: _write_slots,
    **dict.fromkeys([ALL_REDUCE, ALL_GATHER, TO_EXPERTS, FROM_EXPERTS], _collective),
    CHOOSE_TOKENS: _choose_tokens,
    aten.view.default: _view,
}
