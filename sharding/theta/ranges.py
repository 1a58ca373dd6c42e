"""The arithmetic of cutting one run of indices among ranks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from sharding.theta.placement import Range


def count_units(size: int, unit: int) -> int:
    """How many units `size` indices make; the last may be short."""
    return -(-size // unit)


def cut_evenly(size: int, unit: int, ranks: int) -> tuple[Range, ...]:
    """Disjoint ranges of whole units that differ by at most one unit; the first ranks get the longer."""
    each, spare = divmod(count_units(size, unit), ranks)
    edges = [min(size, unit * (rank * each + min(rank, spare))) for rank in range(ranks + 1)]
    return tuple(pairwise(edges))


def cut_by_shares(size: int, unit: int, shares: Sequence[int]) -> tuple[Range, ...]:
    """As `cut_evenly`, in about these proportions. Every rank gets a unit, so there must be enough."""
    units, whole = count_units(size, unit), sum(shares)
    counts = [max(1, units * share // whole) for share in shares]
    while (spare := units - sum(counts)) != 0:
        # The rank that would be least overloaded gets one more, or the most overloaded gives one up.
        ranks = (rank for rank, count in enumerate(counts) if spare > 0 or count > 1)
        if spare > 0:
            counts[min(ranks, key=lambda rank: (counts[rank] + 1) / shares[rank])] += 1
        else:
            counts[max(ranks, key=lambda rank: counts[rank] / shares[rank])] -= 1
    return tuple(pairwise(min(size, unit * edge) for edge in accumulate(counts, initial=0)))


def cut_alike(leader: Sequence[Range], size: int, unit: int) -> tuple[Range, ...]:
    """The same shares of `size` as the leader's ranges are of its own, rounded outward to whole units."""
    whole = leader[-1][1] * unit
    return tuple(
        (start * size // whole * unit, min(size, count_units(stop * size, whole) * unit))
        for start, stop in leader
    )
