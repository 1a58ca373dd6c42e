"""Splits as sets of indices: what survives a slice or a reshape, and where a rank keeps each index."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sharding.ir.graph import Size
from sharding.theta.placement import Placement, Range, Replicated, Split

Indices = NDArray[np.int64]


def indices(ranges: Sequence[Range]) -> Indices:
    return np.concatenate([np.arange(start, stop) for start, stop in ranges])


def runs(items: Indices) -> tuple[Range, ...]:
    """The ranges of consecutive numbers that make up `items`, in its order."""
    pieces = np.split(items, np.flatnonzero(np.diff(items) != 1) + 1)
    return tuple((int(piece[0]), int(piece[-1]) + 1) for piece in pieces)


def split_of(dim: int, held: Sequence[Indices], size: int) -> Placement:
    """The placement in its one spelling: ranges merged, and replicated where every rank holds all."""
    if all(len(items) == size for items in held):
        return Replicated()
    return Split(dim, tuple(map(runs, held)))


def held_by_rank(split: Split) -> list[Indices]:
    return [indices(ranges) for ranges in split.ranges]


def is_disjoint(split: Split, size: int) -> bool:
    return sum(map(split.size, range(len(split.ranges)))) == size


def positions_in(held: Indices, wanted: Indices) -> Indices | None:
    """Where in a shard the wanted indices are, if it has them all."""
    return np.searchsorted(held, wanted) if np.isin(wanted, held).all() else None


def reshaped(split: Split, before: Sequence[Size], after: Sequence[Size]) -> Split | None:
    """The same shards as a split of another shape, if they are one."""
    old, new = next((old, new) for old, new in matching_dimensions(before, after) if split.dim in old)
    old_sizes, new_sizes = [before[dim] for dim in old], [after[dim] for dim in new]
    if not all(isinstance(size, int) for size in (*old_sizes, *new_sizes)):
        return None
    numbered = np.arange(math.prod(old_sizes)).reshape(old_sizes)
    elements = [numbered.take(held, old.index(split.dim)).ravel() for held in held_by_rank(split)]
    for axis, dim in enumerate(new):
        held = [np.unique(np.unravel_index(own, new_sizes)[axis]) for own in elements]
        rest = numbered.size // new_sizes[axis]
        if all(len(items) * rest == len(own) for items, own in zip(held, elements, strict=True)):
            return Split(dim, tuple(map(runs, held)))
    return None


def matching_dimensions(before: Sequence[Size], after: Sequence[Size]) -> Iterator[tuple[range, range]]:
    """The shortest runs of dimensions that hold the same elements in two shapes of one tensor."""
    ends = {math.prod(after[:stop]): stop for stop in range(len(after) + 1)}
    old_start = new_start = 0
    for old_stop in range(1, len(before) + 1):
        last = old_stop == len(before)
        new_stop = len(after) if last else ends.get(math.prod(before[:old_stop]))
        if new_stop is not None:
            yield range(old_start, old_stop), range(new_start, new_stop)
            old_start, new_start = old_stop, new_stop
