"""How many bytes each rank holds, for any run of layers."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from operator import add

from sharding.config.types import STATE_BYTES
from sharding.ir.outline import Outline, State, Weight
from sharding.ir.paging import PoolSizes, pages_for, pool_pages, ring_pages, window_pool
from sharding.plan.layout import Layout
from sharding.theta.placement import Placement, Split


def state_bytes(state: State, pools: PoolSizes, dtype: str) -> int:
    """Unsplit."""
    entries: int = getattr(pools, str(state.dimensions[0]))
    return entries * math.prod(state.shape) * STATE_BYTES[state.dtype or dtype]


def needs_snapshots(outline: Outline, limits: Mapping[str, int]) -> bool:
    """Whether some layers keep less than all of a row's tokens."""
    window = outline.kept_window
    is_passed = window > 0 and ring_pages(window) < pages_for(limits["context"])
    return is_passed or any(it.kind == "per_row" for it in outline.states)


def pool_sizes(outline: Outline, limits: Mapping[str, int], snapshots: int = 0) -> PoolSizes:
    """As the engine makes them."""
    pages, batch, encoder = pool_pages(limits), limits["batch"], outline.encoder
    windows = (
        window_pool(outline.kept_window, pages, batch, snapshots)
        if needs_snapshots(outline, limits)
        else pages
    )
    return PoolSizes(
        pages, batch + snapshots, windows, encoder.pages(batch, limits["context"]) if encoder else 0
    )


class Tally:
    """Each rank's bytes by layer. What several layers need counts once on a device that has any of them."""

    def __init__(self, layers: int, width: int) -> None:
        self._own = [[0] * width for _ in range(layers)]
        self._shared: list[dict[Hashable, list[int]]] = [{} for _ in range(layers)]

    def add(self, identity: Hashable, layers: Collection[int], held: list[int]) -> None:
        for layer in layers:
            if len(layers) > 1:
                self._shared[layer][identity] = held
            else:
                self._own[layer] = _plus(self._own[layer], held)

    def added(self, layers: range) -> Iterator[list[int]]:
        """What each of these layers adds to those before it."""
        counted: set[Hashable] = set()
        for layer in layers:
            added = self._own[layer]
            for identity, held in self._shared[layer].items():
                if identity not in counted:
                    counted.add(identity)
                    added = _plus(added, held)
            yield added

    def total(self, layers: range) -> list[int]:
        return [sum(column) for column in zip(*self.added(layers), strict=True)]


def weight_tally(outline: Outline, layout: Layout) -> Tally:
    tally, aliases = (
        Tally(outline.layers, layout.width),
        defaultdict[tuple[int, Placement], list[Weight]](list),
    )
    for view, alike in enumerate(outline.aliases):
        for weight in (it for it in alike if it.name in layout.weights):
            aliases[view, layout.weights[weight.name]].append(weight)
    known: dict[Hashable, list[int]] = {}  # the layers repeat a few forms of weight
    for (_, placement), weights in aliases.items():
        name, tensor = weights[0].name, weights[0].tensor
        held = [tensor.nbytes] * layout.width
        if isinstance(placement, Split):
            if (form := (tensor.shape, held[0], tensor.quantization, placement)) not in known:
                known[form] = [tensor.cut_nbytes(placement.dim, ranges) for ranges in placement.ranges]
            held = known[form]
        tally.add(name, {layer for weight in weights for layer in weight.needed_at}, held)
    return tally


class Footprint:
    """Each rank's bytes of weights and state, by layer, under some limits."""

    def __init__(
        self, outline: Outline, layout: Layout, weights: Tally, limits: Mapping[str, int], dtype: str
    ) -> None:
        self._outline, self._layout, self._dtype, self._depth = outline, layout, dtype, outline.layers
        self.weights, self.states = weights, self.states_under(limits)

    def states_under(self, limits: Mapping[str, int], snapshots: int = 0) -> Tally:
        outline, layout = self._outline, self._layout
        states, pools = Tally(outline.layers, layout.width), pool_sizes(outline, limits, snapshots)
        for state in (it for it in outline.states if it.name in layout.states):
            held = [state_bytes(state, pools, self._dtype)] * layout.width
            if isinstance(placement := layout.states[state.name], Split):
                held = [
                    held[0] // state.shape[placement.dim - 1] * placement.size(it)
                    for it in range(layout.width)
                ]
            states.add(state.name, state.layers, held)
        return states

    @cached_property
    def loads(self) -> list[list[int]]:
        """The fullest rank's bytes for every run of layers, as `cut_layers` takes them."""
        runs = (range(first, self._depth) for first in range(self._depth))
        added = (map(_plus, self.weights.added(run), self.states.added(run)) for run in runs)
        return [[max(held) for held in accumulate(run, _plus)] for run in added]


def _plus(left: list[int], right: list[int]) -> list[int]:
    return list(map(add, left, right))
