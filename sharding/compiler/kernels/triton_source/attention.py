# mypy: ignore-errors
# ruff: noqa: SIM102
"""Attention over pages. The query heads that share a KV head lie in one tile, so they read its keys once."""

import triton
import triton.language as tl

from sharding.compiler.kernels.triton_source.paged_cache import (
    extent_of,
    heads_of,
    keys_before,
    position_of,
    row_of,
    score_slots,
)
from sharding.compiler.kernels.triton_source.softmax import LOWEST, read_queries, take_keys, write_values


@triton.jit
def attend(
    queries,
    cache,
    kv_head_of,
    offsets,
    starts,
    counts,
    table,
    first_slot,
    sinks,
    key_bias,
    distance_bias,
    last_seen,
    result,
    notes,
    step,
    batch,
    table_width,
    bias_width,
    longest,
    form: tl.constexpr,
):
    """The grid goes over tiles, KV heads and parts of the keys. A tile's rows are pairs of token and head.

    With several parts each leaves its `notes` for `join_parts`. `longest` bounds the short rows' tokens.
    """
    group: tl.constexpr = form.cache.group if form.cache.group > 0 else 1
    height: tl.constexpr = form.head.queries
    if form.takes_short_rows:
        tiles = tl.cdiv(longest * group, height)
        row = tl.program_id(0) // tiles
        offset, length = extent_of(row, offsets, batch, step)
        first_pair = tl.program_id(0) % tiles * height
    else:
        number = tl.num_programs(0) - 1 - tl.program_id(0)  # the tiles with the most keys start first
        row = row_of(number, offsets, batch, group, height, 1)
        offset, length = extent_of(row, offsets, batch, step)
        first_pair = (number - offset * group // height - row) * height
    if ((length <= form.few_tokens) != form.takes_short_rows) | (first_pair >= length * group):
        return
    start, count = tl.load(starts + row), tl.load(counts + row)
    kv_head, first_head, head_count = heads_of(tl.program_id(1), kv_head_of, form.cache)
    pairs = first_pair + tl.arange(0, height)
    tokens, heads = pairs // group, first_head + pairs % group
    is_owned = (tokens < length) & (pairs % group < head_count)
    is_real = is_owned & (tokens < count)
    places = (offset + tokens).to(tl.int64) * form.cache.heads + heads
    asked = read_queries(queries + places * form.head.query_width, is_real, form.head)

    final_token = tl.maximum(count - 1, 0)  # which stands for the padding
    lowest, highest = _seen_by(tl.minimum(tokens, final_token), start, row, offset, last_seen, form)
    oldest, _ = _seen_by(tl.minimum(first_pair // group, final_token), start, row, offset, last_seen, form)
    last_token = tl.minimum((first_pair + height - 1) // group, final_token)
    _, newest = _seen_by(last_token, start, row, offset, last_seen, form)
    first_key, end = (
        keys_before(oldest, first_slot, form.cache),
        keys_before(newest + 1, first_slot, form.cache),
    )
    first_block = first_key // form.head.keys
    blocks = tl.where(first_pair // group < count, tl.cdiv(end, form.head.keys) - first_block, 0)
    part = tl.program_id(2)
    parts = tl.num_programs(2) if form.takes_short_rows else 1

    maximum, total = tl.full((height,), LOWEST, tl.float32), tl.zeros((height,), tl.float32)
    if sinks is not None:
        maximum = tl.where(part == 0, tl.load(sinks + heads, is_real, 0).to(tl.float32), maximum)
        total = tl.where(part == 0, total + 1, total)
    mixed = tl.zeros((height, form.head.values.padded), tl.float32)
    for block in range(first_block + part * blocks // parts, first_block + (part + 1) * blocks // parts):
        keys = block * form.head.keys + tl.arange(0, form.head.keys)
        is_key, positions = (
            (keys >= first_key) & (keys < end),
            position_of(keys, first_slot, form.cache)[None, :],
        )
        pages = tl.load(table + row * table_width + keys // form.cache.slots, is_key, 0)
        slots = keys % form.cache.slots
        scores, values = score_slots(asked, cache, pages, kv_head, slots, is_key, form.head, form.cache)
        if form.soft_cap != 0:
            scores = _tanh(scores * (1 / form.soft_cap)) * form.soft_cap
        is_needed = is_real[:, None] & is_key[None, :]
        if key_bias is not None:
            biases = key_bias + heads[:, None] * bias_width + positions
            scores += tl.load(biases, is_needed, 0).to(tl.float32)
        if distance_bias is not None:
            distances = tl.minimum(tl.maximum(positions - (start + tokens)[:, None], -form.reach), form.reach)
            biases = distance_bias + heads[:, None] * (2 * form.reach + 1) + form.reach + distances
            scores += tl.load(biases, is_needed, 0).to(tl.float32)
        is_seen = positions <= highest[:, None]
        if form.window != 0 or form.chunk != 0:
            is_seen &= positions >= lowest[:, None]
        maximum, total, mixed = take_keys(tl.where(is_seen, scores, LOWEST), values, maximum, total, mixed)

    if form.takes_short_rows:
        if parts > 1:
            pair = (row * longest + tokens) * form.cache.heads + heads
            noted = notes + (pair * parts + part) * form.note_width
            write_values(noted, is_real, mixed, form.head.values)
            tl.store(noted + form.head.values.width, maximum, is_real)
            tl.store(noted + form.head.values.width + 1, total, is_real)
            return
    total, written = (
        tl.maximum(total, 1),
        result + places * form.result_width,
    )  # it is 0 where no key was seen
    write_values(
        written, is_owned, tl.where(is_real[:, None], mixed * (1 / total)[:, None], 0), form.head.values
    )
    if first_slot is not None:
        tl.store(written + form.head.values.width, maximum + tl.log(total), is_owned)


@triton.jit
def _seen_by(token, start, row, offset, last_seen, form: tl.constexpr):
    """The first and the last position that a token of the row sees."""
    position = start + token
    lowest, highest = position * 0, position
    if last_seen is not None:
        highest = tl.load(last_seen + (offset + token if form.is_last_seen_by_token else row + token * 0))
    if form.window != 0:
        lowest = tl.maximum(lowest, position + 1 - form.window)
    if form.chunk != 0:
        first = position // form.chunk * form.chunk
        lowest, highest = tl.maximum(lowest, first), tl.minimum(highest, first + form.chunk - 1)
    return lowest, highest


@triton.jit
def _tanh(x):
    """Near zero the quotient would lose its digits, so there it is the start of the series."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.01, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def join_parts(notes, offsets, counts, result, step, batch, longest, parts, form: tl.constexpr):
    """The grid goes over the short rows' tokens, the heads, and pieces of the values' width."""
    row, token, head = tl.program_id(0) // longest, tl.program_id(0) % longest, tl.program_id(1)
    offset, length = extent_of(row, offsets, batch, step)
    if (length > form.few_tokens) | (token >= length):
        return
    is_real = token < tl.load(counts + row)
    each, columns = (
        tl.arange(0, form.most_parts),
        tl.program_id(2) * form.columns + tl.arange(0, form.columns),
    )
    is_part, is_column = (each < parts) & is_real, columns < form.value_width
    noted = notes + ((tl.program_id(0) * form.heads + head) * parts + each) * form.note_width
    maxima = tl.load(noted + form.value_width, is_part, LOWEST)
    totals = tl.load(noted + form.value_width + 1, is_part, 0)
    mixed = tl.load(noted[:, None] + columns[None, :], is_part[:, None] & is_column[None, :], 0)
    maximum = tl.max(maxima, 0)
    rescale = tl.exp(maxima - maximum)
    total = tl.maximum(tl.sum(totals * rescale, 0), 1)  # it is 0 where no key was seen
    written = result + ((offset + token).to(tl.int64) * form.heads + head) * form.result_width
    tl.store(written + columns, tl.sum(mixed * rescale[:, None], 0) / total, is_column)
    if form.result_width > form.value_width:
        tl.store(written + form.value_width, maximum + tl.log(total), tl.program_id(2) == 0)
