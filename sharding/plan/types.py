"""A plan: which device holds which shard of which weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sharding.config.types import Config, Rule, StageSpec
from sharding.ir.outline import Outline, Weight
from sharding.ir.paging import PAGE_SIZE, pool_pages
from sharding.targets import Target
from sharding.theta import ShardedTensor
from sharding.theta.placement import Placement


@dataclass(frozen=True)
class PlacedWeight:
    """A weight with its shards on one stage."""

    weight: Weight
    sharded: ShardedTensor  # `Replicated` in a stage of one device
    rule: Rule | None  # the rule that decided, if one matched
    obstacle: str | None = None  # why it is replicated although the rule splits it


@dataclass(frozen=True)
class Device:
    """One rank of a stage, and the bytes that it holds."""

    id: int
    stage: int
    rank: int
    weight_bytes: int
    cache_bytes: int
    memory: int | None  # its budget
    activation_bytes: int = 0
    snapshot_bytes: int = 0  # of the state that prefix caching keeps beside the cache

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes

    @property
    def peak_bytes(self) -> int:
        return self.total_bytes + self.activation_bytes + self.snapshot_bytes


@dataclass(frozen=True)
class Stage:
    """A run of layers, its devices, and where each weight and state lies on them."""

    index: int
    layers: range
    devices: tuple[Device, ...]  # by rank
    target: Target
    compiler_flags: tuple[str, ...]
    weights: Mapping[str, PlacedWeight]  # by `Weight.name`
    states: Mapping[str, Placement]  # by `State.name`; dimensions count as in `State.dimensions`
    experts: bool = False  # each rank holds whole experts

    @property
    def spec(self) -> StageSpec:
        ids = tuple(device.id for device in self.devices)
        return StageSpec(
            self.layers, ids, self.target, self.devices[0].memory, self.experts, self.compiler_flags
        )


@dataclass(frozen=True)
class Plan:
    """The stages of a config, with every placement decided."""

    config: Config
    outline: Outline
    limits: Mapping[str, int]  # with the defaults filled in
    stages: tuple[Stage, ...]
    warnings: tuple[str, ...] = ()
    step_limits: Mapping[str, int] = field(
        default_factory=dict
    )  # a lock has only those that the config gives

    @property
    def all_limits(self) -> dict[str, int]:
        return {**self.limits, **self.step_limits}

    @property
    def config_limits(self) -> dict[str, int]:
        """Those that a config could spell out."""
        derived = {name for name, limit in self.step_limits.items() if name == "outputs" or not limit}
        return {name: limit for name, limit in self.all_limits.items() if name not in derived}

    @property
    def cache_tokens(self) -> int:
        """The pool, in whole pages."""
        return pool_pages(self.limits) * PAGE_SIZE if self.outline.kind == "decoder" else 0

    @property
    def devices(self) -> tuple[Device, ...]:
        """Every stage's devices, by id."""
        return tuple(
            sorted((device for stage in self.stages for device in stage.devices), key=lambda d: d.id)
        )
