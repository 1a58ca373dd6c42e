"""Splits as sets of indices: what survives a slice or a reshape, and where a rank keeps each index."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sharding.ir.graph import Size
from sharding.ir.shapes import is_inside_all_dynamic, matching_dimensions, period
from sharding.theta.placement import Placement, Range, Replicated, Split

Indices = NDArray[np.int64]


def indices(ranges: Sequence[Range]) -> Indices:
    return np.concatenate([np.arange(start, stop) for start, stop in ranges])


def runs(items: Indices) -> tuple[Range, ...]:
    """The ranges of consecutive numbers that make up `items`, in its order."""
    pieces = np.split(items, np.flatnonzero(np.diff(items) != 1) + 1)
    return tuple((int(piece[0]), int(piece[-1]) + 1) for piece in pieces)


def split_of(dim: int, held: Sequence[Indices], size: Size) -> Placement:
    """The placement in its one spelling: ranges merged, and replicated where every rank holds all."""
    if all(len(items) == period(size) for items in held):
        return Replicated()
    return Split(dim, tuple(map(runs, held)))


def held_by_rank(split: Split) -> list[Indices]:
    return [indices(ranges) for ranges in split.ranges]


def is_disjoint(split: Split, size: Size) -> bool:
    return sum(map(split.size, range(len(split.ranges)))) == period(size)


def positions_in(held: Indices, wanted: Indices) -> Indices | None:
    """Where in a shard the wanted indices are, if it has them all."""
    return np.searchsorted(held, wanted) if np.isin(wanted, held).all() else None


def reshaped(split: Split, before: Sequence[Size], after: Sequence[Size]) -> Split | None:
    """The same shards as a split of another shape, if they are one."""
    old, new = next((old, new) for old, new in matching_dimensions(before, after) if split.dim in old)
    old_sizes, new_sizes = [period(before[dim]) for dim in old], [period(after[dim]) for dim in new]
    if math.prod(old_sizes) != math.prod(new_sizes) or not is_inside_all_dynamic(split.dim, old, before):
        return None
    numbered = np.arange(math.prod(old_sizes)).reshape(old_sizes)
    elements = [numbered.take(held, old.index(split.dim)).ravel() for held in held_by_rank(split)]
    for axis, dim in enumerate(new):
        held = [np.unique(np.unravel_index(own, new_sizes)[axis]) for own in elements]
        rest = numbered.size // new_sizes[axis]
        fits = all(len(items) * rest == len(own) for items, own in zip(held, elements, strict=True))
        if fits and is_inside_all_dynamic(dim, new, after):
            return Split(dim, tuple(map(runs, held)))
    return None
