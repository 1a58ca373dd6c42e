# mypy: ignore-errors
# ruff: noqa: RET505
"""What the attention kernels share: a tile of queries goes through tiles of keys with a running softmax."""

import triton
import triton.language as tl

from sharding.compiler.kernels.triton_source.weights import from_e4m3

LOWEST = tl.constexpr(-1e30)  # see `interface.LOWEST`


@triton.jit
def read_span(rows, is_row, span: tl.constexpr):
    """From a pointer for each row. All that is not read is zero."""
    columns = tl.arange(0, span.padded)[None, :]
    if span.width < span.padded:
        return tl.load(rows[:, None] + span.start + columns, is_row[:, None] & (columns < span.width), 0)
    else:
        return tl.load(rows[:, None] + span.start + columns, is_row[:, None], 0)


@triton.jit
def write_values(rows, is_row, values, span: tl.constexpr):
    columns = tl.arange(0, span.padded)[None, :]
    tl.store(rows[:, None] + columns, values, is_row[:, None] & (columns < span.width))


@triton.jit
def read_queries(rows, is_row, head: tl.constexpr):
    main = read_span(rows, is_row, head.main)
    if head.rest is not None:
        return main, read_span(rows, is_row, head.rest)
    else:
        return main, main


@triton.jit
def _read_held(rows, is_row, span: tl.constexpr, element: tl.constexpr, has_float8: tl.constexpr):
    held = read_span(rows, is_row, span)
    if held.dtype == tl.int8:
        return from_e4m3(held, has_float8).to(element)
    else:
        return held.to(element)


@triton.jit
def scores_and_values(queries, key_rows, value_rows, is_key, head: tl.constexpr, has_float8: tl.constexpr):
    element: tl.constexpr = queries[0].dtype
    keys = _read_held(key_rows, is_key, head.main, element, has_float8)
    products = tl.dot(queries[0], tl.trans(keys))
    if head.rest is not None:
        rest = _read_held(key_rows, is_key, head.rest, element, has_float8)
        products = tl.dot(queries[1], tl.trans(rest), products)
    if head.are_values_main:
        return products * head.scale, keys
    else:
        return products * head.scale, _read_held(value_rows, is_key, head.values, element, has_float8)


@triton.jit
def take_keys(scores, values, maximum, total, mixed):
    """The running maximum, the sum of the probabilities and the sum of the weighted values."""
    peak = tl.maximum(maximum, tl.max(scores, 1))
    probabilities, rescale = tl.exp(scores - peak[:, None]), tl.exp(maximum - peak)
    mixed = tl.dot(probabilities.to(values.dtype), values, mixed * rescale[:, None])
    return peak, total * rescale + tl.sum(probabilities, 1), mixed
