# mypy: ignore-errors
# ruff: noqa: RET505
"""Finding a step's rows, a KV head's query heads, and the keys in their pages."""

import triton
import triton.language as tl

from sharding.compiler.kernels.triton_source.softmax import scores_and_values
from sharding.ir import paging

PAGE_SIZE = tl.constexpr(paging.PAGE_SIZE)


@triton.jit
def row_of(number, offsets, batch, per_token: tl.constexpr, tile: tl.constexpr, spare: tl.constexpr):
    """The last row r for which `offsets[r] * per_token // tile + spare * r` is at most `number`."""
    low, high = number * 0, batch + number * 0
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(offsets + middle) * per_token // tile + spare * middle <= number
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def extent_of(row, offsets, batch, step):
    """The index of a row's first token, and how many it owns with its padding."""
    offset = tl.load(offsets + row)
    return offset, tl.load(offsets + row + 1, row + 1 < batch, step) - offset


@triton.jit
def heads_of(number, kv_head_of, form: tl.constexpr):
    """A KV head, the first query head that reads it, and how many do."""
    if form.group == 0:
        return tl.load(kv_head_of + number), number, number * 0 + 1
    else:
        heads = tl.arange(0, form.padded_heads)
        read = tl.load(kv_head_of + heads, heads < form.heads, form.kv_heads)
        return number, tl.sum((read < number).to(tl.int32), 0), tl.sum((read == number).to(tl.int32), 0)


@triton.jit
def score_slots(queries, cache, pages, kv_head, slots, is_key, head: tl.constexpr, form: tl.constexpr):
    plane: tl.constexpr = form.kv_heads * form.slots * form.width
    keys = cache + pages.to(tl.int64) * (form.planes * plane) + (kv_head * form.slots + slots) * form.width
    return scores_and_values(queries, keys, keys + (form.planes - 1) * plane, is_key, head, form.has_float8)


# A cache that is split by tokens holds a run of every page's slots. See `held_slots.py`.


@triton.jit
def keys_before(position, first_slot, form: tl.constexpr):
    if first_slot is not None:
        within = tl.minimum(tl.maximum(position % PAGE_SIZE - tl.load(first_slot), 0), form.slots)
        return position // PAGE_SIZE * form.slots + within
    else:
        return position


@triton.jit
def position_of(key, first_slot, form: tl.constexpr):
    if first_slot is not None:
        return key // form.slots * PAGE_SIZE + tl.load(first_slot) + key % form.slots
    else:
        return key
