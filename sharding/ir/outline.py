"""What a front end says of a model, as plain data."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, cast

from sharding.config.types import Rule
from sharding.ir.encoder import Encoder
from sharding.ir.paging import PAGES, SLOTS, WINDOW_PAGES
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
class StateSplit:
    """Each rank keeps the share of one dimension that it has of a weight: its heads, or its channels."""

    dim: int  # of `State.shape`
    follow: str  # the weight's name
    features: int = 1  # how many of a projection's outputs fill one index, such as a head's width
    parts: tuple[int, ...] = ()  # the sizes of its sections, if it has several
    units: tuple[int, ...] = ()  # in each, the runs that are never cut


@dataclass(frozen=True)
class State:
    """What a layer keeps between calls. A device holds it as [pages, *shape] or [slots, *shape]."""

    name: str
    layers: tuple[int, ...]  # those that use it; each of their stages has its own
    kind: Literal["paged", "per_row"]  # a page for every PAGE_SIZE tokens of a row, or one slot for a row
    shape: tuple[int, ...]
    dtype: str | None = None  # by default, that of the activations
    split: StateSplit | None = None
    window: int = 0  # its layers see only so many of the last tokens
    pool: str = PAGES  # of a paged one
    budget: int = 0  # its attention reads only so many tokens, which an indexer chooses
    index_flops: float = 0  # if it is an indexer's: for a query and each token before it, on every rank
    index_scores: float = 0  # and the scores that this leaves

    @property
    def keeps_window(self) -> bool:
        return self.pool == WINDOW_PAGES

    @property
    def dimensions(self) -> tuple[int | str, ...]:
        return (SLOTS if self.kind == "per_row" else self.pool, *self.shape)


@dataclass(frozen=True)
class Outline:
    """A model as the planner sees it: layers, weights, state and default placements."""

    family: str  # the `model_type`, or "custom" for a user's own module
    layers: int
    weights: tuple[Weight, ...]
    unused: tuple[str, ...]  # checkpoint keys that the model never reads
    stored_twice: tuple[str, ...] = ()  # the names that share another's tensor although they are stored too
    kind: Literal["decoder", "forward"] = "forward"
    states: tuple[State, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # heads, kv_heads, head_dim, hidden, vocab, ...
    rules: tuple[Rule, ...] = ()  # the default placements
    expert_rules: tuple[Rule, ...] = ()  # laid over `rules` in a stage with `experts: true`
    encoder: Encoder | None = None
    head: str | None = None  # the weight that gives a decoder's logits
    chosen_experts: int = 1  # by each token
    # What `forward` holds at its peak: each value's bytes, to be multiplied by these limits.
    largest_values: tuple[tuple[float, tuple[str, ...]], ...] = ()
    max_context: int | None = None
    usual_context: int | None = None  # the limit if the config gives none, in place of the default
    minimums: Mapping[str, int] = field(default_factory=dict)  # of the dynamic sizes that cannot be 1
    refill_at: int | None = None  # a row that grows past this length is prefilled again
    input_defaults: Mapping[str, int] = field(default_factory=dict)  # what fills an input that is not given
    settings: Mapping[str, Any] = field(default_factory=dict)  # what its modules have compiled in, as JSON
    side_files: tuple[str, ...] = ()  # the JSON files beside config.json that shape it
    notes: tuple[str, ...] = ()  # what a user should know of it, such as a part that is left out
    identity: str | None = None  # equal only for equal graphs; None if they may depend on anything

    @property
    def parts(self) -> dict[str, range]:
        """The layers of each, by its name. The last is the one that gives the results."""
        if self.encoder is None:
            return {"model": range(self.layers)}
        return {
            self.encoder.name: range(self.encoder.layers),
            "decoder": range(self.encoder.layers, self.layers),
        }

    @cached_property
    def aliases(self) -> list[list[Weight]]:
        """All weights, with those together that are the same view. Two sections of one tensor are not."""
        by_view: dict[Hashable, list[Weight]] = {}
        for weight in self.weights:
            by_view.setdefault(replace(cast(Any, weight.tensor), name=""), []).append(weight)
        return list(by_view.values())

    def number_in_part(self, layer: int) -> int:
        """As a checkpoint's keys have it."""
        return next(part.index(layer) for part in self.parts.values() if layer in part)

    def is_encoders(self, weight: Weight) -> bool:
        return self.encoder is not None and weight.needed_at[-1] < self.encoder.layers

    @property
    def kept_window(self) -> int:
        return max((state.window for state in self.states if state.keeps_window), default=0)


@dataclass(frozen=True)
class Caching:
    """What a config asks of a decoder's paged state."""

    dtype: str | None = None
    keeps_windows: bool = False
