"""How the dimensions of one tensor line up under two shapes."""

import math
from collections.abc import Iterator, Sequence

from sharding.ir.graph import Size


def period(size: Size) -> int:
    """What a split's ranges count up to. In a dimension such as `6 * batch`, they repeat every 6 indices."""
    return size if isinstance(size, int) else int(size.as_coeff_Mul()[0])


def is_inside_all_dynamic(dim: int, group: range, shape: Sequence[Size]) -> bool:
    """Only then does a split of `dim` repeat in the same way whatever the group's dynamic sizes."""
    return all(isinstance(size, int) for size in shape[dim + 1 : group.stop])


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
