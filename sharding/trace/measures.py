"""What a plan needs to know of a graph, as plain numbers."""

import math
from collections.abc import Iterator

import sympy

from sharding.ir.graph import Graph, LayerCall, ModelGraph, Node, Value
from sharding.trace.ops import linear_by_expert

_AT_ONCE = 4  # of the largest values, so many are taken to be held together
_LONG = 4096  # a size at which a formula's leading term is all that counts


def _nodes(program: Graph) -> Iterator[Node]:
    yield from program.nodes
    for body in dict.fromkeys(node.op.body for node in program.nodes if isinstance(node.op, LayerCall)):
        yield from _nodes(body)


def chosen_experts(program: Graph) -> int:
    choices = (node.arguments["chosen"].shape[-1] for node in _nodes(program) if node.op is linear_by_expert)
    return max((count for count in choices if isinstance(count, int)), default=1)


def largest_values(graph: ModelGraph) -> tuple[tuple[float, tuple[str, ...]], ...]:
    """As `Outline.largest_values` has them. A value of a fixed size is left out, like a weight."""
    values = (
        it for node in _nodes(graph.program) if not getattr(node.op, "is_view", False) for it in node.results
    )
    terms = sorted(
        (_term(it) for it in values if not all(isinstance(size, int) for size in it.shape)), key=_at_long
    )
    return tuple(terms[-_AT_ONCE:])


def _term(value: Value) -> tuple[float, tuple[str, ...]]:
    count = sympy.sympify(math.prod(value.shape))
    point = dict.fromkeys(sorted(count.free_symbols, key=str), sympy.Integer(_LONG**2))
    size, names = max(1, int(count.xreplace(point))), []
    for symbol in point:
        doubled = max(1, int(count.xreplace(point | {symbol: 2 * point[symbol]})))
        names += [symbol.name] * round(math.log2(doubled / size))
    return size * max(4, value.dtype.itemsize) / _LONG ** (2 * len(names)), tuple(names)


def _at_long(term: tuple[float, tuple[str, ...]]) -> float:
    return term[0] * math.prod(2 if name == "batch" else _LONG // 8 for name in term[1])
