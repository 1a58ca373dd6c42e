"""A rule's words turned into numbers for one weight: the dimension, its sections, and whom it follows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sharding.config.types import EXPERTS, Rule, Size
from sharding.errors import InputError, did_you_mean
from sharding.ir.outline import Outline, Weight
from sharding.plan.matching import match_defaults


@dataclass(frozen=True, eq=False)
class Request:
    """The split that a rule asks of a weight, for any number of ranks."""

    weight: Weight
    rule: Rule
    dim: int  # of `weight.tensor`
    units: tuple[int, ...]  # of each section
    sections: tuple[int, ...]
    leader: Request | None

    @property
    def unit(self) -> int:
        return self.units[0]

    @property
    def root(self) -> Request:
        return self.leader.root if self.leader else self

    @property
    def granule(self) -> int:
        return self.weight.tensor.granule(self.dim)


class Splits:
    """The user's rules laid over a family's."""

    def __init__(self, outline: Outline, overrides: Mapping[str, Rule], experts: bool) -> None:
        self._sizes = outline.sizes
        self._overrides = overrides
        self._defaults = match_defaults(
            [it.name for it in outline.weights], outline.rules + (outline.expert_rules * experts)
        )
        self._layers: dict[int | None, list[Weight]] = defaultdict(list)
        for weight in outline.weights:
            self._layers[weight.layer].append(weight)
        self._made: dict[tuple[str, bool], Request | None] = {}
        self._making: list[tuple[str, bool]] = []

    def rule(self, weight: Weight) -> Rule | None:
        return self._overrides.get(weight.name) or self._defaults.get(weight.name)

    def request(self, weight: Weight) -> Request | None:
        """None if the weight is to be replicated."""
        return self._request(weight, weight.name in self._overrides)

    def lead(self, weight: Weight) -> Request | None:
        """What the family's followers of this weight follow.

        They were written for the family's own split of it. So the user's split takes its place only if it is
        the same kind: a `down_proj` cut by its rows says nothing of how `up_proj` should be cut.
        """
        default, chosen = self._request(weight, False), self.request(weight)
        if default is None or chosen is None:
            return default
        alike = (chosen.dim, chosen.sections) == (default.dim, default.sections)
        return chosen if alike and chosen.unit % default.unit == 0 and not chosen.leader else default

    def _request(self, weight: Weight, by_user: bool) -> Request | None:
        key = weight.name, by_user
        if key not in self._made:
            rule = (self._overrides if by_user else self._defaults).get(weight.name)
            if key in self._making:
                raise self._circle(self._making[self._making.index(key) :])
            self._making.append(key)
            self._made[key] = self._make(weight, rule, by_user) if rule else None
            self._making.pop()
        return self._made[key]

    def _circle(self, keys: Sequence[tuple[str, bool]]) -> InputError:
        names = [name for name, _ in keys]
        rule = next((self._overrides[name] for name, by_user in keys if by_user), None)
        return InputError(
            f"these weights follow one another in a circle: {', '.join(f'`{name}`' for name in names)}",
            at=rule.at if rule else None,
            hint="one of them has to lead: give it a split without `follow`",
        )

    def _make(self, weight: Weight, rule: Rule, by_user: bool) -> Request | None:
        if rule.split is None:
            return None
        dim = _dimension(weight, rule)
        sections, followed = self._sections(weight, rule, dim), self._followed(weight, rule, by_user)
        units = (
            rule.unit if isinstance(rule.unit, tuple) else (self._evaluate(rule.unit, rule),) * len(sections)
        )
        if followed is weight:
            return Request(weight, rule, dim, units, sections, None)
        leader = self.request(followed) if by_user else self.lead(followed)
        return leader and Request(weight, rule, dim, units, sections, leader)

    def _followed(self, weight: Weight, rule: Rule, by_user: bool) -> Weight:
        """The weight itself if it leads, which it may also do under one rule with its followers."""
        if rule.follow is None:
            return weight
        ending = "." + rule.follow.lstrip("*.")
        peers = self._layers[weight.layer]
        found = [peer for peer in peers if f".{peer.name}".endswith(ending)] or [
            peer for peer in peers if f".{peer.keys[0]}".endswith(ending)
        ]
        if len(found) == 1 or (found and not by_user):  # a front end gives the whole name within the layer
            return min(found, key=lambda peer: len(peer.name))
        if found:
            raise InputError(
                f"`follow: {rule.follow}` fits both `{found[0].name}` and `{found[1].name}`",
                at=rule.at,
                hint="give more of the key's end",
            )
        endings = {".".join(peer.name.split(".")[-max(2, ending.count(".")) :]) for peer in peers}
        where = "outside the layers" if weight.layer is None else f"of layer {weight.layer}"
        raise InputError(
            f"`{weight.keys[0]}` is to follow `{rule.follow}`, but no key {where} ends so",
            at=rule.at,
            hint=did_you_mean(rule.follow, endings) or "a weight follows another of its own layer",
        )

    def _sections(self, weight: Weight, rule: Rule, dim: int) -> tuple[int, ...]:
        size = weight.tensor.shape[dim]
        if isinstance(rule.parts, int):
            sections, wanted = (size // rule.parts,) * rule.parts, f"{rule.parts} equal parts"
        else:
            sections = tuple(self._evaluate(part, rule) for part in rule.parts)
            wanted = " + ".join(map(str, sections))
        if sum(sections) != size:
            raise InputError(
                f"dimension {rule.split} of `{weight.keys[0]}` has size {size}, which is not {wanted}",
                at=rule.at,
                hint="`parts` must make up the whole dimension",
            )
        return sections

    def _evaluate(self, size: Size, rule: Rule) -> int:
        factors = [factor.strip() for factor in str(size).split("*")]
        for factor in factors:
            if not factor.isdigit() and factor not in self._sizes:
                known = f"its sizes are {', '.join(self._sizes)}" if self._sizes else "give a number"
                hint = did_you_mean(factor, self._sizes) or known
                raise InputError(f"the model has no size named `{factor}`", at=rule.at, hint=hint)
        return math.prod(int(factor) if factor.isdigit() else self._sizes[factor] for factor in factors)


def _dimension(weight: Weight, rule: Rule) -> int:
    shape = list(weight.tensor.shape[weight.stacked :])
    if rule.split == EXPERTS and weight.stacked:
        return 0
    if isinstance(rule.split, int) and rule.split < len(shape):
        return rule.split + weight.stacked
    dimensions = " or ".join(f"`split: {dim}`" for dim in range(len(shape))) or "only `replicate`"
    fault = "is no expert's weight" if rule.split == EXPERTS else f"has no dimension {rule.split}"
    raise InputError(
        f"the rule `{rule.pattern}` matches `{weight.keys[0]}`, which {fault}",
        at=rule.at,
        hint=f"its shape is {shape}, so it takes {dimensions}; or narrow the pattern",
    )
