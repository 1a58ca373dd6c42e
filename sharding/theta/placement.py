"""How one tensor is laid out over the ranks of a stage."""

from dataclasses import dataclass

Range = tuple[int, int]  # start, and stop (excluded)


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor."""


@dataclass(frozen=True)
class Split:
    """Rank r holds the indices `ranges[r]` of dimension `dim`, joined in that order.

    A rank's ranges ascend and are never empty. Ranks may differ in size and may overlap.
    """

    dim: int
    ranges: tuple[tuple[Range, ...], ...]

    def size(self, rank: int) -> int:
        return sum(stop - start for start, stop in self.ranges[rank])


Placement = Replicated | Split
