"""A plan: which device holds which shard of which weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from sharding.config.types import Config, Rule, StageSpec
from sharding.ir.outline import Outline, Weight
from sharding.ir.paging import PAGE_SIZE, is_by_tokens, pool_pages
from sharding.targets import Target
from sharding.theta import ShardedTensor
from sharding.theta.placement import Placement


@dataclass(frozen=True)
class PlacedWeight:
    """A weight with its shards on one stage."""

    weight: Weight
    placement: Placement  # `Replicated` in a stage of one device
    devices: tuple[int, ...]
    rule: Rule | None  # the rule that decided, if one matched
    obstacle: str | None = None  # why it is replicated although the rule splits it

    @cached_property
    def sharded(self) -> ShardedTensor:
        return self.weight.tensor.shard(self.placement, self.devices)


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
    holds_experts: bool = False  # it is one of the stage's expert devices, and `rank` counts among those
    replica: int = 0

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
    spec: StageSpec
    devices: tuple[Device, ...]  # by rank
    weights: Mapping[str, PlacedWeight]  # by `Weight.name`
    states: Mapping[str, Placement]  # by `State.name`; dimensions count as in `State.dimensions`
    expert_devices: "Stage | None" = None  # they hold its routed experts, which `weights` then lacks

    @property
    def layers(self) -> range:
        return self.spec.layers

    @property
    def target(self) -> Target:
        return self.spec.target

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return self.spec.compiler_flags

    @property
    def experts(self) -> bool:
        """Whether each rank holds whole experts."""
        return self.spec.experts

    @property
    def holds_experts(self) -> bool:
        """Whether these are the `expert_devices` of a stage."""
        return self.devices[0].holds_experts

    @property
    def splits_tokens(self) -> bool:
        """Whether some cache of it is split by tokens."""
        return any(map(is_by_tokens, self.states.values())) and self.spec.context

    @property
    def name(self) -> str:
        return f"stage {self.index}" + " experts" * self.holds_experts

    @property
    def groups(self) -> tuple["Stage", ...]:
        return (self, self.expert_devices) if self.expert_devices else (self,)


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
    def groups(self) -> tuple[Stage, ...]:
        """The stages, each followed by its expert devices."""
        return tuple(group for stage in self.stages for group in stage.groups)

    def group_of(self, device: Device) -> Stage:
        return self.stages[device.stage].groups[device.holds_experts]

    @property
    def devices(self) -> tuple[Device, ...]:
        """Those of one replica, by id."""
        return tuple(sorted((device for it in self.groups for device in it.devices), key=lambda it: it.id))

    @property
    def all_devices(self) -> tuple[Device, ...]:
        """Each replica's ids go on after the highest of the one before."""
        devices = self.devices
        return tuple(
            replace(it, id=it.id + replica * (devices[-1].id + 1), replica=replica)
            for replica in range(self.config.replicas)
            for it in devices
        )
