"""From a config and a model's outline to a plan."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sharding.config.stage_checks import check_depth
from sharding.config.types import DEFAULT_LIMITS, Config, StageSpec
from sharding.errors import InputError
from sharding.ir.outline import Outline
from sharding.plan.coverage import check_coverage
from sharding.plan.cuts import Loads, cut_layers
from sharding.plan.footprint import Footprint
from sharding.plan.layout import Layout, lay_out
from sharding.plan.matching import generalise, match_overrides
from sharding.plan.splits import Splits
from sharding.plan.types import Device, PlacedWeight, Plan, Stage
from sharding.plan.widths import check_width
from sharding.theta.placement import Placement, Split

_BIG_BYTES, _BIG_SHARE = 2**20, 0.05


def make_plan(config: Config, outline: Outline) -> Plan:
    planner = Planner(config, outline)
    if config.stages:
        check_depth(config.stages, outline.layers)
    return planner.plan(config.stages or planner.parallel_stages())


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

    def plan(self, specs: Sequence[StageSpec], pinned: Sequence[Mapping[str, Placement]] = ()) -> Plan:
        """`pinned` gives, for each stage, placements that stand in for the rules'."""
        for spec in specs:
            check_width(self._outline, len(spec.devices), spec.experts, spec.devices_at, spec.experts_at)
        stages = tuple(
            self._stage(index, spec, pinned[index] if pinned else {}) for index, spec in enumerate(specs)
        )
        plan = Plan(
            self._config,
            self._outline,
            self._limits,
            stages,
            (*self._outline.notes, *_warnings(stages), *_big_copies(stages)),
        )
        check_coverage(plan)
        return plan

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

    def _stage(self, index: int, spec: StageSpec, pinned: Mapping[str, Placement]) -> Stage:
        width = len(spec.devices)
        shape = self._new_shape(width, spec.experts, pinned) if pinned else self._shape(width, spec.experts)
        weight_bytes = shape.footprint.weights.total(spec.layers)
        cache_bytes = shape.footprint.states.total(spec.layers)
        return Stage(
            index=index,
            layers=spec.layers,
            devices=tuple(
                Device(device, index, rank, weight_bytes[rank], cache_bytes[rank], spec.memory)
                for rank, device in enumerate(spec.devices)
            ),
            target=spec.target,
            compiler_flags=spec.compiler_flags,
            weights={
                weight.name: PlacedWeight(
                    weight,
                    weight.tensor.shard(shape.layout.weights[weight.name], spec.devices),
                    shape.splits.rule(weight),
                    shape.layout.obstacles.get(weight.name),
                )
                for weight in self._outline.weights
                if any(layer in spec.layers for layer in weight.needed_at)
            },
            states={
                state.name: shape.layout.states[state.name]
                for state in self._outline.states
                if any(layer in spec.layers for layer in state.layers)
            },
            experts=spec.experts,
        )


def _limits(config: Config, outline: Outline) -> dict[str, int]:
    limits = DEFAULT_LIMITS | {"context": outline.usual_context or DEFAULT_LIMITS["context"]} | config.limits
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


def _warnings(stages: Sequence[Stage]) -> Iterator[str]:
    uncut: dict[str, dict[str, None]] = defaultdict(dict)  # the kinds of weight behind each obstacle
    for stage in stages:
        for placed in stage.weights.values():
            if placed.obstacle:
                uncut[placed.obstacle][generalise(placed.weight.keys[0])] = None
    for obstacle, kinds in uncut.items():
        yield f"replicating {', '.join(f'`{kind}`' for kind in kinds)}: {obstacle}"
    for stage in stages:
        splits = any(isinstance(placed.sharded.placement, Split) for placed in stage.weights.values())
        if len(stage.devices) > 1 and not splits:
            yield (
                f"no weight of stage {stage.index} is split, so its {len(stage.devices)} devices all hold "
                "and do the same; `rules` say what to split"
            )


def _big_copies(stages: Sequence[Stage]) -> Iterator[str]:
    """The weights that no rule splits, in a model whose others are split."""
    big: dict[str, None] = {}
    for stage in stages:
        sizes: Counter[str] = Counter()
        for placed in stage.weights.values():
            if placed.rule is None:
                sizes[generalise(placed.weight.keys[0])] += placed.weight.tensor.nbytes
        if any(isinstance(placed.sharded.placement, Split) for placed in stage.weights.values()):
            least = max(_BIG_BYTES, _BIG_SHARE * stage.devices[0].weight_bytes)
            big |= dict.fromkeys(kind for kind, size in sizes.items() if size >= least)
    if big:
        yield (
            f"replicating {', '.join(f'`{kind}`' for kind in big)}: no rule splits it, "
            f"and it is over {_BIG_SHARE:.0%} of a device's weights"
        )
