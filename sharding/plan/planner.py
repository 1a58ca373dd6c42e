"""From a config and a model's outline to a plan."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

from sharding.config.grammar import MAX_LIMIT
from sharding.config.stage_checks import check_depth
from sharding.config.types import DEFAULT_LIMITS, Config, StageSpec
from sharding.errors import CheckError, InputError
from sharding.ir.outline import Outline
from sharding.ir.paging import PAGE_SIZE, pool_pages
from sharding.plan import warnings
from sharding.plan.activations import activation_bytes
from sharding.plan.coverage import check_coverage
from sharding.plan.cuts import cut_layers
from sharding.plan.footprint import Footprint, Tally, weight_tally
from sharding.plan.layout import Layout, Ranks, lay_out
from sharding.plan.matching import match_overrides
from sharding.plan.splits import Splits
from sharding.plan.step_limits import step_limit_choices
from sharding.plan.types import Device, PlacedWeight, Plan, Stage
from sharding.plan.widths import check_stage, check_width
from sharding.theta.placement import Placement, Split

_WIDTHS_TRIED = 9


def make_plan(config: Config, outline: Outline) -> Plan:
    planner = Planner(config, outline)
    if config.stages:
        check_depth(config.stages, outline.layers)
    specs = config.stages or planner.parallel_stages()
    if config.fills_memory:
        limits = config.limits | {"tokens": planner.tokens_that_fit(specs)}
        planner = planner.with_config(replace(config, limits=limits))
    plan = planner.plan(specs)
    check_coverage(plan)
    uneven = next(filter(warnings.is_uneven, plan.groups), None)
    return (
        replace(plan, warnings=(*plan.warnings, warnings.unevenness(uneven, planner.cure(uneven))))
        if uneven
        else plan
    )


@dataclass(frozen=True)
class _Shape:
    """What all stages of the same `Ranks` have in common, under any limits."""

    splits: Splits
    layout: Layout
    weights: Tally


class Planner:
    """Plans any stages under a config's rules and limits, working out each kind of stage once."""

    def __init__(self, config: Config, outline: Outline) -> None:
        self._config = config
        self._outline = outline
        self._limits = _limits(config, outline)
        self._overrides = match_overrides(outline, config.rules)
        self._needed_by: dict[int, list[int]] = defaultdict(list)  # each layer's weights, by their numbers
        for at, weight in enumerate(outline.weights):
            for layer in weight.needed_at:
                self._needed_by[layer].append(at)
        self._splits: dict[tuple[bool, bool], Splits] = {}
        self._shapes: dict[Ranks, _Shape] = {}
        self._placed: dict[object, dict[str, PlacedWeight]] = {}
        self._footprints: dict[Ranks, Footprint] = {}

    def with_config(self, config: Config) -> "Planner":
        """For a config with the same rules. What does not depend on the limits is not worked out again."""
        other = copy(self)
        other._config, other._limits = config, _limits(config, self._outline)
        other._footprints = self._footprints if other._limits == self._limits else {}
        return other

    def parallel_stages(self) -> list[StageSpec]:
        """The stages that the config's `parallel` stands for."""
        config, parallel, layers = self._config, self._config.parallel, self._outline.layers
        if parallel.pipeline > layers:
            raise InputError(
                f"{parallel.pipeline} stages are more than the model's {layers} layers",
                at=parallel.pipeline_at,
                hint=f"the most that works is `pipeline: {layers}`",
            )
        check_width(self._outline, parallel.tensor, parallel.experts, parallel.tensor_at, parallel.experts_at)
        ranks = Ranks((1,) * parallel.tensor, parallel.experts, parallel.context)
        return self.balanced_stages(ranks, [config.memory] * parallel.pipeline)

    def balanced_stages(self, ranks: Ranks, budgets: Sequence[int | None]) -> list[StageSpec]:
        """A stage of such ranks for each budget, cut so that the fullest device is least full."""
        cut, width = [range(self._outline.layers)], len(ranks.shares)
        if len(budgets) > 1:
            cut = cut_layers(self.footprint(ranks).loads, [budget or 1 for budget in budgets])
        return [
            StageSpec(
                layers=layers,
                devices=tuple(range(index * width, (index + 1) * width)),
                target=self._config.target,
                memory=budget,
                experts=ranks.experts,
                context=ranks.context,
                compiler_flags=self._config.compiler_flags,
            )
            for index, (layers, budget) in enumerate(zip(cut, budgets, strict=True))
        ]

    def footprint(self, ranks: Ranks) -> Footprint:
        if ranks not in self._footprints:
            self._footprints[ranks] = self._footprint_of(self._shape(ranks))
        return self._footprints[ranks]

    def cuts_experts_evenly(self, ranks: Ranks) -> bool:
        placements = self._shape(ranks).layout.weights
        return all(
            isinstance(it, Split) and len(set(map(it.size, range(len(it.ranges))))) == 1
            for it in {placements[weight.name] for weight in self._outline.weights if weight.stacked}
        )

    def plan(
        self,
        specs: Sequence[StageSpec],
        pinned: Sequence[Mapping[str, Placement]] = (),
        *,
        least: bool = False,
    ) -> Plan:
        """`pinned` gives, for each stage, placements that stand in for the rules'.

        With `least`, the step and the snapshots take as little memory as the config allows.
        """
        for spec in specs:
            check_stage(self._outline, spec)
        bare = [
            self._groups(index, spec, pinned[index] if pinned else {}) for index, spec in enumerate(specs)
        ]
        choices = list(step_limit_choices(self._outline, self._limits, (spec.target for spec in specs)))
        for step_limits in choices[-1:] if least else choices:
            grown = [[self._with_step(*group, step_limits) for group in own] for own in bare]
            groups = [group for own in grown for group in own]
            if all(it.peak_bytes <= (it.memory or it.peak_bytes) for group in groups for it in group.devices):
                break
        stages = tuple(replace(stage, expert_devices=next(iter(rest), None)) for stage, *rest in grown)
        return Plan(
            self._config,
            self._outline,
            self._limits,
            stages,
            (
                *self._outline.notes,
                *warnings.uncut(groups),
                *warnings.big_copies(groups),
                *warnings.no_room(groups),
                *warnings.whole_caches(stages),
            ),
            step_limits,
        )

    def tokens_that_fit(self, specs: Sequence[StageSpec]) -> int:
        """The largest pool that leaves every device room for its activations, and that the rows can use."""
        stages, at = self.plan(specs, least=True).stages, self._config.limits_at.get("tokens")
        if not any(spec.memory for spec in specs):
            raise InputError(
                "`tokens: fill` has no `memory` to fill",
                at=at,
                hint="give each device's, as in `memory: 80GB`",
            )

        def overflows(pages: int) -> bool:
            limits = self._limits | {"tokens": pages * PAGE_SIZE}
            tallies = {
                ranks: self.footprint(ranks).states_under(limits, limits.get("snapshots", 0))
                for ranks in map(Ranks.of, specs)
            }
            return any(
                device.memory and device.weight_bytes + device.activation_bytes + cache > device.memory
                for stage in stages
                for device, cache in zip(
                    stage.devices, tallies[Ranks.of(stage.spec)].total(stage.layers), strict=True
                )
            )

        most = MAX_LIMIT // PAGE_SIZE if overflows(MAX_LIMIT // PAGE_SIZE) else pool_pages(self._limits)
        if not (pages := bisect_left(range(1, most + 1), True, key=overflows)):
            hint = "use more devices or more memory; `shardc init` finds the layouts that fit"
            raise CheckError(
                "the weights and activations leave no memory for `tokens: fill`", at=at, hint=hint
            )
        return pages * PAGE_SIZE

    def cure(self, stage: Stage) -> str | None:
        """The nearest setting under which a stage's ranks hold about the same."""
        if stage.holds_experts or stage.expert_devices:
            return None
        width, heads = len(stage.devices), self._outline.sizes.get("heads", 0)
        experts = min((it.tensor.shape[0] for it in self._outline.weights if it.stacked), default=0)
        ways = [(width, not stage.experts, f"`experts: {str(not stage.experts).lower()}`")] * (
            experts >= width
        )
        near = sorted(range(2, min(heads, 2 * width) + 1), key=lambda it: (abs(it - width), it))
        ways += [
            (it, False, f"a stage of {it} devices" + ", without `experts`," * stage.experts)
            for it in near[1:_WIDTHS_TRIED]
        ]
        for own_width, by_expert, setting in ways:
            ranks = Ranks((1,) * own_width, by_expert)
            if warnings.imbalance(self._shape(ranks).weights.total(stage.layers)) <= warnings.UNEVEN:
                return setting
        return None

    def _shape(self, ranks: Ranks) -> _Shape:
        if ranks not in self._shapes:
            self._shapes[ranks] = self._new_shape(ranks, {})
        return self._shapes[ranks]

    def _new_shape(self, ranks: Ranks, pinned: Mapping[str, Placement]) -> _Shape:
        is_ruled = ranks.holds != "routed experts"  # expert devices hold whole experts, whatever the rules
        if (key := (ranks.experts, is_ruled)) not in self._splits:
            self._splits[key] = Splits(self._outline, self._overrides if is_ruled else {}, ranks.experts)
        layout = lay_out(self._outline, self._splits[key], ranks, pinned)
        return _Shape(self._splits[key], layout, weight_tally(self._outline, layout))

    def _footprint_of(self, shape: _Shape) -> Footprint:
        return Footprint(self._outline, shape.layout, shape.weights, self._limits, self._config.dtype)

    def _groups(
        self, index: int, spec: StageSpec, pinned: Mapping[str, Placement]
    ) -> list[tuple[Stage, Footprint]]:
        groups = [self._group(index, spec, Ranks.of(spec), pinned)]
        if experts := spec.expert_devices:
            groups.append(self._group(index, experts, Ranks.of_experts(experts), {}))
        return groups

    def _group(
        self, index: int, spec: StageSpec, ranks: Ranks, pinned: Mapping[str, Placement]
    ) -> tuple[Stage, Footprint]:
        shape = self._new_shape(ranks, pinned) if pinned else self._shape(ranks)
        footprint = self._footprint_of(shape) if pinned else self.footprint(ranks)
        if (key := (ranks, spec.layers, spec.devices, *pinned.items())) not in self._placed:
            self._placed[key] = self._weights(shape, spec)
        sizes = footprint.weights.total(spec.layers), footprint.states.total(spec.layers), spec.budgets
        devices = (
            Device(id, index, rank, *own, holds_experts=ranks.holds == "routed experts")
            for rank, (id, own) in enumerate(zip(spec.devices, zip(*sizes, strict=True), strict=True))
        )
        states = {
            state.name: shape.layout.states[state.name]
            for state in self._outline.states
            if state.name in shape.layout.states and any(layer in spec.layers for layer in state.layers)
        }
        return Stage(index, spec, tuple(devices), self._placed[key], states), footprint

    def _weights(self, shape: _Shape, spec: StageSpec) -> dict[str, PlacedWeight]:
        placements = shape.layout.weights
        return {
            weight.name: PlacedWeight(
                weight,
                placements[weight.name],
                spec.devices,
                shape.splits.rule(weight),
                shape.layout.obstacles.get(weight.name),
            )
            for at in sorted({at for layer in spec.layers for at in self._needed_by[layer]})
            if (weight := self._outline.weights[at]).name in placements
        }

    def _with_step(self, stage: Stage, footprint: Footprint, step_limits: Mapping[str, int]) -> Stage:
        """With the bytes of each device's activations and snapshots."""
        outline, limits = self._outline, {**self._limits, **step_limits}
        kinds = {
            (
                it.weight.tensor.shape,
                it.placement,
                name if it.weight.layer is None else outline.is_encoders(it.weight),
            ): it
            for name, it in stage.weights.items()
        }
        snapshots = step_limits.get("snapshots", 0)
        states = (footprint.states_under(limits, snapshots) if snapshots else footprint.states).total(
            stage.layers
        )
        splits = {it.placement for it in kinds.values() if isinstance(it.placement, Split)}
        sizes = [tuple(it.size(device.rank) for it in splits) for device in stage.devices]
        activations = {
            own: activation_bytes(outline, kinds.values(), sizes.index(own), limits, stage.splits_tokens)
            for own in set(sizes)
        }
        devices = (
            replace(it, activation_bytes=activations[own], snapshot_bytes=states[it.rank] - it.cache_bytes)
            for it, own in zip(stage.devices, sizes, strict=True)
        )
        return replace(stage, devices=tuple(devices))


