"""What a decoder's `step` takes and gives. The host fills these with arrays, and a trace with tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Generic, NamedTuple, Self, TypeVar

T = TypeVar("T")

MOST_LISTED = 20  # of the likeliest tokens, which a step gives with their log-probabilities
MOST_CANDIDATES = 200  # the largest top-k that a module applies
NON_FINITE = -1  # in place of the next token, where the logits hold NaN or have no finite maximum
# With a prediction layer, `step` and `draft` also give their last hidden states, and `draft` takes such.
HIDDEN, PREVIOUS = "hidden", "previous_hidden"

Shape = tuple[int | str, ...]


class Rows(NamedTuple, Generic[T]):
    """Which of a step's tokens belong to which sequence, and where that sequence's past is.

    Row r owns the tokens from `offsets[r]` up to the next row's offset. The first `count[r]` of those are
    real, and stand at the positions from `start[r]` on. Only `prefill` leaves any others, as padding.
    """

    offsets: T
    start: T
    count: T  # type: ignore[assignment]
    table: T  # [batch, table]: each row's pages, in order


@dataclass(frozen=True)
class _Named(Generic[T]):
    @classmethod
    def among(cls, given: Mapping[str, T]) -> Self:
        return cls(**{it.name: given[it.name] for it in fields(cls) if it.name in given})

    def named(self) -> dict[str, T]:
        return {name: it for name, it in vars(self).items() if it is not None}


@dataclass(frozen=True)
class Batch(_Named[T]):
    """The tokens of one step, row after row, and where each row keeps its state."""

    tokens: T
    positions: T
    offsets: T
    start: T
    count: T
    page_table: T
    wanted: T  # the indices of the tokens after which a next token is wanted
    total: T | None = None  # for each token, the whole length of its sequence so far
    slots: T | None = None
    window_table: T | None = None
    source_count: T | None = None
    source_table: T | None = None
    image_features: T | None = None
    image_ends: T | None = None  # for each token, the position after its image; 0 for text
    places: T | None = None  # position ids in time, height and width

    def rows(self, *, windowed: bool = False) -> Rows[T]:
        table = self.window_table if windowed and self.window_table is not None else self.page_table
        return Rows(self.offsets, self.start, self.count, table)


@dataclass(frozen=True)
class Choices(_Named[T]):
    """How to choose the token that follows each wanted one."""

    temperature: T  # 0 is greedy
    top_p: T
    min_p: T
    top_k: T  # 0 is no limit
    seeds: T
    targets: T  # the token to score in place of choosing one, or -1
    listed: T  # how many of the likeliest tokens to give
    kept: T  # the indices, among the wanted, of those whose whole logits come back


@dataclass(frozen=True)
class Outputs(_Named[T]):
    """For each wanted token, the one that follows it. Log-probabilities are before any temperature."""

    next_tokens: T
    logprobs: T
    top_tokens: T
    top_logprobs: T
    logits: T  # of the kept ones only


# The inputs that every decoder may have, all int32, in the order of a function's arguments.
BATCH_SHAPES: Mapping[str, Shape] = {
    "tokens": ("step",),
    "positions": ("step",),
    "offsets": ("batch",),
    "start": ("batch",),
    "count": ("batch",),
    "total": ("step",),
    "slots": ("batch",),
    "page_table": ("batch", "table"),
    "window_table": ("batch", "table"),
    "wanted": ("outputs",),
}
CHOICE_TYPES: Mapping[str, tuple[str, Shape]] = {
    **dict.fromkeys(["temperature", "top_p", "min_p"], ("float32", ("outputs",))),
    "top_k": ("int32", ("outputs",)),
    "seeds": ("int32", ("outputs", 2)),
    **dict.fromkeys(["targets", "listed"], ("int32", ("outputs",))),
    "kept": ("int32", ("kept",)),
}
OUTPUT_TYPES: Mapping[str, tuple[str, Shape]] = {
    "next_tokens": ("int32", ("outputs",)),
    "logprobs": ("float32", ("outputs",)),
    "top_tokens": ("int32", ("outputs", MOST_LISTED)),
    "top_logprobs": ("float32", ("outputs", MOST_LISTED)),
}
