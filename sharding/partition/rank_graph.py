"""One rank's program as it is built, and the only place that moves data between ranks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sharding.ir.graph import (
    ALL_GATHER,
    ALL_REDUCE,
    Constant,
    Node,
    Size,
    Table,
    Value,
    map_operands,
    resized,
)
from sharding.ir.shapes import period
from sharding.ir.source_location import SourceLocation
from sharding.partition.indices import held_by_rank, indices, positions_in, runs
from sharding.theta.placement import Placement, Range, Replicated, Split
from sharding.trace.nodes import NodeList

aten = torch.ops.aten


@dataclass(frozen=True)
class Partial:
    """The value is the sum of what the ranks hold."""


@dataclass(frozen=True)
class ByExpert:
    """A value [..., choices, features] of which a rank has only the rows that chose one of its experts."""

    numbers: Value  # [..., choices]: each choice's number among the rank's experts, or -1


Pending = Partial | ByExpert  # whole once the ranks have added it up, which waits until something needs that


@dataclass(frozen=True)
class Shard:
    value: Value
    placement: Placement | Pending
    cause: str = ""  # the weight that its split comes from


@dataclass(frozen=True)
class Gather:
    weight: str
    location: SourceLocation | None


class RankGraph(NodeList):
    """One rank's nodes so far, and its shard of each of the whole model's values."""

    def __init__(self, index: int, width: int) -> None:
        super().__init__()
        self.index = index
        self.width = width
        self.shards: dict[Value, Shard] = {}  # by the whole model's values
        self.constants: dict[Value, Constant] = {}
        self.uses: Counter[Value] = Counter()
        self.expert_numbers: dict[tuple[Value, Split], Value] = {}
        self.gathers: list[Gather] = []
        self._taken: dict[tuple[Value, Placement], Value] = {}

    def placement(self, value: Value) -> Placement:
        """A pending sum counts as replicated, which it is once taken."""
        placement = self.shards[value].placement
        return placement if isinstance(placement, Split) else Replicated()

    def local_shape(self, shape: Sequence[Size], placement: Placement | Pending) -> tuple[Size, ...]:
        if isinstance(placement, Split):
            size = shape[placement.dim]
            return resized(shape, placement.dim, _divided(size, period(size)) * placement.size(self.index))
        return tuple(shape)

    def settled(self, value: Value) -> Shard:
        """Its shard, with a pending sum added up."""
        if isinstance(self.shards[value].placement, Pending):
            self.shards[value] = Shard(self._sum(self.part_of_sum(value)), Replicated())
        return self.shards[value]

    def part_of_sum(self, value: Value) -> Value:
        """What this rank adds to a pending sum."""
        part, placement = self.shards[value].value, self.shards[value].placement
        if not isinstance(placement, ByExpert):
            return part
        column = (*placement.numbers.shape, 1)
        numbers = self.add(aten.view.default, placement.numbers, list(column), shape=column)
        own = self.add(aten.ge.Scalar, numbers, 0, shape=column, dtype=torch.bool)
        zero = self.add(aten.full.default, [], 0, part.dtype, shape=[], dtype=part.dtype)
        return self.add(aten.where.self, own, part, zero, shape=part.shape, dtype=part.dtype)

    def table(self, values: Sequence[int]) -> Value:
        return self.add(Table(tuple(map(int, values))), shape=[len(values)], dtype=torch.int32)

    def take_all(self, node: Node, wanted: Mapping[str, Placement]) -> dict[str, Any]:
        """A node's arguments on this rank: those named as `wanted` says, the others whole."""
        return {
            name: map_operands({name: argument}, lambda value: self.take(value, placement))[name]  # noqa: B023
            for name, argument in node.arguments.items()
            for placement in [wanted.get(name, Replicated())]
        }

    def emit(
        self, node: Node, arguments: Mapping[str, Any], placement: Placement | Pending, leader: Value | None
    ) -> None:
        """Run `node` on local arguments, which gives results of this placement."""
        results = tuple(
            Value(self.local_shape(whole.shape, placement), whole.dtype) for whole in node.results
        )
        self.nodes.append(replace(node, arguments=arguments, results=results))
        cause = self.shards[leader].cause if leader else ""
        for whole, local in zip(node.results, results, strict=True):
            self.shards[whole] = Shard(local, placement, cause)

    def take(self, value: Value, wanted: Placement) -> Value:
        """This rank's shard of a value under any placement."""
        shard = self.settled(value)
        if shard.placement == wanted:
            return shard.value
        if (value, wanted) not in self._taken:
            self._taken[value, wanted] = self._move(value, shard, wanted)
        return self._taken[value, wanted]

    def _move(self, value: Value, shard: Shard, wanted: Placement) -> Value:
        held = shard.placement
        if not isinstance(wanted, Split):
            assert isinstance(held, Split)
            self.gathers.append(Gather(shard.cause, self.location))
            return self._by_periods(shard.value, value, held.dim, partial(self._gather, held))
        if isinstance(held, Split) and held.dim == wanted.dim:
            found = list(map(positions_in, held_by_rank(held), held_by_rank(wanted)))
            places = [runs(positions) for positions in found if positions is not None]
            if len(places) == self.width:
                return self._by_periods(shard.value, value, held.dim, partial(self._pick, places[self.index]))
        pick = partial(self._pick, wanted.ranges[self.index])
        return self._by_periods(self.take(value, Replicated()), value, wanted.dim, pick)

    def _by_periods(self, local: Value, whole: Value, dim: int, move: Callable[[Value, int], Value]) -> Value:
        """`move` along `dim`; if that is dynamic, along one period of it."""
        size, before, after = whole.shape[dim], local.shape[:dim], local.shape[dim + 1 :]
        if isinstance(size, int):
            return move(local, dim)
        shape = (*before, repeats := _divided(size, period(size)), period(local.shape[dim]), *after)
        moved = move(self.add(aten.view.default, local, list(shape), shape=shape), dim + 1)
        merged = (*before, repeats * moved.shape[dim + 1], *after)
        return self.add(aten.view.default, moved, list(merged), shape=merged)

    def _sum(self, part: Value) -> Value:
        total = self.add(ALL_REDUCE, self.convert(part, torch.float32), shape=part.shape)
        return self.convert(total, part.dtype)

    def convert(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.add(aten._to_copy.default, value, dtype, shape=value.shape, dtype=dtype)

    def _pick(self, ranges: Sequence[Range], source: Value, dim: int) -> Value:
        picked = []
        for start, stop in ranges:
            count = stop - start
            steps = self.add(
                aten.arange.start_step, 0, count, 1, torch.int32, shape=[count], dtype=torch.int32
            )
            places = self.add(aten.add.Tensor, steps, self.table([start]), shape=[count])
            shape = resized(source.shape, dim, count)
            picked.append(self.add(aten.index_select.default, source, dim, places, shape=shape))
        return self._join(picked, dim)

    def _gather(self, split: Split, part: Value, dim: int) -> Value:
        longest = max(map(split.size, range(self.width)))
        if missing := longest - part.shape[dim]:
            shape = resized(part.shape, dim, missing)
            padding = self.add(aten.full.default, list(shape), 0, part.dtype, shape=shape, dtype=part.dtype)
            part = self._join([part, padding], dim)
        stacked = self.add(ALL_GATHER, part, shape=(self.width, *part.shape))
        order = [*range(1, dim + 1), 0, *range(dim + 1, len(stacked.shape))]
        beside = self.add(aten.permute.default, stacked, order, shape=[stacked.shape[at] for at in order])
        shape = resized(part.shape, dim, self.width * longest)
        joined = self.add(aten.view.default, beside, list(shape), shape=shape)
        source = np.empty(max(ranges[-1][1] for ranges in split.ranges), np.int64)
        for rank, ranges in enumerate(split.ranges):
            source[indices(ranges)] = rank * longest + np.arange(split.size(rank))
        pieces = [
            self.add(aten.slice.Tensor, joined, dim, start, stop, shape=resized(shape, dim, stop - start))
            for start, stop in runs(source)
        ]
        return self._join(pieces, dim)

    def _join(self, pieces: list[Value], dim: int) -> Value:
        shape = resized(pieces[0].shape, dim, sum(piece.shape[dim] for piece in pieces))
        return self.add(aten.cat.default, pieces, dim, shape=shape) if pieces[1:] else pieces[0]


def _divided(size: Size, factor: int) -> Size:
    return size // factor if isinstance(size, int) else size / factor
