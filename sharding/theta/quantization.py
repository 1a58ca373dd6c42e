"""The quantized formats, and what their stored parts mean."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sharding.theta.layout import Array, Shape

Kind = Literal["float8_e4m3fn", "float8_e5m2", "int8", "int8_packed", "int4"]


@dataclass(frozen=True)
class Quantization:
    """How the parts of an [R, C] weight give its numbers. In float32, for every kind:

        weight[r, c] = (values[r, c] - zero_point[i, j]) * scale[i, j]
        i = r // block[0], j = c // block[1]; either is 0 where `block` is 0

    `scale` is a float32, float16 or bfloat16 grid of ceil(R / block[0]) x ceil(C / block[1]), with 1 where
    `block` is 0; the last block of a dimension may be short. It keeps its stored shape, which may lack
    dimensions of size 1 ([], [1] or [R]): reshape it to `grid(shape)`. It is always multiplied, also when
    it is stored as `weight_scale_inv`. A symmetric weight has no `zero_point`, which then counts as 0.

    float8_e4m3fn, float8_e5m2
        `values` is [R, C] in that type. There is no zero point.
    int8
        `values` is int8 [R, C]. `zero_point` is int8, with the grid's elements.
    int4 (bits = 4, n = 8) and int8_packed (bits = 8, n = 4)
        `values` is int32 [R, ceil(C / n)], with n unsigned fields to a word, the lowest bits first:
            values[r, c] = ((word[r, c // n] >> bits * (c % n)) & (2**bits - 1)) - 2**(bits - 1)
        `zero_point` is int32 [ceil(R / n), grid columns], packed the same way but down the ROWS:
            zero_point[r, j] = ((word[r // n, j] >> bits * (r % n)) & (2**bits - 1)) - 2**(bits - 1)
        With a zero point, block[0] is 1.

    Stacked experts put one more dimension in front of every part.
    """

    kind: Kind
    block: tuple[int, int]  # the rows and columns that one scale covers; 0 means the whole dimension

    @property
    def per_word(self) -> int:
        """How many values one stored element holds."""
        return {"int4": 8, "int8_packed": 4}.get(self.kind, 1)

    def grid(self, shape: Shape) -> Shape:
        """The shape of the scales of a weight of this shape."""
        blocks = zip(shape[-2:], self.block, strict=True)
        return (*shape[:-2], *(math.ceil(size / block) if block else 1 for size, block in blocks))

    def coverage(self, role: str) -> tuple[int, int]:
        """The weight's rows and columns that one stored element of a part covers; 0 means all."""
        if role == "values":
            return 1, self.per_word
        if role == "zero_point":
            return self.block[0] * self.per_word, self.block[1]
        return self.block

    def expand(self, parts: Mapping[str, Array], shape: Shape) -> Array:
        """The float32 weight."""
        grid = self.grid(shape)
        weight = self._unpack(parts["values"], shape, -1).astype(np.float32)
        if "zero_point" in parts:
            weight -= self._spread(self._unpack(parts["zero_point"], grid, -2), shape)
        weight *= self._spread(parts["scale"].reshape(grid), shape)
        return weight

    def _unpack(self, words: Array, shape: Shape, axis: int) -> Array:
        if self.per_word == 1:
            return words.reshape(shape)
        bits = 32 // self.per_word
        words = np.moveaxis(words, axis, -1)
        fields = (words[..., None] >> np.arange(0, 32, bits, dtype=np.int32)) & (2**bits - 1)
        values: Array = fields.reshape(*words.shape[:-1], -1)[..., : shape[axis]] - 2 ** (bits - 1)
        return np.moveaxis(values, -1, axis)

    def _spread(self, grid: Array, shape: Shape) -> Array:
        grid = grid.astype(np.float32)
        for axis, block in zip((-2, -1), self.block, strict=True):
            if block > 1:
                grid = grid.take(np.arange(shape[axis]) // block, axis)
        return grid
