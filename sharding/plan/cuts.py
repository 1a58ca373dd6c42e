"""Where to cut the layers into stages."""

import bisect
from collections.abc import Callable, Sequence
from itertools import pairwise

Loads = Sequence[Sequence[int]]  # `[first][count - 1]`: the fullest device's bytes with these layers


def cut_layers(loads: Loads, budgets: Sequence[int]) -> list[range]:
    """One run of layers for each budget, so that the largest share of a budget is as small as it can be.

    Among the cuts that reach this, the most even one is taken.
    """
    edges = [len(loads) * stage // len(budgets) for stage in range(len(budgets) + 1)]
    runs = zip(pairwise(edges), budgets, strict=True)
    by_count = max(loads[start][stop - start - 1] / budget for (start, stop), budget in runs)
    worst, _ = _search(loads, budgets, max, by_count)  # no cut that is worse than that need be tried
    _, cut = _search(loads, budgets, lambda total, share: total + share * share, worst)
    return cut


def fewest_stages(loads: Loads, budget: int) -> int | None:
    """None if some layer is over the budget all by itself."""
    placed = stages = 0
    while placed < len(loads):
        fitting = bisect.bisect_right(loads[placed], budget)
        if not fitting:
            return None
        placed, stages = placed + fitting, stages + 1
    return stages


def _search(
    loads: Loads, budgets: Sequence[int], combine: Callable[[float, float], float], ceiling: float
) -> tuple[float, list[range]]:
    """The cut with the least combined shares, none of which is above `ceiling`."""
    layers = len(loads)
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # by how many layers are placed
    for stage, budget in enumerate(budgets):
        last_stop = layers - (len(budgets) - stage - 1)
        reached: dict[int, tuple[float, int]] = {}
        for start, (before, _) in reversed(best.items()):
            for stop, load in enumerate(loads[start][: last_stop - start], start + 1):
                if (share := load / budget) > ceiling:
                    break
                score = combine(before, share)
                if stop not in reached or score < reached[stop][0]:
                    reached[stop] = score, start
        best = {
            stop: (score, [*best[start][1], range(start, stop)])
            for stop, (score, start) in sorted(reached.items())
        }
    return best[layers]
