"""The ways to arrange some devices into stages, before the layers are cut."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product

from sharding.config.types import Config, StageSpec
from sharding.hardware import Hardware, hardware_of
from sharding.ir.outline import Outline
from sharding.targets import Target

WIDEST_WITHOUT_HEADS = 64
_LARGEST_SHARE = 12


@dataclass(frozen=True)
class Card:
    """A device that the user has, of any kind."""

    target: Target
    memory: int | None
    hardware: Hardware = field(default_factory=Hardware)

    @property
    def kind(self) -> object:
        return self.target, self.target.product, self.hardware


class Arrangements:
    """Devices keep their order. A stage has one kind of card, and stays on one host if it can."""

    def __init__(self, config: Config, outline: Outline, tensor: int | None) -> None:
        self._config, self._outline, self._tensor = config, outline, tensor
        self._experts = min((it.tensor.shape[0] for it in outline.weights if it.stacked), default=0)

    def replica_counts(self, cards: Sequence[Card]) -> Iterator[int]:
        """Those that give every replica the same devices, in as few hosts as can be."""
        yield 1
        per_host = self._per_host(cards[0]) or len(cards)
        for count in (it for it in range(2, len(cards) + 1) if len(cards) % it == 0):
            each = len(cards) // count
            is_aligned = len(cards) <= per_host or per_host % each == 0 or each % per_host == 0
            if list(cards[:each]) * count == list(cards) and is_aligned and each % (self._tensor or 1) == 0:
                yield count

    def of(self, cards: Sequence[Card]) -> Iterator[list[StageSpec]]:
        """Each stage has all layers so far."""
        ids = range(len(cards))
        for groups in self._groupings(cards, ids):
            yield from self._variants(cards, groups, 1 < max(map(len, groups)) <= self._experts)
        cpus = [id for id in ids if cards[id].target.kind == "cpu"]
        is_possible = (
            self._experts and self._outline.kind == "decoder" and len({cards[id].kind for id in cpus}) == 1
        )
        if not is_possible or len(cpus) == len(cards):
            return
        for groups in self._groupings(cards, [id for id in ids if id not in cpus]):
            if len(cpus) % len(groups) or (each := len(cpus) // len(groups)) > self._experts:
                continue
            sides = [self._stage(cards, cpus[at : at + each], True) for at in range(0, len(cpus), each)]
            for stages in self._variants(cards, groups, False):
                yield [
                    replace(stage, expert_devices=replace(side, experts=True))
                    for stage, side in zip(stages, sides, strict=True)
                ]

    def _per_host(self, card: Card) -> int | None:
        return hardware_of(card.target, self._config.dtype, self._config.hardware).per_host

    def _groupings(self, cards: Sequence[Card], ids: Sequence[int]) -> list[tuple[tuple[int, ...], ...]]:
        heads = self._outline.sizes.get("heads", WIDEST_WITHOUT_HEADS)
        widths = [it for it in range(1, min(len(ids), heads) + 1) if not (heads % it and len(ids) % it)]
        found = (tuple(self._grouped(cards, ids, it)) for it in ([self._tensor] if self._tensor else widths))
        return [groups for groups in dict.fromkeys(found) if len(groups) <= self._outline.layers]

    def _grouped(self, cards: Sequence[Card], ids: Sequence[int], width: int) -> Iterator[tuple[int, ...]]:
        def place(id: int) -> object:
            per_host = self._per_host(cards[id])
            return cards[id].kind, id // per_host if per_host and width <= per_host else 0

        for _, run in groupby(ids, place):
            alike = tuple(run)
            yield from (alike[at : at + width] for at in range(0, len(alike), width))

    def _variants(
        self, cards: Sequence[Card], groups: Sequence[Sequence[int]], may_deal_experts: bool
    ) -> Iterator[list[StageSpec]]:
        is_unlike = any(len({cards[id].memory for id in group}) > 1 for group in groups)
        for by_memory, experts in product(
            (False, True)[: 1 + is_unlike], (False, True)[: 1 + may_deal_experts]
        ):
            yield [
                replace(self._stage(cards, it, by_memory), experts=experts and len(it) > 1) for it in groups
            ]

    def _stage(self, cards: Sequence[Card], group: Sequence[int], by_memory: bool) -> StageSpec:
        """Unless its devices get shares `by_memory`, its budget is the least of theirs."""
        first, budgets = cards[group[0]], tuple(cards[id].memory or 0 for id in group)
        stage = StageSpec(
            range(self._outline.layers),
            tuple(group),
            first.target,
            min(budgets) or None,
            hardware=first.hardware,
        )
        if not by_memory or not all(budgets) or len(set(budgets)) == 1:
            return stage
        shares = [max(1, round(_LARGEST_SHARE * budget / max(budgets))) for budget in budgets]
        lowest = tuple(share // math.gcd(*shares) for share in shares)
        return replace(stage, memory=budgets, shares=lowest if len(set(lowest)) > 1 else ())
