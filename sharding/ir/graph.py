"""A traced computation as immutable values: tensors with symbolic sizes, and the nodes that make them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import sympy

from sharding.ir.outline import State
from sharding.ir.source_location import SourceLocation

Size = Any  # an int, or a sympy expression of the names under `limits`
DType = Any  # torch's; like its operators and tensors, only carried here


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Two are equal only if they are the same."""

    shape: tuple[Size, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Constant:
    """Data that is part of the program, such as a non-persistent buffer."""

    data: Any  # a tensor
    bytes: bytes  # its elements, row-major


@dataclass(frozen=True)
class Table:
    """Integers that tell one rank from another. They reach a module as a parameter, so ranks share code."""

    values: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    """An operator over all of a stage's ranks."""

    name: str


ALL_REDUCE = Collective("all_reduce")
ALL_GATHER = Collective("all_gather")  # the result has a new leading dimension, over the ranks
# The host sends rows to a stage's expert devices, and later gives each rank a part of their results' sum.
TO_EXPERTS, FROM_EXPERTS = Collective("to_experts"), Collective("from_experts")
OWN_PART = "own_part"  # what one expert device adds to that sum

CHOOSE_TOKENS = "choose_tokens"  # from the ranks' shares of the logits, with two exchanges among them


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One repeated layer, applied to the argument `inputs`."""

    body: Graph
    layer: int
    returned: int  # how many results the layer returns; the others are its side effects


Op = Any  # a torch operator, or one of the kinds above


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an operator."""

    op: Op
    arguments: Mapping[str, Any]  # by their names in the operator's schema, defaults included
    results: tuple[Value, ...]
    location: SourceLocation | None = None
    writes_state: bool = False  # so it runs even if nothing reads its results

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves(self.arguments.values()) if isinstance(leaf, Value)]

    def with_arguments(self, /, **changes: Any) -> Node:
        return replace(self, arguments={**self.arguments, **changes})


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @property
    def writes_state(self) -> bool:
        return any(node.writes_state for node in self.nodes)

    @cached_property
    def digest(self) -> str:
        """Equal for programs that compute the same thing in the same way."""
        values = [*self.inputs, *(result for node in self.nodes for result in node.results)]
        numbers = {value: f"%{number}" for number, value in enumerate(values)}
        text = repr(
            (
                [(value.shape, value.dtype) for value in values],
                [(_describe(node.op), map_operands(node.arguments, numbers.get)) for node in self.nodes],
                [numbers[value] for value in self.outputs],
            )
        )
        return hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def symbols(self) -> tuple[sympy.Symbol, ...]:
        """The dynamic sizes that it depends on."""
        sizes = [size for value in self.inputs for size in value.shape]
        for node in self.nodes:
            sizes += leaves([*node.arguments.values(), *(result.shape for result in node.results)])
            sizes += node.op.body.symbols if isinstance(node.op, LayerCall) else ()
        found = {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}
        return tuple(sorted(found, key=str))


@dataclass(frozen=True)
class ModelGraph:
    """One of a model's programs, with names for what goes in and out. The main one holds the others."""

    name: str  # of its function
    program: Graph
    inputs: Mapping[str, Value]  # its state too
    weights: Mapping[str, Value]  # those that are read, by their names in the state dict
    outputs: Mapping[str, Value]
    layers: range  # those that its program goes through
    shared: tuple[str, ...]  # the inputs that the host gives to any stage that wants them
    states: tuple[State, ...]
    minimums: Mapping[str, int] = field(default_factory=dict)  # of the dynamic sizes that cannot be 1
    programs: Mapping[str, ModelGraph] = field(default_factory=dict)  # the others, over the same layers


def _describe(op: Op) -> object:
    if isinstance(op, Constant):
        return hashlib.sha256(op.bytes).hexdigest()
    return op.body.digest if isinstance(op, LayerCall) else str(op)


def leaves(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from leaves(item)
        else:
            yield item


def map_leaves(arguments: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    def visit(item: Any) -> Any:
        return [visit(part) for part in item] if isinstance(item, list | tuple) else change(item)

    return {name: visit(item) for name, item in arguments.items()}


def map_operands(arguments: Mapping[str, Any], change: Callable[[Value], Any]) -> dict[str, Any]:
    return map_leaves(arguments, lambda leaf: change(leaf) if isinstance(leaf, Value) else leaf)


def needed_for(outputs: Iterable[Value], nodes: Sequence[Node], *, states: bool = True) -> tuple[Node, ...]:
    """The nodes that `outputs` depend on, and by default the states too, in their order."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if (states and node.writes_state) or wanted.intersection(node.results):
            wanted.update(node.operands)
            kept.append(node)
    return tuple(reversed(kept))


def resized(shape: Sequence[Size], dim: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def dtype_name(dtype: DType) -> str:
    return str(dtype).removeprefix("torch.")
