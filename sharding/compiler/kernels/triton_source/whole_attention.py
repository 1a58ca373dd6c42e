# mypy: ignore-errors
"""Attention over whole tensors, as in an encoder."""

import triton
import triton.language as tl

from sharding.compiler.kernels.triton_source.softmax import (
    read_queries,
    scores_and_values,
    take_keys,
    write_values,
)


@triton.jit
def attend_to_all(
    queries, keys, values, mask, result, heads, length, key_count, mask_strides, form: tl.constexpr
):
    """The grid goes over the batch, the heads and the tiles of queries, all in one dimension."""
    head: tl.constexpr = form.head
    tiles = tl.cdiv(length, head.queries)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    own = tl.program_id(0) % tiles * head.queries + tl.arange(0, head.queries)
    is_query, places = own < length, matrix * length + own
    asked = read_queries(queries + places * head.query_width, is_query, head)
    # With these, a query that sees nothing gets zeros.
    maximum = tl.full((head.queries,), -3.4028234663852886e38, tl.float32)
    total = tl.full((head.queries,), 1e-30, tl.float32)
    mixed = tl.zeros((head.queries, head.values.padded), tl.float32)
    for first in range(0, key_count, head.keys):
        at = first + tl.arange(0, head.keys)
        is_key, held = at < key_count, matrix * key_count + at
        key_rows, value_rows = keys + held * head.query_width, values + held * head.values.width
        scores, tile = scores_and_values(asked, key_rows, value_rows, is_key, head, False)
        if mask is not None:
            plane = mask + matrix // heads * mask_strides[0] + matrix % heads * mask_strides[1]
            if form.is_mask_by_query:
                offsets = own.to(tl.int64)[:, None] * mask_strides[2] + at[None, :] * mask_strides[3]
                masked = tl.load(plane + offsets, is_query[:, None] & is_key[None, :], 0)
            else:
                masked = tl.load(plane + at * mask_strides[3], is_key, 0)[None, :]
            if form.is_mask_added:
                scores += masked.to(tl.float32)
            else:
                scores = tl.where((masked & 1) != 0, scores, float("-inf"))
        scores = tl.where(is_key[None, :], scores, float("-inf"))
        maximum, total, mixed = take_keys(scores, tile, maximum, total, mixed)
    write_values(result + places * head.values.width, is_query, mixed / total[:, None], head.values)
