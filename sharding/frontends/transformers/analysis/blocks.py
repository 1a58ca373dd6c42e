"""Finding the blocks of a layer that can be split over devices with one sum at their end.

From a projection's inputs, the graph is walked backwards. Each index of each value is labelled with the
range of those inputs that it feeds. Where the walk ends at weights, their labels say how to cut them.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sharding.ir.graph import Constant, Graph, Node, Value, leaves, needed_for
from sharding.ir.shapes import is_inside_all_dynamic, matching_dimensions, period
from sharding.trace import ops
from sharding.trace.sharding_rules import sharding_rule

aten = torch.ops.aten

_MATMULS = (ops.linear, ops.linear_by_expert)
_NO_START = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Cut:
    """How one input of a layer is cut to match a block's last projection."""

    dim: int
    parts: tuple[int, ...]
    units: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """Inputs go by their place among the layer's."""

    leader: int
    cuts: dict[int, Cut]  # the leader's too
    by_expert: bool


@dataclass(frozen=True)
class _Labels:
    dim: int
    starts: NDArray[np.int64]  # `_NO_START` for an index that feeds nothing
    stops: NDArray[np.int64]

    def along(self, dim: int) -> "_Labels":
        return _Labels(dim, self.starts, self.stops)

    def taken(self, dim: int, index: slice) -> "_Labels":
        return _Labels(dim, self.starts[index], self.stops[index])

    def landing(self, dim: int, size: int, places: NDArray[np.int64]) -> "_Labels":
        """The labels of a dimension whose index `places[i]` becomes this one's i."""
        starts, stops = np.full(size, _NO_START), np.zeros(size, np.int64)
        np.minimum.at(starts, places, self.starts)
        np.maximum.at(stops, places, self.stops)
        return _Labels(dim, starts, stops)


def find_blocks(
    body: Graph, weights: Collection[int], states: Collection[int], first: Collection[int]
) -> list[Block]:
    """Later projections are tried before earlier ones, and those whose weights are in `first` before all."""
    candidates = []
    # An indexer stays whole, so that every rank computes the same scores and chooses alike.
    for node in reversed(
        needed_for(body.outputs, [it for it in body.nodes if it.op is not ops.choose_keys], states=False)
    ):
        if (
            node.op in _MATMULS
            and isinstance(node.arguments["weight"].shape[-1], int)
            and not _mixes_streams(body, node)
        ):
            found = _Walk(body, node.arguments["weight"]).at_inputs
            candidates += [
                (at, labels, node) for at, labels in found.items() if at in weights and len(found) == 1
            ]
    blocks: list[Block] = []
    for leader, own, node in sorted(candidates, key=lambda candidate: candidate[0] not in first):
        walk, size = _Walk(body, node.arguments["x"]), len(own.starts)
        held = {at: labels for at, labels in walk.at_inputs.items() if at in weights or at in states}
        # Splitting the features that come into the layer would leave nothing to be saved by one sum.
        is_inner = not any(
            at not in held and (at == 0 or it.dim == len(body.inputs[at].shape) - 1)
            for at, it in walk.at_inputs.items()
        )
        if not is_inner or not walk.crossed_a_matmul or any(leader in block.cuts for block in blocks):
            continue
        if earlier := next((block for block in blocks if block.cuts.keys() & held.keys()), None):
            if earlier.cuts[earlier.leader].parts == (size,):  # a second matmul of the same channels
                earlier.cuts[leader] = Cut(own.dim, (size,), (1,))
            continue
        cuts = {at: cut for at, labels in held.items() if (cut := _as_cut(labels, size))}
        blocks.append(
            Block(
                leader, cuts | {leader: Cut(own.dim, (size,), (walk.unit,))}, node.op is ops.linear_by_expert
            )
        )
    return blocks


def _mixes_streams(body: Graph, matmul: Node) -> bool:
    """Whether it gives the few coefficients of a hyper-connection, from several residual streams."""
    streams = next(
        (it.shape[2:] for it in body.outputs if len(it.shape) == 4 and isinstance(it.shape[2], int)), None
    )
    outputs, inputs = matmul.arguments["weight"].shape[-2:]
    return streams is not None and inputs == math.prod(streams) and outputs < streams[-1]


