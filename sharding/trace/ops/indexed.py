"""Sparse attention: an indexer chooses keys, and attention reads only those.

A cache may hold one entry for each `group` of tokens. An entry lies in the page of its group's last token, so
pages are shared and copied as any others. Its shape is [pages, planes, kv_heads, entries in a page, width].
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sharding.ir.paging import PAGE_SIZE
from sharding.trace.ops.registry import like_first, operation, real_tokens

NO_KEY = -1
NO_WEIGHT = -1e30  # the logarithm of the weight of an attention that saw no key


def _entries(pages: Tensor, entries: Tensor, group: int) -> tuple[Any, ...]:
    last = (entries + 1) * group - 1
    return pages[last // PAGE_SIZE], slice(None), slice(None), last % PAGE_SIZE // group


def _ending(offsets: Tensor, start: Tensor, count: Tensor, group: int) -> Iterator[tuple[int, int, int]]:
    """For each group that ends in this step: its row, its index among the step's, and its entry."""
    for row, (offset, first, tokens) in enumerate(torch.stack([offsets, start, count], 1).tolist()):
        for number, entry in enumerate(range(first // group, (first + tokens) // group)):
            yield row, offset // group + row + number, entry


def _groups_like(x: Tensor, tail: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    count = x.shape[1] // others[-1] + tail.shape[0]
    groups = x.new_zeros((1, count, tail.shape[1] + 1, x.shape[2]))
    return groups, x.new_zeros((1, count), dtype=torch.int32), like_first(tail)


@operation(_groups_like)
def complete_groups(
    x: Tensor, tail: Tensor, offsets: Tensor, start: Tensor, count: Tensor, group: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The groups of x [1, step, width] that end in this step, their first positions, and the next tail.

    tail [batch, span - 1, width] is what came before each row. A group comes as the `span` tokens up to its
    end. Row r's are from index `offsets[r] // group + r` on, and the rest are zeros.
    """
    (groups, positions, _), kept = _groups_like(x, tail, group), tail.shape[1]
    joined = [torch.cat([tail[row], x[0, own]]) for row, own in enumerate(real_tokens(offsets, count))]
    for row, index, entry in _ending(offsets, start, count, group):
        last = (entry + 1) * group - 1 - start[row]
        groups[0, index], positions[0, index] = joined[row][last : last + kept + 1], entry * group
    return groups, positions, torch.stack([it[-kept:] for it in joined])


@operation(like_first)
def write_groups(
    cache: Tensor,
    entries: Tensor,
    offsets: Tensor,
    start: Tensor,
    count: Tensor,
    page_table: Tensor,
    group: int,
) -> Tensor:
    """The cache with an entry [1, groups, width] stored for each of `complete_groups`."""
    cache = cache.clone()
    for row, index, entry in _ending(offsets, start, count, group):
        cache[_entries(page_table[row], torch.tensor(entry), group)] = entries[0, index].to(cache.dtype)
    return cache


def _tokens(offsets: Tensor, start: Tensor, count: Tensor) -> Iterator[tuple[int, int, int]]:
    """The row, index and position of each real token."""
    for row, own in enumerate(real_tokens(offsets, count)):
        yield from ((row, index, int(start[row]) + index - own.start) for index in range(own.start, own.stop))


def _chosen_like(queries: Tensor, weights: Tensor | None, *others: Any) -> Tensor:
    choosers = queries.shape[3] if weights is None else 1
    return queries.new_full((1, queries.shape[1], choosers, others[-1]), NO_KEY, dtype=torch.int32)


@operation(_chosen_like)
def choose_keys(
    queries: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    offsets: Tensor,
    start: Tensor,
    count: Tensor,
    page_table: Tensor,
    group: int,
    block: int,
    recent: int,
    budget: int,
) -> Tensor:
    """For float32 queries [1, step, width, heads], the best complete entries: [1, step, choosers, budget].

    With weights [1, step, heads], an entry's score is the weighted sum of the heads' rectified products with
    it. Without, each head chooses for itself among blocks of entries, by their largest product, and always
    takes the `recent` last. The numbers rise, and `NO_KEY` fills the rest. Of equal scores the first wins.
    """
    chosen = _chosen_like(queries, weights, budget)
    for row, index, position in _tokens(offsets, start, count):
        held = cache[_entries(page_table[row], torch.arange((position + 1) // group), group)]
        scores = held[:, 0, 0].float() @ queries[0, index]
        if weights is None:
            scores = torch.stack([it.amax(0) for it in scores.split(block)])
            scores[max(0, len(scores) - recent) :] = torch.inf
        else:
            scores = scores.relu() @ weights[0, index, :, None]
        best = scores.T.argsort(dim=1, descending=True, stable=True)[:, :budget].sort().values
        chosen[0, index, :, : best.shape[1]] = best
    return chosen


def _attended_like(queries: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape = queries.shape[:-1]
    return queries.new_zeros((*shape, others[-1])), queries.new_full(
        (*shape, 1), NO_WEIGHT, dtype=torch.float32
    )


@operation(_attended_like)
def indexed_attention(
    queries: Tensor,
    cache: Tensor,
    offsets: Tensor,
    start: Tensor,
    count: Tensor,
    page_table: Tensor,
    kv_head_of: Tensor,
    most_heads: int,
    chosen: Tensor | None,
    group: int,
    scale: float,
    value_start: int,
    value_width: int,
) -> tuple[Tensor, Tensor]:
    """As `paged_attention`, over the entries in chosen [1, step, 1 or kv_heads, any], or all complete ones.

    It also gives the logarithm of the softmax's denominator, by which several attentions can be joined.
    `kv_head_of` does not fall, and names no KV head more than `most_heads` times.
    """
    result, log_weight = _attended_like(queries, value_width)
    for row, index, position in _tokens(offsets, start, count):
        for head, kv_head in enumerate(kv_head_of.tolist()):
            own = torch.arange((position + 1) // group)
            if chosen is not None:
                own = chosen[0, index, kv_head % chosen.shape[2]]
            held = cache[_entries(page_table[row], own[own != NO_KEY], group)][:, :, kv_head].float()
            if len(held):
                scores = held[:, 0, : queries.shape[-1]] @ queries[0, index, head].float() * scale
                result[0, index, head] = scores.softmax(0) @ held[:, -1].narrow(-1, value_start, value_width)
                log_weight[0, index, head] = scores.logsumexp(0)
    return result, log_weight
