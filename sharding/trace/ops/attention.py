"""Attention over `paged` state, shaped [pages, planes, kv_heads, PAGE_SIZE, width], or over whole tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sharding.ir.paging import PAGE_SIZE
from sharding.trace.ops.registry import like_first, operation, real_tokens

FLAT_ENDS = 32  # a kernel reads so many biases at once


@operation(like_first)
def write_cache(
    cache: Tensor,
    keys: Tensor,
    values: Tensor | None,
    offsets: Tensor,
    start: Tensor,
    count: Tensor,
    page_table: Tensor,
) -> Tensor:
    """The cache with each row's real tokens stored at their positions.

    keys and values, each [1, step, kv_heads, width], fill a plane each. The other arguments are `Rows`.
    """
    cache = cache.clone()
    for row, own in enumerate(real_tokens(offsets, count)):
        positions = start[row] + torch.arange(own.stop - own.start)
        pages, slots = page_table[row, positions // PAGE_SIZE], positions % PAGE_SIZE
        for plane, written in enumerate([keys] if values is None else [keys, values]):
            cache[pages, plane, :, slots] = written[0, own]
    return cache


def _attended_like(queries: Tensor, cache: Tensor, *others: Any) -> Tensor:
    value_width = others[-5]
    return queries.new_empty((*queries.shape[:-1], value_width))


@operation(_attended_like)
def paged_attention(
    queries: Tensor,
    cache: Tensor,
    offsets: Tensor,
    start: Tensor,
    count: Tensor,
    page_table: Tensor,
    kv_head_of: Tensor,
    scale: float,
    window: int,
    chunk: int,
    soft_cap: float,
    value_start: int,
    value_width: int,
    sinks: Tensor | None,
    key_bias: Tensor | None,
    distance_bias: Tensor | None,
    last_seen: Tensor | None,
) -> Tensor:
    """Attention of queries [1, step, heads, key width] over a cache that already holds them.

    Query head h reads the cache's head `kv_head_of[h]`. Keys are the first columns of the first plane, and
    values those from `value_start` on of the last. A query sees the last `window` tokens, within its own
    `chunk` of positions; 0 is no limit, and no `soft_cap`. `sinks` [heads] is the score of one more key,
    whose value is 0. `key_bias` [heads, positions] is added to the scores. Results for padding are zero.

    So is `distance_bias` [heads, 2 * reach + 1], at the key's position minus the query's, from its middle.
    Its ends go on for ever, and `FLAT_ENDS` entries at each must be equal. A query sees keys up to its
    own position, or up to `last_seen`. That is [batch], or [1, step] and never falls along a row.
    """
    result = queries.new_zeros((*queries.shape[:-1], value_width))
    for row, span in enumerate(real_tokens(offsets, count)):
        if not (tokens := span.stop - span.start):
            continue
        last = own = start[row] + torch.arange(tokens)[:, None]
        if last_seen is not None:
            last = last_seen[row] if last_seen.dim() == 1 else last_seen[0, span, None]
        seen = torch.arange(int(last.max()) + 1)
        held = cache[page_table[row, seen // PAGE_SIZE], :, :, seen % PAGE_SIZE][:, :, kv_head_of].float()
        keys, values = held[:, 0, :, : queries.shape[-1]], held[:, -1].narrow(-1, value_start, value_width)
        scores = torch.einsum("qhd,khd->hqk", queries[0, span].float(), keys) * scale
        if soft_cap:
            scores = torch.tanh(scores / soft_cap) * soft_cap
        if key_bias is not None:
            scores = scores + key_bias[:, None, : len(seen)]
        if distance_bias is not None:
            reach = distance_bias.shape[1] // 2
            scores = scores + distance_bias[:, (seen - own).clamp(-reach, reach) + reach]
        hidden = (seen > last) | (own - seen >= (window or torch.inf))
        if chunk:
            hidden |= own // chunk != seen // chunk
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, tokens, 1)], -1)
        result[0, span] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(seen)], values)
    return result


@operation(lambda queries, keys, values, *_: queries.new_empty((*queries.shape[:-1], values.shape[-1])))
def whole_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """torch's own attention, of tensors [batch, heads, length, width], with a mask of four dimensions."""
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    result = functional.scaled_dot_product_attention(
        queries.float(), keys.float(), values.float(), mask, scale=scale
    )
    return result.to(queries.dtype)
