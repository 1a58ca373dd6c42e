"""How every weight and state would lie on a stage of a given width."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, chain

from sharding.ir.outline import Outline, State, StateSplit
from sharding.plan.splits import Request, Splits
from sharding.theta.placement import Placement, Range, Replicated, Split
from sharding.theta.ranges import count_units, cut_alike, cut_evenly

Sections = tuple[tuple[Range, ...], ...]  # for each section, each rank's range within it


@dataclass(frozen=True)
class Layout:
    width: int
    weights: Mapping[str, Placement]
    states: Mapping[str, Placement]
    obstacles: Mapping[str, str]  # why a weight is replicated although its rule splits it


def lay_out(outline: Outline, splits: Splits, width: int, pinned: Mapping[str, Placement]) -> Layout:
    """`pinned` weights lie as it says, whatever the rules."""
    weights = {weight.name: weight for weight in outline.weights}
    requests = {name: request for name, weight in weights.items() if (request := splits.request(weight))}
    placements: dict[str, Placement] = dict.fromkeys(weights, Replicated())
    states: dict[str, Placement] = {state.name: Replicated() for state in outline.states}
    obstacles = {}
    if width > 1:
        cutter = _Cutter(requests, width, pinned)
        for name, request in requests.items():
            if obstacle := cutter.obstacle(request):
                obstacles[name] = obstacle
            else:
                placements[name] = _placement(request.dim, request.sections, cutter.cut(request))
        for state in outline.states:
            if state.split:
                states[state.name] = cutter.place_state(
                    state, state.split, splits.lead(weights[state.split.follow])
                )
    return Layout(width, {**placements, **pinned}, states, obstacles)


class _Cutter:
    def __init__(self, requests: Mapping[str, Request], width: int, pinned: Mapping[str, Placement]) -> None:
        self._width = width
        self._pinned = pinned
        # Among a leader and its followers, sections of one size are the same features: a weight's rows,
        # its bias, the next weight's columns. They are cut alike, so each honours the others' groups.
        self._granules: dict[tuple[Request, int], int] = defaultdict(lambda: 1)
        self._roots = {request.root for request in requests.values()}
        for request in requests.values():
            for size in request.sections:
                key = request.root, size
                self._granules[key] = math.lcm(self._granules[key], request.granule)

    def _steps(self, request: Request) -> list[tuple[int, int]]:
        """Each section's size, and what its cuts fall on."""
        sections = zip(request.sections, request.units, strict=True)
        return [(size, math.lcm(unit, self._granules[request.root, size])) for size, unit in sections]

    def obstacle(self, request: Request) -> str | None:
        if any(start % request.granule for start in accumulate(request.sections[:-1])):
            return f"its parts start inside quantization groups of {request.granule}"
        root = request.root
        for size, step in self._steps(root):
            if (pieces := count_units(size, step)) < self._width:
                runs = f" in runs of {step}" if step > 1 else ""
                runs += ", as quantization groups require," if step != root.unit else ""
                made = "only 1 piece" if pieces == 1 else f"only {pieces} pieces"
                return f"{size} indices{runs} make {made} for {self._width} devices"
        return None

    def cut(self, request: Request) -> Sections:
        if request.leader is None:
            return tuple(cut_evenly(size, step, self._width) for size, step in self._steps(request))
        leader = self.cut(request.leader)[0]
        return tuple(cut_alike(leader, size, step) for size, step in self._steps(request))

    def place_state(self, state: State, split: StateSplit, lead: Request | None) -> Placement:
        """The heads that a rank reads, and any more that it computes to keep a quantization group whole."""
        if lead is None or lead.root not in self._roots or self.obstacle(lead.root):
            return Replicated()
        leader, sizes = self._as_pinned(lead) or self.cut(lead)[0], split.parts or (state.shape[split.dim],)
        granules = (self._granules[lead.root, size * split.features] for size in sizes)
        units = zip(split.units or (1,) * len(sizes), granules, strict=True)
        steps = (math.lcm(unit * split.features, granule) // split.features for unit, granule in units)
        return _placement(1 + split.dim, sizes, tuple(map(partial(cut_alike, leader), sizes, steps)))

    def _as_pinned(self, lead: Request) -> tuple[Range, ...] | None:
        """A pinned weight's ranges, if its rule could have given such."""
        placement = self._pinned.get(lead.weight.name)
        if not isinstance(placement, Split) or placement.dim != lead.dim:
            return None
        ranges = tuple(chain.from_iterable(placement.ranges))
        return (
            ranges
            if len(ranges) == self._width and not any(start % lead.unit for start, _ in ranges)
            else None
        )


@cache  # the layers of a model repeat a few placements, which then are the same objects
def _placement(dim: int, sizes: tuple[int, ...], sections: Sections) -> Placement:
    if all(held == (0, size) for size, ranges in zip(sizes, sections, strict=True) for held in ranges):
        return Replicated()
    offsets = [0, *accumulate(sizes[:-1])]
    return Split(
        dim,
        tuple(
            tuple(
                (offset + start, offset + stop) for offset, (start, stop) in zip(offsets, held, strict=True)
            )
            for held in zip(*sections, strict=True)
        ),
    )