def _as_cut(labels: _Labels, size: int) -> Cut | None:
    """Sections that each feed all of the leader, in even runs. What feeds nothing is held whole."""
    starts, stops = np.where(labels.stops, labels.starts, 0), np.where(labels.stops, labels.stops, size)
    changes = (starts[1:] != starts[:-1]) | (stops[1:] != stops[:-1])
    edges = np.flatnonzero(changes & (stops[:-1] == size)) + 1
    parts, units = [], []
    for first, last in zip(np.split(starts, edges), np.split(stops, edges), strict=True):
        runs = size // int(last[0] - first[0])
        if len(first) % runs or not np.array_equal(
            first, np.arange(len(first)) // (len(first) // runs) * last[0]
        ):
            return None
        parts.append(len(first))
        units.append(len(first) // runs)
    return None if parts == units else Cut(labels.dim, tuple(parts), tuple(units))


class _Walk:
    def __init__(self, body: Graph, source: Value) -> None:
        size = source.shape[-1]
        self.unit, self.crossed_a_matmul = 1, False  # the first run that a reshape keeps together: a head
        self._labels = {source: _Labels(len(source.shape) - 1, np.arange(size), np.arange(size) + 1)}
        self._constants = {node.results[0]: node.op for node in body.nodes if isinstance(node.op, Constant)}
        for node in reversed(body.nodes):
            for result in (it for it in node.results if it in self._labels):
                for operand, labels in self._back(node, result, self._labels[result]):
                    if len(labels.starts) > 1:  # one index, such as the only KV head, is no split
                        self._add(operand, labels)
        self.at_inputs = {at: self._labels[it] for at, it in enumerate(body.inputs) if it in self._labels}

    def _add(self, value: Value, new: _Labels) -> None:
        old = self._labels.setdefault(value, new)
        if old.dim == new.dim:
            self._labels[value] = _Labels(
                old.dim, np.minimum(old.starts, new.starts), np.maximum(old.stops, new.stops)
            )

    def _back(self, node: Node, result: Value, labels: _Labels) -> Iterator[tuple[Value, _Labels]]:
        op, given, dim = node.op, node.arguments, labels.dim
        is_along = isinstance(given.get("dim"), int) and given["dim"] % len(result.shape) == dim
        if op is aten.view.default:
            yield from self._unreshaped(given["self"], result, labels)
        elif op is aten.slice.Tensor and is_along and isinstance(size := given["self"].shape[dim], int):
            yield (
                given["self"],
                labels.landing(dim, size, np.arange(size)[given["start"] : given["end"] : given["step"]]),
            )
        elif op is aten.cat.default and is_along and isinstance(result.shape[dim], int):
            offset = 0
            for operand in node.operands:
                yield operand, labels.taken(dim, slice(offset, offset := offset + operand.shape[dim]))
        elif op in (ops.paged_attention, ops.indexed_attention) and dim == 2:
            yield given["queries"], labels
            yield (
                given["cache"],
                labels.landing(
                    dim, given["cache"].shape[dim], self._constants[given["kv_head_of"]].data.numpy()
                ),
            )
            yield from ((it, labels.along(0)) for it in (given.get("sinks"), given.get("key_bias")) if it)
        elif op in (ops.write_cache, ops.read_slots):
            yield from ((it, labels) for it in node.operands if it.dtype.is_floating_point)
        else:
            self.crossed_a_matmul |= op in _MATMULS and dim == len(result.shape) - 1
            for name, dims in sharding_rule(node).items():
                if dim in dims:
                    yield from (
                        (it, labels.along(dims.index(dim)))
                        for it in leaves([given[name]])
                        if isinstance(it, Value)
                    )

    def _unreshaped(self, source: Value, result: Value, labels: _Labels) -> Iterator[tuple[Value, _Labels]]:
        """The outermost dimension along which the labels change is the one to split."""
        old, new = next(
            pair for pair in matching_dimensions(source.shape, result.shape) if labels.dim in pair[1]
        )
        before, after = [period(source.shape[dim]) for dim in old], [period(result.shape[dim]) for dim in new]
        if math.prod(before) != math.prod(after) or not is_inside_all_dynamic(labels.dim, new, result.shape):
            return
        column = [-1 if dim == labels.dim else 1 for dim in new]
        starts, stops = (
            np.broadcast_to(it.reshape(column), after).reshape(before) for it in (labels.starts, labels.stops)
        )
        for axis, dim in enumerate(old):
            others = tuple(other for other in range(len(old)) if other != axis)
            found = _Labels(dim, starts.min(others), stops.max(others))
            if len(set(found.starts[found.stops > 0])) > 1:
                if self.unit == 1 and found.stops[0]:
                    self.unit = int(found.stops[0] - found.starts[0])
                yield source, found
                return
