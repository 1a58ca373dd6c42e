"""Choosing each group's scale and zero point, and rounding to them.

A matrix is float32 [outputs, groups, group]. Every step is one of IEEE's basic operations, and sums run in a
fixed order, so the results are the same on every machine.
"""

import ml_dtypes
import numpy as np

from sharding.theta.layout import Array

_LEAST_SCALE = np.float32(2.0**-100)  # for a group of zeros
_LARGEST_FP8 = np.float32(448)
_NIBBLE = np.float32(15)
# The trials of `int4`: the steps that a group's range is cut into, and how far the zero point is nudged.
_TRIALS = [(steps, nudge) for steps in (14.6, 15.2, 15.8, 16.6) for nudge in (-0.3, 0.3)]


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
    # With the groups last, every operation runs along a long axis. A lone group is doubled, since numpy
    # would sum it in another order.
    copies = 2 if outputs * groups == 1 else 1
    x = np.ascontiguousarray(np.tile(matrix.reshape(-1, size), (copies, 1)).T)
    weights = np.tile(importance.T, outputs * copies)
    low, high = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    width = np.maximum(high - low, _LEAST_SCALE)
    x /= width
    low /= width
    weighted, levels, products = weights * x, np.empty_like(x), np.empty_like(x)
    best, scale, zero = np.zeros_like(low), np.full_like(low, 1 / 15), np.zeros_like(low)
    for steps, nudge in _TRIALS:
        own_zero = np.rint(np.float32(7.5 + nudge) - (low + np.float32(0.5)) * np.float32(steps)).clip(0, 15)
        np.rint(np.multiply(x, np.float32(steps), out=levels), out=levels)
        np.minimum(np.maximum(levels, -own_zero, out=levels), _NIBBLE - own_zero, out=levels)
        along = np.add.reduce(np.multiply(weighted, levels, out=products))
        np.multiply(np.square(levels, out=levels), weights, out=levels)
        own_scale = along / np.maximum(np.add.reduce(levels), _LEAST_SCALE)
        explained = along * own_scale  # the error is the group's weighted square, less this
        is_better = explained > best
        best = np.maximum(best, explained)
        scale, zero = np.where(is_better, own_scale, scale), np.where(is_better, own_zero, zero)
    scale = np.maximum(scale * width, _LEAST_SCALE).astype(ml_dtypes.bfloat16)
    return scale[::copies].reshape(outputs, groups), zero[::copies].astype(np.uint8).reshape(outputs, groups)


def rounded(matrix: Array, format: str, scale: Array, zero: Array) -> Array:
    """A byte for each weight, as [outputs, inputs]. `matrix` is overwritten."""
    matrix /= scale.astype(np.float32)[..., None]
    flat = matrix.reshape(len(matrix), -1)
    if format == "fp8":
        return flat.astype(ml_dtypes.float8_e4m3fn)
    np.rint(flat, out=flat)
    if format == "int8":
        return flat.astype(np.int8)
    matrix += zero.astype(np.float32)[..., None]
    return flat.clip(0, 15, out=flat).astype(np.uint8)


def packed(nibbles: Array) -> Array:
    """Eight of the last axis to an int32, with the first in the lowest bits."""
    whole = np.zeros((*nibbles.shape[:-1], -(-nibbles.shape[-1] // 8) * 8), np.uint8)
    whole[..., : nibbles.shape[-1]] = nibbles
    pairs = whole.view("<u2")
    words: Array = (pairs | pairs >> 4).astype(np.uint8).view("<i4")
    return words
