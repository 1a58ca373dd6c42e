"""How every weight and cache would lie on a stage of a given width."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from sharding.plan.outline import Cache, Outline, Weight
from sharding.plan.splits import Request, Splits
from sharding.theta.placement import Placement, Range, Replicated, Split
from sharding.theta.ranges import count_units, cut_alike, cut_evenly

CACHE_HEADS = 2  # the dimension of a cache that is split

Sections = tuple[tuple[Range, ...], ...]  # for each section, each rank's range within it


@dataclass(frozen=True)
class Layout:
    width: int
    weights: Mapping[str, Placement]
    caches: Mapping[str, Placement]
    obstacles: Mapping[str, str]  # why a weight is replicated although its rule splits it


def lay_out(outline: Outline, splits: Splits, width: int) -> Layout:
    weights = {weight.name: weight for weight in outline.weights}
    requests = {name: request for name, weight in weights.items() if (request := splits.request(weight))}
    placements: dict[str, Placement] = dict.fromkeys(weights, Replicated())
    caches: dict[str, Placement] = {cache.name: Replicated() for cache in outline.caches}
    obstacles = {}
    if width > 1:
        cutter = _Cutter(requests, width)
        for name, request in requests.items():
            if obstacle := cutter.obstacle(request):
                obstacles[name] = obstacle
            else:
                placements[name] = _placement(request.dim, request.sections, cutter.cut(request))
        for layer_cache in outline.caches:
            caches[layer_cache.name] = cutter.place_cache(layer_cache, splits, weights[layer_cache.follow])
    return Layout(width, placements, caches, obstacles)


class _Cutter:
    def __init__(self, requests: Mapping[str, Request], width: int) -> None:
        self._width = width
        # Among a leader and its followers, sections of one size are the same features: a weight's rows,
        # its bias, the next weight's columns. They are cut alike, so each honours the others' groups.
        self._granules: dict[tuple[Request, int], int] = defaultdict(lambda: 1)
        self._roots = {request.root for request in requests.values()}
        for request in requests.values():
            for size in request.sections:
                key = request.root, size
                self._granules[key] = math.lcm(self._granules[key], request.granule)

    def _step(self, request: Request, size: int) -> int:
        return math.lcm(request.unit, self._granules[request.root, size])

    def obstacle(self, request: Request) -> str | None:
        if any(start % request.granule for start in accumulate(request.sections[:-1])):
            return f"its parts start inside quantization groups of {request.granule}"
        root = request.root
        for size in root.sections:
            step = self._step(root, size)
            if (pieces := count_units(size, step)) < self._width:
                runs = f" in runs of {step}" if step > 1 else ""
                runs += ", as quantization groups require," if step != root.unit else ""
                made = "only 1 piece" if pieces == 1 else f"only {pieces} pieces"
                return f"{size} indices{runs} make {made} for {self._width} devices"
        return None

    def cut(self, request: Request) -> Sections:
        if request.leader is None:
            return tuple(
                cut_evenly(size, self._step(request, size), self._width) for size in request.sections
            )
        leader = self.cut(request.leader)[0]
        return tuple(cut_alike(leader, size, self._step(request, size)) for size in request.sections)

    def place_cache(self, layer_cache: Cache, splits: Splits, followed: Weight) -> Placement:
        """The heads that a rank's queries read, and any more that it computes to keep a group whole."""
        lead = splits.lead(followed)
        if lead is None or lead.root not in self._roots or self.obstacle(lead.root):
            return Replicated()
        granule = self._granules[lead.root, layer_cache.heads * layer_cache.head_dim]
        step = math.lcm(layer_cache.head_dim, granule) // layer_cache.head_dim
        heads = cut_alike(self.cut(lead)[0], layer_cache.heads, step)
        return _placement(CACHE_HEADS, (layer_cache.heads,), (heads,))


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
