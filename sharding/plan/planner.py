"""From a config and a model's outline to a plan."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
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
from sharding.plan.cuts import Loads, cut_layers
from sharding.plan.footprint import Footprint
from sharding.plan.layout import Layout, lay_out
from sharding.plan.matching import match_overrides
from sharding.plan.splits import Splits
from sharding.plan.step_limits import step_limit_choices
from sharding.plan.types import Device, PlacedWeight, Plan, Stage
from sharding.plan.widths import check_width
from sharding.theta.placement import Placement

_WIDTHS_TRIED = 9


def make_plan(config: Config, outline: Outline) -> Plan:
    planner = Planner(config, outline)
    if config.stages:
        check_depth(config.stages, outline.layers)
    specs = config.stages or planner.parallel_stages()
    if config.fills_memory:
        limits = config.limits | {"tokens": planner.tokens_that_fit(specs)}
        planner = Planner(replace(config, limits=limits), outline)
    plan = planner.plan(specs)
    uneven = next(filter(warnings.is_uneven, plan.stages), None)
    return (
        replace(plan, warnings=(*plan.warnings, warnings.unevenness(uneven, planner.cure(uneven))))
        if uneven
        else plan
    )


@dataclass(frozen=True)
class _Shape:
    """What all stages of one width have in common."""

    splits: Splits
    layout: Layout
    footprint: Footprint


class Planner:
    """Plans any stages under a config's rules and limits, working out each width once."""

    def __init__(self, config: Config, outline: Outline) -> None:
        self._config = config
        self._outline = outline
        self._limits = _limits(config, outline)
        self._overrides = match_overrides(outline, config.rules)
        self._splits: dict[bool, Splits] = {}
        self._shapes: dict[tuple[int, bool], _Shape] = {}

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
        return self.balanced_stages(parallel.tensor, [config.memory] * parallel.pipeline, parallel.experts)

    def balanced_stages(self, width: int, budgets: Sequence[int | None], experts: bool) -> list[StageSpec]:
        """A stage of `width` devices for each budget, cut so that the fullest device is least full."""
        cut = [range(self._outline.layers)]
        if len(budgets) > 1:
            cut = cut_layers(self.loads(width, experts), [budget or 1 for budget in budgets])
        return [
            StageSpec(
                layers=layers,
                devices=tuple(range(index * width, (index + 1) * width)),
                target=self._config.target,
                memory=budget,
                experts=experts,
                compiler_flags=self._config.compiler_flags,
            )
            for index, (layers, budget) in enumerate(zip(cut, budgets, strict=True))
        ]

    def loads(self, width: int, experts: bool) -> Loads:
        return self._shape(width, experts).footprint.loads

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
            check_width(self._outline, len(spec.devices), spec.experts, spec.devices_at, spec.experts_at)
        bare = [self._stage(index, spec, pinned[index] if pinned else {}) for index, spec in enumerate(specs)]
        choices = list(step_limit_choices(self._outline, self._limits, (spec.target for spec in specs)))
        for step_limits in choices[-1:] if least else choices:
            stages = tuple(self._with_step(*it, step_limits) for it in bare)
            if all(it.peak_bytes <= (it.memory or it.peak_bytes) for stage in stages for it in stage.devices):
                break
        plan = Plan(
            self._config,
            self._outline,
            self._limits,
            stages,
            (
                *self._outline.notes,
                *warnings.uncut(stages),
                *warnings.big_copies(stages),
                *warnings.no_room(stages),
            ),
            step_limits,
        )
        check_coverage(plan)
        return plan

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
            shapes = {(len(it.devices), it.experts) for it in stages}
            tallies = {
                shape: self._shape(*shape).footprint.states_under(limits, limits.get("snapshots", 0))
                for shape in shapes
            }
            return any(
                device.memory and device.weight_bytes + device.activation_bytes + cache > device.memory
                for stage in stages
                for device, cache in zip(
                    stage.devices, tallies[len(stage.devices), stage.experts].total(stage.layers), strict=True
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
            if (
                warnings.imbalance(self._shape(own_width, by_expert).footprint.weights.total(stage.layers))
                <= warnings.UNEVEN
            ):
                return setting
        return None

    def _shape(self, width: int, experts: bool) -> _Shape:
        if (width, experts) not in self._shapes:
            self._shapes[width, experts] = self._new_shape(width, experts, {})
        return self._shapes[width, experts]

    def _new_shape(self, width: int, experts: bool, pinned: Mapping[str, Placement]) -> _Shape:
        if experts not in self._splits:
            self._splits[experts] = Splits(self._outline, self._overrides, experts)
        layout = lay_out(self._outline, self._splits[experts], width, pinned)
        return _Shape(
            self._splits[experts], layout, Footprint(self._outline, layout, self._limits, self._config.dtype)
        )

    def _stage(self, index: int, spec: StageSpec, pinned: Mapping[str, Placement]) -> tuple[Stage, Footprint]:
        width = len(spec.devices)
        shape = self._new_shape(width, spec.experts, pinned) if pinned else self._shape(width, spec.experts)
        weight_bytes = shape.footprint.weights.total(spec.layers)
        cache_bytes = shape.footprint.states.total(spec.layers)
        weights = {
            weight.name: PlacedWeight(
                weight,
                weight.tensor.shard(shape.layout.weights[weight.name], spec.devices),
                shape.splits.rule(weight),
                shape.layout.obstacles.get(weight.name),
            )
            for weight in self._outline.weights
            if any(layer in spec.layers for layer in weight.needed_at)
        }
        stage = Stage(
            index=index,
            layers=spec.layers,
            devices=tuple(
                Device(device, index, rank, weight_bytes[rank], cache_bytes[rank], spec.memory)
                for rank, device in enumerate(spec.devices)
            ),
            target=spec.target,
            compiler_flags=spec.compiler_flags,
            weights=weights,
            states={
                state.name: shape.layout.states[state.name]
                for state in self._outline.states
                if any(layer in spec.layers for layer in state.layers)
            },
            experts=spec.experts,
        )
        return stage, shape.footprint

    def _with_step(self, stage: Stage, footprint: Footprint, step_limits: Mapping[str, int]) -> Stage:
        """With the bytes of each device's activations and snapshots."""
        outline, limits = self._outline, {**self._limits, **step_limits}
        kinds = {
            (
                it.weight.tensor.shape,
                it.sharded.placement,
                name if it.weight.layer is None else outline.is_encoders(it.weight),
            ): it
            for name, it in stage.weights.items()
        }
        snapshots = step_limits.get("snapshots", 0)
        states = (footprint.states_under(limits, snapshots) if snapshots else footprint.states).total(
            stage.layers
        )
        devices = (
            replace(
                it,
                activation_bytes=activation_bytes(outline, kinds.values(), it.rank, limits),
                snapshot_bytes=states[it.rank] - it.cache_bytes,
            )
            for it in stage.devices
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
