"""How many bytes each rank holds, for any run of layers."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from operator import add
from typing import Any, cast

from sharding.config.types import DTYPE_BYTES
from sharding.models.paging import PAGE_SIZE, pages_for
from sharding.plan.layout import Layout
from sharding.plan.outline import Outline, Weight
from sharding.theta.placement import Placement, Split


def cache_head_bytes(head_dim: int, limits: Mapping[str, int], dtype: str) -> int:
    """The keys and values of one head of one layer, in every page."""
    pages = limits["batch"] * pages_for(limits["context"])
    return pages * 2 * PAGE_SIZE * head_dim * DTYPE_BYTES[dtype]


class Footprint:
    def __init__(self, outline: Outline, layout: Layout, limits: Mapping[str, int], dtype: str) -> None:
        self._ranks = range(layout.width)
        self._weights = [[0] * layout.width for _ in range(outline.layers)]
        self._caches = [[0] * layout.width for _ in range(outline.layers)]
        # What several layers need, such as a tied embedding, counts once on a device that has any of them.
        self._shared: list[dict[Hashable, list[int]]] = [{} for _ in range(outline.layers)]

        aliases: dict[Hashable, list[Weight]] = defaultdict(list)
        for weight in outline.weights:
            view = replace(cast(Any, weight.tensor), name="")  # two sections of one stored tensor differ
            aliases[view, layout.weights[weight.name]].append(weight)
        for identity, weights in aliases.items():
            held = self._shard_bytes(weights[0], layout.weights[weights[0].name])
            layers = {layer for weight in weights for layer in weight.needed_at}
            for layer in layers:
                if len(layers) > 1:
                    self._shared[layer][identity] = held
                else:
                    self._weights[layer] = _plus(self._weights[layer], held)

        for cache in outline.caches:
            placement, each = layout.caches[cache.name], cache_head_bytes(cache.head_dim, limits, dtype)
            heads = [placement.size(r) if isinstance(placement, Split) else cache.heads for r in self._ranks]
            self._caches[cache.layer] = _plus(self._caches[cache.layer], [count * each for count in heads])

    def _shard_bytes(self, weight: Weight, placement: Placement) -> list[int]:
        if isinstance(placement, Split):
            return [weight.tensor.cut_nbytes(placement.dim, ranges) for ranges in placement.ranges]
        return [weight.tensor.nbytes] * len(self._ranks)

    def _added_weights(self, layers: range) -> Iterator[list[int]]:
        """What each of these layers adds to those before it."""
        counted: set[Hashable] = set()
        for layer in layers:
            added = self._weights[layer]
            for identity, held in self._shared[layer].items():
                if identity not in counted:
                    counted.add(identity)
                    added = _plus(added, held)
            yield added

    def weight_bytes(self, layers: range) -> list[int]:
        return [sum(column) for column in zip(*self._added_weights(layers), strict=True)]

    def cache_bytes(self, layers: range) -> list[int]:
        return [sum(self._caches[layer][rank] for layer in layers) for rank in self._ranks]

    @cached_property
    def loads(self) -> list[list[int]]:
        """The fullest rank's bytes for every run of layers, as `cut_layers` takes them."""
        depth = len(self._weights)
        runs = (map(_plus, self._added_weights(range(a, depth)), self._caches[a:]) for a in range(depth))
        return [[max(held) for held in accumulate(run, _plus)] for run in runs]


def _plus(left: list[int], right: list[int]) -> list[int]:
    return list(map(add, left, right))
