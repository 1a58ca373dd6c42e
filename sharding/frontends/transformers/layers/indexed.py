"""Indexers, and caches that compress groups of tokens, behind the functions that transformers' models share.

An indexer's own code runs as it is, up to its scores. Those are only described, as a mask is, until the
selection turns the description into `choose_keys`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional

from sharding.frontends.transformers.layers.attention import Mask
from sharding.frontends.transformers.layers.step import current_step, state_for, unsupported
from sharding.ir.paging import PAGE_SIZE
from sharding.trace.declared_state import Need
from sharding.trace.ops import (
    choose_keys,
    complete_groups,
    read_slots,
    write_cache,
    write_groups,
    write_slots,
)
from sharding.trace.ops.indexed import NO_KEY


def _unknown(what: object) -> NoReturn:
    raise unsupported(f"its sparse attention's indexer scores keys with `{what}`, which is not implemented")


@dataclass(frozen=True)
class Entries:
    """What a step adds to a cache with an entry for each `group` of tokens. It stands for that cache."""

    new: Tensor  # [1, tokens or groups, width]
    group: int = 1

    def stored(self, label: str, **costs: Any) -> Tensor:
        step, shape = current_step.get(), (1, 1, -(-PAGE_SIZE // self.group), self.new.shape[-1])
        # An indexer's choice is a step function of its keys, so they are never rounded to float8.
        dtype = None if "index_flops" in costs else step.cache_dtype
        cache, new = state_for(Need(label, "paged", shape, dtype, **costs)), self.new.to(step.dtype)
        if self.group == 1:
            return write_cache(cache, new[:, :, None], None, *step.batch.rows())
        return write_groups(cache, new, *step.batch.rows(), self.group)

    def choose(
        self, queries: Tensor, weights: Tensor | None, budget: int, block: int = 1, recent: int = 0
    ) -> Tensor:
        """`choose_keys`, for queries [1, step, heads, width]."""
        heads, width = queries.shape[2:]
        scores = (heads if weights is None else 1) / (self.group * block)
        cache = self.stored("index", index_flops=2 * heads * width / self.group, index_scores=scores)
        asked, rows = queries.float().transpose(2, 3), current_step.get().batch.rows()
        return choose_keys(asked, weights, cache, *rows, self.group, block, recent, budget)

    def _same(self, *_: object) -> Self:
        return self

    transpose = float = unsqueeze = _same

    @classmethod
    def __torch_function__(cls, function: Any, _: object, arguments: Any = (), named: Any = None) -> "Scores":
        return Scores(*arguments) if function is torch.matmul else _unknown(function.__name__)


@dataclass(frozen=True)
class Scores:
    """The products of queries [1, step, heads, width] with all keys, and what has been done to them since."""

    queries: Tensor
    keys: Entries
    is_rectified: bool = False
    weights: Tensor | None = None
    is_summed: bool = False  # over the heads

    def relu(self, **_: object) -> Self:
        return (
            _unknown("relu")
            if self.is_summed or self.weights is not None
            else replace(self, is_rectified=True)
        )

    def __mul__(self, factor: Tensor | float) -> Self:
        if not isinstance(factor, Tensor):
            return self if factor > 0 else _unknown("a negative factor")  # it changes no order
        if self.is_summed or self.weights is not None or factor.shape != (*self.queries.shape[:3], 1):
            _unknown("mul")
        return replace(self, weights=factor[..., 0].float())

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / divisor)

    def sum(self, dim: int) -> Self:
        return _unknown("sum") if self.is_summed or dim not in (2, -2) else replace(self, is_summed=True)

    def squeeze(self, _: int) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unknown(name)

    @classmethod
    def __torch_function__(cls, function: Any, _: object, arguments: Any = (), named: Any = None) -> "Scores":
        scores: Scores = next(it for it in arguments if isinstance(it, Scores))
        if function in (functional.relu, torch.relu):
            return scores.relu()
        if function is torch.matmul and scores is arguments[1]:
            weights: Tensor = arguments[0].mT
            weighted: Scores = scores * weights
            return weighted.sum(2)
        _unknown(function.__name__)

    def best(self, budget: int) -> Tensor:
        """[1, step, budget]: the numbers of the best entries."""
        if not (self.is_rectified and self.is_summed):
            _unknown("another formula than a weighted sum of rectified products")
        weights = torch.ones_like(self.queries[..., 0]).float() if self.weights is None else self.weights
        return self.keys.choose(self.queries, weights, budget)[:, :, 0]


class _Cache:
    """What an indexer asks of transformers' cache."""

    def get_compression_tail(self, *_: object, **__: object) -> None:
        return None

    def update_compressed_states(
        self, states: Tensor, *_: object, group_size: int = 1, **__: object
    ) -> Entries:
        return Entries(states, group_size)


