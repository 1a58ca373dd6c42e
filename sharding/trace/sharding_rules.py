"""For each family of operators: which dimension of the result each dimension of an operand becomes."""

from collections.abc import Callable
from typing import Literal

import torch

from sharding.ir.graph import Node, Op, Value
from sharding.trace.ops import (
    accumulated,
    batch_matmul,
    best_so_far,
    causal_convolution,
    linear,
    linear_by_expert,
    look_up,
    order_of,
    scan,
    whole_attention,
)

aten = torch.ops.aten

SUMMED: Literal["summed"] = "summed"
DimensionRule = int | Literal["summed"] | None  # None: the operator needs this dimension whole
ShardingRule = dict[str, list[DimensionRule]]  # by argument; one that is left out is needed whole


def sharding_rule(node: Node) -> ShardingRule:
    if node.op in _RULES:
        return _RULES[node.op](node)
    return _broadcast(node) if torch.Tag.pointwise in getattr(node.op, "tags", ()) else {}


def _rank(node: Node) -> int:
    return len(node.results[0].shape)


def _broadcast(node: Node) -> ShardingRule:
    return {
        name: [None if size == 1 else dim for dim, size in enumerate(it.shape, _rank(node) - len(it.shape))]
        for name, it in node.arguments.items()
        if isinstance(it, Value)
    }


def _permute(node: Node) -> ShardingRule:
    order = [dim % _rank(node) for dim in node.arguments["dims"]]
    return {"self": [order.index(dim) for dim in range(len(order))]}


def _along(node: Node) -> ShardingRule:
    """Operators that work along `dim`, and keep or drop it."""
    name, rank = next(iter(node.arguments)), len(node.operands[0].shape)
    given = node.arguments["dim"]
    dims = {dim % max(rank, 1) for dim in ([given] if isinstance(given, int) else given or range(rank))}
    kept = [dim for dim in range(rank) if dim not in dims or _rank(node) == rank]
    adds = node.op is aten.sum.dim_IntList and node.results[0].dtype.is_floating_point
    return {name: [(SUMMED if adds else None) if dim in dims else kept.index(dim) for dim in range(rank)]}


def _linear(node: Node) -> ShardingRule:
    last = _rank(node) - 1
    return {"weight": [last, SUMMED], "x": [*range(last), SUMMED]}


def _linear_by_expert(node: Node) -> ShardingRule:
    last = _rank(node) - 1
    return {"weight": [None, last, SUMMED], "x": [*[None] * last, SUMMED]}


def _scan(node: Node) -> ShardingRule:
    """The heads are dimension 2 of every float operand and result."""
    tensors = {name: it for name, it in node.arguments.items() if isinstance(it, Value)}
    return {
        name: [2 if dim == 2 and size != 1 else None for dim, size in enumerate(it.shape)]
        for name, it in tensors.items()
    }


def _batch_matmul(node: Node) -> ShardingRule:
    *batch, rows, columns = range(_rank(node))
    inner = SUMMED if node.results[0].dtype.is_floating_point else None
    return {"left": [*batch, rows, inner], "right": [*batch, inner, columns]}


def _whole_attention(node: Node) -> ShardingRule:
    """By items of the batch, or by heads."""
    return {name: [*dims[:2], None, None] for name, dims in _broadcast(node).items()}


def _convolution(node: Node) -> ShardingRule:
    if node.arguments["transposed"] or node.arguments["groups"] != 1:
        return {}
    return {"weight": [1, *[None] * (_rank(node) - 1)], "bias": [1]}


_ALONG = [
    *(aten.cat.default, aten.slice.Tensor, aten.select.int, aten.index_select.default),
    *(aten.topk.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default),
]
_RULES: dict[Op, Callable[[Node], ShardingRule]] = {
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys([aten._to_copy.default, aten.clone.default, aten.expand.default], _broadcast),
    aten.permute.default: _permute,
    aten.convolution.default: _convolution,
    linear: _linear,
    batch_matmul: _batch_matmul,
    look_up: lambda node: {"weight": [None, _rank(node) - 1], "rows": [*range(_rank(node) - 1)]},
    linear_by_expert: _linear_by_expert,
    causal_convolution: lambda _: {"weight": [2, None], "x": [None, None, 2], "tail": [None, None, 2]},
    scan: _scan,
    whole_attention: _whole_attention,
    **dict.fromkeys(
        [accumulated, best_so_far, order_of], lambda node: {"x": [*range(_rank(node) - 1), None]}
    ),
}
