"""What planning needs to know of a model, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sharding.config.types import Rule
from sharding.theta import Lazy


@dataclass(frozen=True)
class Weight:
    """One entry of the module's state dict, bound to the checkpoint."""

    name: str  # in the module; the family's rules match this
    tensor: Lazy
    keys: tuple[str, ...]  # in the checkpoint: one, or one per expert; the user's rules match these too
    needed_at: tuple[int, ...]  # the stages of these layers hold it: 0 for an embedding, the last for a head
    layer: int | None = None  # the layer that it is part of
    stacked: bool = False  # `tensor` has a leading dimension, over `keys`, that the stored tensors lack


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values, shaped [pages, 2, heads, PAGE_SIZE, head_dim]."""

    name: str
    layer: int
    heads: int
    head_dim: int
    follow: str  # the name of the weight whose split tells which query heads a rank has


@dataclass(frozen=True)
class Outline:
    family: str  # the `model_type`, or "custom" for a user's own module
    layers: int
    weights: tuple[Weight, ...]
    unused: tuple[str, ...]  # checkpoint keys that the model never reads
    caches: tuple[Cache, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # heads, kv_heads, head_dim, hidden, vocab, ...
    rules: tuple[Rule, ...] = ()  # the family's defaults
    expert_rules: tuple[Rule, ...] = ()  # laid over `rules` in a stage with `experts: true`
    max_context: int | None = None
