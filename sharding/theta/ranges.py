"""The arithmetic of cutting one run of indices among ranks."""

from collections.abc import Sequence
from itertools import pairwise

from sharding.theta.placement import Range


def count_units(size: int, unit: int) -> int:
    """How many units `size` indices make; the last may be short."""
    return -(-size // unit)


def cut_evenly(size: int, unit: int, ranks: int) -> tuple[Range, ...]:
    """Disjoint ranges of whole units that differ by at most one unit; the first ranks get the longer."""
    each, spare = divmod(count_units(size, unit), ranks)
    edges = [min(size, unit * (rank * each + min(rank, spare))) for rank in range(ranks + 1)]
    return tuple(pairwise(edges))


def cut_alike(leader: Sequence[Range], size: int, unit: int) -> tuple[Range, ...]:
    """The same shares of `size` as the leader's ranges are of its own, rounded outward to whole units."""
    whole = leader[-1][1] * unit
    return tuple(
        (start * size // whole * unit, min(size, count_units(stop * size, whole) * unit))
        for start, stop in leader
    )
