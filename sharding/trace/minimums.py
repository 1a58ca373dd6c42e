"""The least dynamic sizes at which a model's convolutions and pools still have a result."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import partial

import sympy

from sharding.ir.graph import Graph, LayerCall

_WINDOWED = ("convolution", "pool", "index_select")  # as which a max pool or `unfold` is traced


def shortest(program: Graph, limits: Mapping[str, int], given: Mapping[str, int]) -> dict[str, int]:
    """`given`, raised where that is needed."""
    minimums = dict(given)
    for length in set(_lengths(program)):
        (symbol,) = length.free_symbols
        sizes = range(minimums.get(symbol.name, 1), limits[symbol.name] + 1)
        if first := bisect_left(sizes, True, key=partial(_is_positive, length)):
            minimums[symbol.name] = sizes.start + first
    return minimums


def _is_positive(length: sympy.Expr, size: int) -> bool:
    return bool(length.xreplace(dict.fromkeys(length.free_symbols, sympy.Integer(size))) >= 1)


def _lengths(program: Graph) -> Iterator[sympy.Expr]:
    for body in {node.op.body for node in program.nodes if isinstance(node.op, LayerCall)}:
        yield from _lengths(body)
    for node in program.nodes:
        if any(word in getattr(node.op, "__name__", "") for word in _WINDOWED):
            sizes = (size for size in node.results[0].shape if not isinstance(size, int))
            yield from (size for size in sizes if len(size.free_symbols) == 1)
