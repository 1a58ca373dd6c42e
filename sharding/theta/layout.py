"""Arithmetic on shapes and strides. Strides count elements."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]
DType = np.dtype[Any]


@lru_cache(maxsize=256)
def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether the elements, in row-major order, lie at consecutive addresses."""
    expected = row_major_strides(shape)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, expected, strict=True))


def span(shape: Shape, strides: Shape) -> int:
    """How many addresses lie from the first element to the last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def box_of(whole: Shape, offset: int, shape: Shape, strides: Shape) -> tuple[tuple[int, int], ...] | None:
    """The ranges of a row-major tensor that a view is; None if it is no such box."""
    steps = row_major_strides(whole)
    if len(steps) != len(shape) or any(
        n > 1 and a != b for n, a, b in zip(shape, strides, steps, strict=True)
    ):
        return None
    starts = (offset // step % max(size, 1) for step, size in zip(steps, whole, strict=True))
    return tuple((start, start + size) for start, size in zip(starts, shape, strict=True))


def with_item(values: Sequence[int], dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def runs(size: int, step: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of at most `step` indices that cover `size`."""
    return ((start, min(start + step, size)) for start in range(0, size, step))
