"""What tracing a model finds out, as plain data. With it in the cache, a plan needs no torch."""

from dataclasses import dataclass
from typing import Literal

from sharding.config.types import Rule
from sharding.frontends.transformers.loading.recipes import Recipe, Views
from sharding.frontends.uses import Use
from sharding.ir.encoder import Encoder
from sharding.ir.outline import Outline, State, Weight


@dataclass(frozen=True)
class FoundWeight:
    name: str
    recipe: Recipe
    needed_at: tuple[int, ...]
    layer: int | None
    by_expert: bool


@dataclass(frozen=True)
class FoundRule:
    """A `Rule`, in types that JSON can tell apart."""

    pattern: str
    split: int | Literal["experts"] | None
    parts: tuple[int, ...] = ()
    units: tuple[int, ...] = (1,)
    follow: str | None = None

    def as_rule(self) -> Rule:
        unit = self.units if len(set(self.units)) > 1 else self.units[0]
        parts = self.parts if len(set(self.parts)) > 1 else len(self.parts) or 1
        return Rule(self.pattern, self.split, unit, parts, self.follow)


@dataclass(frozen=True)
class Analysis:
    """An outline that names its tensors by their keys, so that it can be cached."""

    kind: Literal["decoder", "forward"]
    layers: int
    weights: tuple[FoundWeight, ...]
    states: tuple[State, ...]
    rules: tuple[FoundRule, ...]
    expert_rules: tuple[FoundRule, ...]
    sizes: dict[str, int]
    encoder: Encoder | None
    head: str | None
    max_context: int | None
    usual_context: int | None
    minimums: dict[str, int]
    refill_at: int | None
    input_defaults: dict[str, int]
    notes: tuple[str, ...]
    chosen_experts: int
    largest_values: tuple[tuple[float, tuple[str, ...]], ...]
    optional: tuple[str, ...]  # the unused keys that transformers loads or expects to pass over
    uses: dict[str, Use]

    def outline(self, views: Views) -> Outline:
        theta = views.theta
        weights = tuple(
            Weight(
                it.name, views.of(it.recipe, it.name), it.recipe.keys, it.needed_at, it.layer, it.by_expert
            )
            for it in self.weights
        )
        used = {key for weight in weights for key in weight.keys}
        return Outline(
            family=theta.config["model_type"],
            layers=self.layers,
            weights=weights,
            unused=tuple(sorted(key for key in theta if key not in used)),
            kind=self.kind,
            states=self.states,
            sizes=self.sizes,
            rules=tuple(it.as_rule() for it in self.rules),
            expert_rules=tuple(it.as_rule() for it in self.expert_rules),
            encoder=self.encoder,
            head=self.head,
            chosen_experts=self.chosen_experts,
            largest_values=self.largest_values,
            max_context=self.max_context,
            usual_context=self.usual_context,
            minimums=self.minimums,
            refill_at=self.refill_at,
            input_defaults=self.input_defaults,
            notes=self.notes,
        )