def _limits(config: Config, outline: Outline) -> dict[str, int]:
    limits = DEFAULT_LIMITS | {"context": outline.usual_context or DEFAULT_LIMITS["context"]} | config.limits
    if outline.kind != "decoder" and not config.model and ("tokens" in limits or config.fills_memory):
        raise InputError(
            f"this {outline.family} model has no cache for `tokens` to size",
            at=config.limits_at.get("tokens"),
            hint="remove it",
        )
    for name in ("step", "snapshots") if outline.kind != "decoder" and not config.model else ():
        if name in limits:
            message = f"this {outline.family} model generates no tokens, so it has no `{name}`"
            raise InputError(message, at=config.limits_at.get(name), hint="remove it")
    for name, least in outline.minimums.items():
        if limits[name] < least:
            message = f"a `{name}` of {limits[name]} is less than the model's shortest, {least}"
            raise InputError(message, at=config.limits_at.get(name), hint="raise the limit")
    if outline.max_context and limits["context"] > outline.max_context:
        if "context" in config.limits:
            raise InputError(
                f"a context of {limits['context']} is more than the model's own, {outline.max_context}",
                at=config.limits_at.get("context"),
                hint=f"the most that works is `context: {outline.max_context}`",
            )
        limits["context"] = outline.max_context
    return limits
