"""Plans and estimates the layouts of some devices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import add

from sharding.config.grammar import MAX_DEVICES
from sharding.config.types import Config, StageSpec
from sharding.errors import InputError
from sharding.hardware import Hardware
from sharding.ir.outline import Outline
from sharding.plan.budget import repeats_cache
from sharding.plan.candidates import WIDEST_WITHOUT_HEADS, Arrangements, Card
from sharding.plan.cuts import add_square, cut_for_speed, cut_layers
from sharding.plan.estimates import estimate_speed
from sharding.plan.layout import Ranks
from sharding.plan.links import figures_of
from sharding.plan.planner import Planner
from sharding.plan.ranking import CLOSE, Layout
from sharding.plan.types import Plan

# For devices whose figures nobody has given: a desktop's CPU, and a middling card.
ASSUMED_CPU, ASSUMED_CARD = Hardware(bandwidth=60e9, compute=600e9), Hardware(bandwidth=500e9, compute=50e12)
_BATCHES = sorted({size << shift for size in range(1, 8) for shift in range(11)})
_MOST_ROWS_ON_A_CARD, _MOST_ROWS_ON_A_CPU = 256, 64  # of a step; more would only make each row slower


class Chooser:
    def __init__(
        self, config: Config, outline: Outline, tensor: int | None = None, *, chooses_batch: bool = False
    ) -> None:
        """If it `chooses_batch`, each layout gets the largest that fits."""
        self._chooses_batch = chooses_batch and outline.kind == "decoder"
        self._config = _with_batch(config, 1) if self._chooses_batch else config
        self._outline, self._tensor = outline, tensor
        self._planner, self._arrangements = (
            Planner(self._config, outline),
            Arrangements(config, outline, tensor),
        )
        self._by_batch: dict[int, Planner] = {}
        self._work = _bytes_read(outline)
        self._least_bytes = self._planner.footprint(Ranks((1,))).loads[0][-1]

    def layouts(self, cards: Sequence[Card]) -> list[Layout]:
        found = []
        for replicas in self._arrangements.replica_counts(cards):
            own = [self._with_figures(it) for it in cards[: len(cards) // replicas]]
            if replicas > 1 and sum(it.memory or math.inf for it in own) < self._least_bytes:
                continue
            for plan in (it for stages in self._arrangements.of(own) for it in self._plans(stages)):
                plan = self._with_largest_batch(plan) if self._chooses_batch else plan
                found.append(_estimated(replace(plan, config=replace(plan.config, replicas=replicas))))
        return found

    def fewest(self, card: Card) -> list[Layout]:
        """The layouts of the fewest such cards on which one fits."""
        assert card.memory
        step, heads = self._tensor or 1, self._outline.sizes.get("heads", WIDEST_WITHOUT_HEADS)
        least = -(-self._least_bytes // (card.memory * step)) * step
        most = min(MAX_DEVICES, self._outline.layers * (self._tensor or heads), 4 * least + 8)
        layouts: list[Layout] = []
        for count in range(min(least, most), most + 1, step):
            layouts = self.layouts([card] * count) or layouts
            if any(not it.excess for it in layouts):
                break
        return layouts

    def with_modest_batch(self, best: Layout) -> Layout:
        """The smallest batch that gives about as many tokens, since each row then gets them sooner."""
        if not self._chooses_batch or best.estimate is None:
            return best
        enough = best.estimate.batch_tokens_per_second / CLOSE
        for batch in (it for it in reversed(_BATCHES) if it < best.plan.limits["batch"]):
            smaller = _estimated(self._again(best.plan, batch))
            if not smaller.estimate or smaller.estimate.batch_tokens_per_second < enough:
                break
            best = smaller
        return best

    def _with_figures(self, card: Card) -> Card:
        known = figures_of(self._config, StageSpec(range(0), (0,), card.target, hardware=card.hardware))
        if known.bandwidth and known.compute:
            return card
        return replace(
            card, hardware=card.hardware.over(ASSUMED_CPU if card.target.kind == "cpu" else ASSUMED_CARD)
        )

    def _plans(self, stages: Sequence[StageSpec]) -> Iterator[Plan]:
        """With the cache by heads, and by tokens too where that makes it smaller."""
        if self._gains_nothing_by_whole_experts(stages):
            return
        plans = list(self._cuts(stages))
        yield from plans
        repeats = [repeats_cache(self._outline, it) for it in plans[0].stages] if plans else []
        if any(repeats):
            yield from self._cuts([replace(it, context=own) for it, own in zip(stages, repeats, strict=True)])

    def _gains_nothing_by_whole_experts(self, stages: Sequence[StageSpec]) -> bool:
        """They read as many bytes as slices, so they only help where slices cannot be even."""
        sliced = {replace(Ranks.of(it), experts=False) for it in stages if it.experts}
        return bool(sliced) and all(map(self._planner.cuts_experts_evenly, sliced))

    def _cuts(self, stages: Sequence[StageSpec]) -> Iterator[Plan]:
        """Cut to fill the devices evenly; to keep the stages equally busy; and to fill the fastest first."""
        loads = [self._planner.footprint(Ranks.of(it)).loads for it in stages if stages[1:]]
        by_memory = [range(self._outline.layers)]
        if stages[1:]:
            widest = max(range(len(stages)), key=lambda at: len(stages[at].devices))
            by_memory = cut_layers(loads[widest], [sum(it or 1 for it in own.budgets) for own in stages])
        if (even := self._planned(stages, by_memory)) is None:
            return
        yield even
        speeds = [(figures_of(self._config, it).bandwidth or 1) * len(it.devices) for it in stages]
        fullest = [max(it.devices, key=lambda device: device.total_bytes) for it in even.stages]
        rooms = [(it.memory or math.inf) - (it.peak_bytes - it.total_bytes) for it in fullest]
        seen = [by_memory, []]
        for combine in (add_square, add)[: (len(stages) > 1) + (len(set(speeds)) > 1)]:
            if (cut := cut_for_speed(self._work, speeds, loads, rooms, combine)) not in seen:
                seen.append(cut)
                yield from filter(None, [self._planned(stages, cut)])

    def _planned(self, stages: Sequence[StageSpec], cut: Sequence[range]) -> Plan | None:
        """None if a stage with expert devices would get no layer that has experts."""
        specs = [
            replace(
                it,
                layers=layers,
                expert_devices=it.expert_devices and replace(it.expert_devices, layers=layers),
            )
            for it, layers in zip(stages, cut, strict=True)
        ]
        try:
            return self._planner.plan(specs)
        except InputError:
            if not specs[0].expert_devices:
                raise
            return None

    def _with_largest_batch(self, plan: Plan) -> Plan:
        """`plan` has one row."""
        most: float = _MOST_ROWS_ON_A_CARD
        if any(group.target.kind == "cpu" for group in plan.groups):
            most = _MOST_ROWS_ON_A_CPU
        most *= len(plan.stages)
        for device in (
            it for it in plan.devices if it.memory and it.cache_bytes and "tokens" not in plan.limits
        ):
            most = min(most, ((device.memory or 0) - device.weight_bytes) / device.cache_bytes)
        larger = (self._again(plan, it) for it in reversed(_BATCHES) if 1 < it <= most)
        if Layout(plan, None).excess:
            return plan
        return next((it for it in larger if not Layout(it, None).excess), plan)

    def _again(self, plan: Plan, batch: int) -> Plan:
        if batch not in self._by_batch:
            self._by_batch[batch] = self._planner.with_config(_with_batch(self._config, batch))
        again = self._by_batch[batch].plan([stage.spec for stage in plan.stages])
        return replace(again, config=_with_batch(plan.config, batch))


def _with_batch(config: Config, batch: int) -> Config:
    return replace(config, limits=config.limits | {"batch": batch})


def _estimated(plan: Plan) -> Layout:
    return Layout(plan, estimate_speed(plan))


def _bytes_read(outline: Outline) -> list[float]:
    """For one token, by layer. The last has the head."""
    work = [0.0] * outline.layers
    for weight in (it for it in outline.weights if it.layer is not None or it.name == outline.head):
        share = outline.chosen_experts / weight.tensor.shape[0] if weight.stacked else 1
        work[weight.needed_at[-1]] += weight.tensor.nbytes * share
    return work
