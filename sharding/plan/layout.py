"""How every weight and state would lie on a stage of given ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, chain
from typing import Literal

from sharding.config.types import StageSpec
from sharding.ir.outline import Outline, State, StateSplit
from sharding.ir.paging import PAGE_SIZE, SOURCE_PAGES, TOKENS_DIM
from sharding.plan.splits import Request, Splits
from sharding.theta.placement import Placement, Range, Replicated, Split
from sharding.theta.ranges import count_units, cut_alike, cut_by_shares

Sections = tuple[tuple[Range, ...], ...]  # for each section, each rank's range within it


@dataclass(frozen=True)
class Ranks:
    """All that decides how a group of devices holds a model, whichever layers it gets."""

    shares: tuple[int, ...]
    experts: bool = False  # each holds whole experts
    context: bool = False
    holds: Literal["all", "routed experts", "the rest"] = "all"

    @classmethod
    def of(cls, spec: StageSpec) -> "Ranks":
        shares = spec.shares or (1,) * len(spec.devices)
        return cls(shares, spec.experts, spec.context, "the rest" if spec.expert_devices else "all")

    @classmethod
    def of_experts(cls, spec: StageSpec) -> "Ranks":
        return replace(cls.of(spec), holds="routed experts")


@dataclass(frozen=True)
class Layout:
    """It names only the weights and states that the ranks hold."""

    width: int
    weights: Mapping[str, Placement]
    states: Mapping[str, Placement]
    obstacles: Mapping[str, str]  # why a weight is replicated although its rule splits it


def lay_out(outline: Outline, splits: Splits, ranks: Ranks, pinned: Mapping[str, Placement]) -> Layout:
    """`pinned` weights lie as it says, whatever the rules."""
    width, weights = len(ranks.shares), {weight.name: weight for weight in outline.weights}
    own_states = () if ranks.holds == "routed experts" else outline.states
    if ranks.holds != "all":
        routed = routed_experts(outline)
        weights = {
            name: it for name, it in weights.items() if (name in routed) != (ranks.holds == "the rest")
        }
    requests = {name: request for name, weight in weights.items() if (request := splits.request(weight))}
    placements: dict[str, Placement] = dict.fromkeys(weights, Replicated())
    states: dict[str, Placement] = {state.name: Replicated() for state in own_states}
    obstacles = {}
    if width > 1:
        cutter = _Cutter(requests, ranks.shares, pinned)
        for name, request in requests.items():
            if obstacle := cutter.obstacle(request):
                obstacles[name] = obstacle
            else:
                placements[name] = _placement(request.dim, request.sections, cutter.cut(request))
        for state in own_states:
            if state.split:
                states[state.name] = cutter.place_state(
                    state, state.split, splits.lead(weights[state.split.follow])
                )
            if ranks.context:
                states[state.name] = by_tokens(state, states[state.name], ranks.shares) or states[state.name]
    return Layout(width, {**placements, **pinned}, states, obstacles)


def routed_experts(outline: Outline) -> set[str]:
    """The names of their matrices, and of the biases that are cut with those."""
    splits = Splits(outline, {}, experts=False)
    requests = ((weight, splits.request(weight)) for weight in outline.weights)
    return {it.name for it, request in requests if it.stacked or (request and request.root.weight.stacked)}


def copies_of(state: State, placement: Placement, width: int) -> float:
    """How many times the ranks together hold it."""
    if isinstance(placement, Split):
        return sum(map(placement.size, range(width))) / state.shape[placement.dim - 1]
    return width


def by_tokens(state: State, by_heads: Placement, shares: tuple[int, ...]) -> Split | None:
    """Each rank keeps all heads of some of every page's tokens, if the ranks then hold less in all."""
    width = len(shares)
    if state.kind != "paged" or state.pool == SOURCE_PAGES or state.shape[TOKENS_DIM - 1] != PAGE_SIZE:
        return None
    if copies_of(state, by_heads, width) <= max(1, width / PAGE_SIZE):
        return None
    if width <= PAGE_SIZE:
        return Split(TOKENS_DIM, tuple((slots,) for slots in cut_by_shares(PAGE_SIZE, 1, shares)))
    slots = (rank * PAGE_SIZE // width for rank in range(width))
    return Split(TOKENS_DIM, tuple(((slot, slot + 1),) for slot in slots))


class _Cutter:
    def __init__(
        self, requests: Mapping[str, Request], shares: tuple[int, ...], pinned: Mapping[str, Placement]
    ) -> None:
        self._width, self._cut = len(shares), cache(partial(cut_by_shares, shares=shares))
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
            return tuple(self._cut(size, step) for size, step in self._steps(request))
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
