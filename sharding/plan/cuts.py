"""Where to cut the layers into stages."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

Loads = Sequence[Sequence[int]]  # `[first][count - 1]`: the fullest device's bytes with these layers
Combine = Callable[[float, float], float]  # adds a stage's score to those before it


def add_square(total: float, score: float) -> float:
    """It is least where the scores are even."""
    return total + score * score


def cut_layers(loads: Loads, budgets: Sequence[int]) -> list[range]:
    """One run of layers for each budget, so that the largest share of a budget is as small as it can be.

    Among the cuts that reach this, the most even one is taken.
    """

    def shares(stage: int, start: int) -> Iterator[float]:
        return (load / budgets[stage] for load in loads[start])

    edges = [len(loads) * stage // len(budgets) for stage in range(len(budgets) + 1)]
    runs = zip(pairwise(edges), budgets, strict=True)
    by_count = max(loads[start][stop - start - 1] / budget for (start, stop), budget in runs)
    worst, _ = _search(len(loads), len(budgets), shares, max, by_count)  # no worse cut need be tried
    return _search(len(loads), len(budgets), shares, add_square, worst)[1]


def cut_for_speed(
    work: Sequence[float],
    speeds: Sequence[float],
    loads: Sequence[Loads],
    rooms: Sequence[float],
    combine: Combine,
) -> list[range]:
    """The cut with the least combined times, of those that fit each stage's room. Empty if none does."""

    def times(stage: int, start: int) -> Iterator[float]:
        fitting = bisect.bisect_right(loads[stage][start], rooms[stage])
        return (total / speeds[stage] for total in accumulate(work[start : start + fitting]))

    return _search(len(work), len(speeds), times, combine, math.inf)[1]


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
    layers: int, stages: int, scores: Callable[[int, int], Iterable[float]], combine: Combine, ceiling: float
) -> tuple[float, list[range]]:
    """The cut with the least combined scores, none of which is above `ceiling`.

    `scores` takes a stage and its first layer, and gives rising scores for one layer, two, and so on.
    """
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # by how many layers are placed
    for stage in range(stages):
        last_stop = layers - (stages - stage - 1)
        reached: dict[int, tuple[float, int]] = {}
        for start, (before, _) in reversed(best.items()):
            for stop, own in zip(range(start + 1, last_stop + 1), scores(stage, start), strict=False):
                if own > ceiling:
                    break
                score = combine(before, own)
                if stop not in reached or score < reached[stop][0]:
                    reached[stop] = score, start
        best = {
            stop: (score, [*best[start][1], range(start, stop)])
            for stop, (score, start) in sorted(reached.items())
        }
    return best.get(layers, (math.inf, []))
