"""Choosing each group's scale and zero point, and rounding to them.

A matrix is float32 [outputs, groups, group]. Every step is one of IEEE's basic operations, and sums run in a
fixed order, so the results are the same on every machine.
"""

from functools import cache

import ml_dtypes
import numpy as np

from sharding.theta.layout import Array

_LEAST_SCALE = np.float32(2.0**-100)  # for a group of zeros
_LARGEST_FP8 = np.float32(448)
_NIBBLE = np.float32(15)
# The trials of `int4`: how many steps a group's range is cut into. Past 15, its extremes are clipped.
_STEPS = np.array([14.1, 14.7, 15.3, 16.2, 17.4], np.float32)


def largest_of(matrix: Array) -> Array:
    """Each group's largest magnitude. As integers, magnitudes compare faster, and NaN is the largest."""
    bits = (matrix.view(np.int32) & 0x7FFFFFFF).reshape(-1)
    largest = np.maximum.reduceat(bits, np.arange(0, bits.size, matrix.shape[-1]))
    return largest.view(np.float32).reshape(matrix.shape[:-1])


def int8_scale(largest: Array) -> Array:
    """In bfloat16, rounded up so that nothing is clipped."""
    bits = np.maximum(largest / np.float32(127), _LEAST_SCALE).view(np.uint32)
    scale: Array = ((bits + 0xFFFF) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)
    return scale


def fp8_scale(largest: Array) -> Array:
    scale: Array = np.maximum(largest / _LARGEST_FP8, _LEAST_SCALE)
    return scale


def int4_grid(matrix: Array, importance: Array) -> tuple[Array, Array]:
    """The scales and zero points with the least squared error, weighted by `importance` [groups, group].

    Each trial rounds the group to a grid of its own. The best scale for those integers is then known.
    """
    outputs, groups, size = matrix.shape
    # With the groups last, every operation runs along a long axis. A lone group would be summed in another
    # order, so a spare one is added.
    x, weights, weighted, levels, products = np.empty((5, size, outputs * groups + 1), np.float32)
    x[:, :-1], weights[:, :-1] = matrix.reshape(-1, size).T, np.tile(importance.T, outputs)
    x[:, -1] = weights[:, -1] = 0
    low, high = x.min(0, initial=0), x.max(0, initial=0)
    width = np.maximum(high - low, _LEAST_SCALE)
    x /= width
    np.multiply(weights, x, out=weighted)
    middle = low / width + np.float32(0.5)
    lowest = np.rint(middle * _STEPS[:, None] - _NIBBLE / 2).clip(-_NIBBLE, 0)
    highest, along, squares = lowest + _NIBBLE, np.empty_like(lowest), np.empty_like(lowest)
    for trial, steps in enumerate(_STEPS):
        np.rint(np.multiply(x, steps, out=levels), out=levels)
        np.minimum(np.maximum(levels, lowest[trial], out=levels), highest[trial], out=levels)
        np.add.reduce(np.multiply(weighted, levels, out=products), out=along[trial])
        np.add.reduce(np.multiply(np.square(levels, out=levels), weights, out=levels), out=squares[trial])
    scales = along / np.maximum(squares, _LEAST_SCALE)
    best = (along * scales).argmax(0), np.arange(len(low))  # the error is the group's own square, less this
    scale = np.maximum(scales[best] * width, _LEAST_SCALE).astype(ml_dtypes.bfloat16)
    return scale[:-1].reshape(outputs, groups), (-lowest[best][:-1]).astype(np.uint8).reshape(outputs, groups)


def rounded(matrix: Array, format: str, scale: Array, zero: Array) -> Array:
    """A byte for each weight, as [outputs, inputs]. `matrix` is overwritten."""
    matrix /= scale.astype(np.float32)[..., None]
    flat = matrix.reshape(len(matrix), -1)
    if format == "fp8":
        return as_fp8(flat)
    np.rint(flat, out=flat)
    if format == "int8":
        return flat.astype(np.int8)
    matrix += zero.astype(np.float32)[..., None]
    return flat.clip(0, 15, out=flat).astype(np.uint8)


def as_fp8(numbers: Array) -> Array:
    """As `astype`, but faster. Of the low half of a float32, it only matters whether it is zero."""
    bits = numbers.view(np.uint32)
    result: Array = (
        _fp8_by_high_half().take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16).view(ml_dtypes.float8_e4m3fn)
    )
    return result


@cache
def _fp8_by_high_half() -> Array:
    with np.errstate(all="ignore"):
        return (
            (np.arange(1 << 16, dtype=np.uint32) << 16)
            .view(np.float32)
            .astype(ml_dtypes.float8_e4m3fn)
            .view(np.uint8)
        )


def packed(nibbles: Array) -> Array:
    """Eight of the last axis to an int32, with the first in the lowest bits."""
    whole = np.zeros((*nibbles.shape[:-1], -(-nibbles.shape[-1] // 8) * 8), np.uint8)
    whole[..., : nibbles.shape[-1]] = nibbles
    pairs = whole.view("<u2")
    words: Array = (pairs | pairs >> 4).astype(np.uint8).view("<i4")
    return words
