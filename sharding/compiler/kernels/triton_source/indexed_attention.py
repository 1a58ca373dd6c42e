# mypy: ignore-errors
"""Attention over chosen keys. A tile's rows are the heads of one token that share those keys."""

import triton
import triton.language as tl

from sharding.compiler.kernels.triton_source.paged_cache import (
    PAGE_SIZE,
    heads_of,
    keys_before,
    position_of,
    row_of,
    score_slots,
)
from sharding.compiler.kernels.triton_source.softmax import LOWEST, read_queries, take_keys, write_values


@triton.jit
def attend_to_chosen(
    queries,
    cache,
    kv_head_of,
    offsets,
    starts,
    counts,
    table,
    first_slot,
    chosen,
    result,
    log_weights,
    batch,
    table_width,
    chosen_width,
    form: tl.constexpr,
):
    """The grid goes over the step's tokens with their tiles of heads, and over the KV heads."""
    height: tl.constexpr = form.head.queries
    index = tl.program_id(0) // form.head_tiles
    row = row_of(index, offsets, batch, 1, 1, 0)
    token, start, count = index - tl.load(offsets + row), tl.load(starts + row), tl.load(counts + row)
    kv_head, first_head, head_count = heads_of(tl.program_id(1), kv_head_of, form.cache)
    own = tl.program_id(0) % form.head_tiles * height + tl.arange(0, height)
    is_head, places = own < head_count, index.to(tl.int64) * form.cache.heads + first_head + own
    asked = read_queries(queries + places * form.head.query_width, is_head, form.head)
    if chosen is not None:
        listed = (
            chosen + (index.to(tl.int64) * form.chosen_heads + kv_head % form.chosen_heads) * chosen_width
        )
        end = tl.where(token < count, chosen_width, 0)
    else:
        complete = (start + token + 1) // form.tokens_per_entry
        end = tl.where(token < count, keys_before(complete, first_slot, form.cache), 0)

    maximum, total = tl.full((height,), LOWEST, tl.float32), tl.full((height,), 1, tl.float32)
    mixed = tl.zeros((height, form.head.values.padded), tl.float32)
    for first in range(0, end, form.head.keys):
        at = first + tl.arange(0, form.head.keys)
        if chosen is not None:
            entries = tl.load(listed + at, at < end, -1)
        else:
            entries = tl.where(at < end, position_of(at, first_slot, form.cache), -1)
        is_key = entries >= 0
        # An entry lies where the last of its tokens does.
        last = tl.minimum((entries + 1) * form.tokens_per_entry - 1, start + count - 1)
        slots = last % PAGE_SIZE // form.tokens_per_entry
        if first_slot is not None:
            slots -= tl.load(first_slot)
            is_key &= (slots >= 0) & (slots < form.cache.slots)
        pages = tl.load(table + row * table_width + last // PAGE_SIZE, is_key, 0)
        scores, values = score_slots(asked, cache, pages, kv_head, slots, is_key, form.head, form.cache)
        maximum, total, mixed = take_keys(
            tl.where(is_key[None, :], scores, LOWEST), values, maximum, total, mixed
        )
    write_values(result + places * form.head.values.width, is_head, mixed / total[:, None], form.head.values)
    tl.store(log_weights + places, maximum + tl.log(total), is_head)