class KeepsIndex:
    """An indexer is given a cache, although the rest of the model runs without."""

    @staticmethod
    def fits(module: Any) -> bool:
        return (
            type(module).__name__.endswith("Indexer")
            and "cache" in inspect.signature(module.forward).parameters
        )

    def forward(self, *arguments: Any, **named: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        bound = inspect.signature(forward).bind(*arguments, **named)
        bound.arguments["cache"] = _Cache()
        return forward(*bound.args, **bound.kwargs)


def groups_of(states: Tensor, size: int, overlap: int = 0) -> tuple[Tensor, Tensor]:
    """The groups that end in this step, each after `overlap` earlier ones, and their first positions."""
    step, span = current_step.get(), (1 + overlap) * size
    if span == 1:
        return states[:, :, None], step.positions()
    if size == 1:
        raise unsupported("it compresses overlapping groups of one token, which is not implemented")
    batch, need = step.batch, Need("unfinished_group", "per_row", (span - 1, states.shape[-1]))
    assert batch.slots is not None
    state, tail = read_slots(state_for(need), batch.slots, batch.start)
    groups, positions, after = complete_groups(states.to(step.dtype), tail, *batch.rows()[:3], size)
    write_slots(state, batch.slots, after)
    return groups.to(states.dtype), positions.long()


def tokens_of(chosen: Tensor, size: int) -> Tensor:
    """The positions in the chosen groups [1, step, ..., budget], without any after the query's own."""
    tokens = (chosen[..., None] * size + torch.arange(size, dtype=torch.int32)).flatten(-2)
    return up_to_the_query(tokens)


def up_to_the_query(tokens: Tensor) -> Tensor:
    own = current_step.get().batch.positions.view(1, -1, *[1] * (tokens.dim() - 2))
    return torch.where((tokens >= 0) & (tokens <= own), tokens, NO_KEY)


def _select_groups(
    scores: Scores,
    attention_mask: object,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **_: object,
) -> Tensor:
    tokens = tokens_of(scores.best(budget // group_size), group_size)
    if not include_tail or group_size == 1:
        return tokens
    first = (current_step.get().batch.positions[None, :, None] + 1) // group_size * group_size
    return torch.cat([tokens, up_to_the_query(first + torch.arange(group_size - 1, dtype=torch.int32))], -1)


def _prepare_groups(
    states: Tensor, attention_mask: object, group_size: int, **_: object
) -> tuple[Tensor, None]:
    return groups_of(states, group_size)[0], None


STAND_INS: Mapping[str, Callable[..., Any]] = {
    "create_compression_mask": lambda *_, **__: Mask(),
    "build_attention_mask_from_topk": lambda *_, **__: Mask(),
    "prepare_indexer_keys": lambda keys, *_, **__: keys,
    "prepare_compression_groups": _prepare_groups,
    "select_indexer_tokens": lambda scores, attention_mask, budget, **_: scores.best(budget),
    "select_compression_indices": _select_groups,
}
