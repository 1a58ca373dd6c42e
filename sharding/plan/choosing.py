"""Searches layouts for the quickest answer, or for the most tokens a second."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from sharding.config.grammar import MAX_DEVICES
from sharding.config.memory import format_bytes
from sharding.config.types import Config, StageSpec
from sharding.errors import CheckError, InputError
from sharding.hardware import Hardware, hardware_of
from sharding.ir.estimate import Estimate
from sharding.ir.outline import Outline
from sharding.plan.cuts import cut_layers
from sharding.plan.estimates import estimate_speed
from sharding.plan.planner import Planner
from sharding.plan.types import Plan
from sharding.plan.warnings import UNEVEN, imbalance
from sharding.targets import Target

Goal = Literal["latency", "throughput"]

ANSWER_TOKENS = 128  # latency is the time of an answer of so many
_WIDEST_WITHOUT_HEADS = 64
_CLOSE = 1.05  # estimates within this are no reason to prefer a layout
# They only put the layouts of unknown devices in order.
_STAND_IN = Hardware(bandwidth=20e9, compute=200e9)


@dataclass(frozen=True)
class Card:
    target: Target
    memory: int | None


@dataclass(frozen=True)
class Layout:
    plan: Plan
    estimate: Estimate | None

    @property
    def excess(self) -> int:
        return max(max(0, it.peak_bytes - it.memory) if it.memory else 0 for it in self.plan.devices)

    @property
    def answer_seconds(self) -> float:
        estimate = self.estimate
        return (
            estimate.first_token_seconds + ANSWER_TOKENS / estimate.decode_tokens_per_second
            if estimate
            else 0
        )

    @property
    def name(self) -> str:
        """Pipeline x tensor, for each run of equal stages."""
        stages = self.plan.stages
        cards = [it.target.product or str(it.target) for it in stages]
        runs = groupby(
            (len(it.devices), card * (len(set(cards)) > 1)) for it, card in zip(stages, cards, strict=True)
        )
        spelled = " + ".join(f"{len(list(run))} x {width} {card}".strip() for (width, card), run in runs)
        return spelled + ", whole experts" * any(stage.experts for stage in stages)

    def cost(self, goal: Goal) -> float:
        """Without an estimate, the narrowest is best."""
        if self.estimate is None:
            return 1 / len(self.plan.stages)
        return self.answer_seconds if goal == "latency" else 1 / self.estimate.batch_tokens_per_second


class Chooser:
    def __init__(self, config: Config, outline: Outline, tensor: int | None = None) -> None:
        self._config, self._outline, self._tensor = config, outline, tensor
        self._planner = Planner(config, outline)
        self._experts = min((it.tensor.shape[0] for it in outline.weights if it.stacked), default=0)

    def layouts(self, cards: Sequence[Card]) -> list[Layout]:
        """Devices keep their order. A stage has one kind of card, and stays on one host if it can."""
        heads = self._outline.sizes.get("heads", _WIDEST_WITHOUT_HEADS)
        widths = [it for it in range(1, min(len(cards), heads) + 1) if not (heads % it and len(cards) % it)]
        groupings = dict.fromkeys(
            tuple(self._grouped(cards, it)) for it in ([self._tensor] if self._tensor else widths)
        )
        return [
            self._layout(specs)
            for groups in groupings
            if len(groups) <= self._outline.layers
            for experts in (False, True)[: 1 + (1 < max(map(len, groups)) <= self._experts)]
            for specs in self._cuts(cards, groups, experts)
        ]

    def fewest(self, card: Card) -> list[Layout]:
        """The layouts of the fewest such cards on which one fits."""
        assert card.memory
        step = self._tensor or 1
        needed = self._planner.loads(1, False)[0][-1]
        least, heads = (
            -(-needed // (card.memory * step)) * step,
            self._outline.sizes.get("heads", _WIDEST_WITHOUT_HEADS),
        )
        most = min(MAX_DEVICES, self._outline.layers * (self._tensor or heads), 4 * least + 8)
        layouts: list[Layout] = []
        for count in range(min(least, most), most + 1, step):
            layouts = self.layouts([card] * count) or layouts
            if any(not it.excess for it in layouts):
                break
        return layouts

    def _grouped(self, cards: Sequence[Card], width: int) -> Iterator[range]:
        def place(id: int) -> object:
            per_host = hardware_of(cards[id].target, self._config.dtype, self._config.hardware).per_host
            return (
                cards[id].target,
                cards[id].target.product,
                id // per_host if per_host and width <= per_host else 0,
            )

        for _, run in groupby(range(len(cards)), place):
            first, *_ = ids = list(run)
            yield from (range(at, min(at + width, ids[-1] + 1)) for at in range(first, ids[-1] + 1, width))

    def _cuts(
        self, cards: Sequence[Card], groups: Sequence[range], experts: bool
    ) -> Iterator[list[StageSpec]]:
        """By each stage's memory, and by its speed. Where the stages are alike, those are one."""
        budgets = [min(cards[id].memory or 0 for id in group) for group in groups]
        speeds = [int(self._figures(cards[it[0]].target).bandwidth or 1) for it in groups]
        widest = max(map(len, groups))
        loads, seen = self._planner.loads(widest, experts), []
        for each in (budgets, speeds):
            shares = [max(1, own) * len(group) for own, group in zip(each, groups, strict=True)]
            if (form := [share / shares[0] for share in shares]) in seen:
                continue
            seen.append(form)
            cut = cut_layers(loads, shares) if groups[1:] else [range(self._outline.layers)]
            yield [
                StageSpec(
                    layers, tuple(group), cards[group[0]].target, budget or None, experts and len(group) > 1
                )
                for layers, group, budget in zip(cut, groups, budgets, strict=True)
            ]

    def _figures(self, target: Target) -> Hardware:
        return hardware_of(target, self._config.dtype, self._config.hardware)

    def _layout(self, specs: Sequence[StageSpec]) -> Layout:
        plan = self._planner.plan(specs)
        guessed = replace(plan, config=replace(plan.config, hardware=plan.config.hardware.over(_STAND_IN)))
        return Layout(plan, estimate_speed(plan) or estimate_speed(guessed))


def ranked(layouts: Sequence[Layout], goal: Goal) -> list[Layout]:
    """Those that fit, the best first. Of those that are about as good as it, one with even ranks leads."""
    if not layouts:
        raise InputError("this model has too few layers and heads for so many devices", hint="give fewer")
    fitting = sorted((it for it in layouts if not it.excess), key=lambda it: it.cost(goal))
    if not fitting:
        nearest = min(layouts, key=lambda it: it.excess)
        over = format_bytes(nearest.excess)
        raise CheckError(
            f"no layout fits: in the nearest, {nearest.name}, a device is {over} over its budget",
            hint="leave --devices out to find the fewest that fit, or lower --batch or --context",
        )
    close = [it for it in fitting if it.cost(goal) <= _CLOSE * fitting[0].cost(goal)]
    best = next(
        (it for it in close if imbalance([own.total_bytes for own in it.plan.devices]) <= UNEVEN), close[0]
    )
    return [best, *(it for it in fitting if it is not best)]


def reason_for(best: Layout, goal: Goal, is_only: bool) -> str:
    if is_only:
        return "it is the only layout that fits"
    if best.estimate is None:
        return "of the layouts that fit, its stages are the narrowest, so it moves least"
    if goal == "latency":
        return (
            f"of the layouts that fit, it answers soonest; {best.estimate.decode_bound} bounds its decoding"
        )
    bound = best.estimate.batch_bound
    return f"of the layouts that fit, it gives a full batch the most tokens; {bound} bounds that"
