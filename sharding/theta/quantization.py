"""What the stored parts of a quantized weight mean."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from sharding.theta.formats import COLUMNS, FORMATS, Format, Part
from sharding.theta.layout import Array, Shape

_NARROW_FLOATS = {"e2m1": ml_dtypes.float4_e2m1fn, "e8m0": ml_dtypes.float8_e8m0fnu}


@dataclass(frozen=True)
class Quantization:
    """How the parts of an [R, C] weight give its numbers. In float32, for every kind:

        weight[r, c] = (values[r, c] - zero_point[i, j]) * (scale[i, j] * global_scale)
        i = r // block[0], j = c // block[1]; either is 0 where `block` is 0

    `scale` is a grid of ceil(R / block[0]) x ceil(C / block[1]), with 1 where `block` is 0; the last block
    of a dimension may be short. It is always multiplied, also when it is stored as `weight_scale_inv`.
    A part keeps its stored shape, which may lack dimensions of size 1: reshape it to `stored_shape`.
    With activation order, j = groups[c]. `nvfp4` divides by its global scale.

    `sharding.theta.formats.FORMATS[kind]` says how each part is packed, and what stands for a zero point
    that is not stored. Stacked experts put one more dimension in front of every part.
    """

    kind: str
    block: tuple[int, int]  # the rows and columns that one scale covers; 0 means the whole dimension
    groups: int = 0  # with activation order: how many the columns are spread over

    @property
    def format(self) -> Format:
        return FORMATS[self.kind]

    @property
    def per_word(self) -> int:
        """How many values one stored element holds."""
        return self.format.parts["values"].per_word

    def grid(self, shape: Shape) -> Shape:
        """The shape of the scales of a weight of this shape."""
        return self.counts("scale", shape)

    def steps(self, role: str) -> tuple[int, int]:
        """The weight's rows and columns that one number of a part covers; 0 means all."""
        by_role = {"values": (1, 1), "groups": (0, 1), "global_scale": (0, 0)}
        return by_role.get(role, (self.block[0], 0 if self.groups else self.block[1]))

    def coverage(self, role: str) -> tuple[int, int]:
        """The same for one stored element."""
        part, (rows, columns) = self.format.parts[role], self.steps(role)
        return (rows, columns * part.per_word) if part.along == COLUMNS else (rows * part.per_word, columns)

    def counts(self, role: str, shape: Shape) -> Shape:
        """How many numbers a part has along each dimension of the weight."""
        sizes = zip(shape[-2:], self.steps(role), strict=True)
        rows, columns = (math.ceil(size / step) if step else 1 for size, step in sizes)
        return (
            *shape[:-2],
            rows,
            self.groups if self.groups and role in ("scale", "zero_point") else columns,
        )

    def stored_shape(self, role: str, shape: Shape) -> Shape:
        """Of a part as a matrix of words, or a stack of such."""
        part, words = self.format.parts[role], list(self.counts(role, shape)[-2:])
        words[part.along] = math.ceil(words[part.along] / part.per_word)
        return (*shape[:-2], *(words[::-1] if part.transposed else words))

    def expand(self, parts: Mapping[str, Array], shape: Shape) -> Array:
        """The float32 weight."""
        numbers = {
            role: _unpack(words.reshape(self.stored_shape(role, shape)), self.format.parts[role])
            for role, words in parts.items()
        }

        def spread(role: str) -> Array:
            grid = numbers[role]
            for axis, step in zip((-2, -1), self.steps(role), strict=True):
                if step or not (self.groups and axis == -1):
                    grid = grid.take(np.arange(shape[axis]) // step if step else [0], axis)
            if self.groups:
                return np.take_along_axis(grid, numbers["groups"].astype(int).clip(0, self.groups - 1), -1)
            return grid

        weight = numbers["values"][..., : shape[-2], : shape[-1]]
        weight -= spread("zero_point") if "zero_point" in parts else self.format.middle
        if "global_scale" in parts:
            overall = numbers["global_scale"]
            numbers["scale"] = numbers["scale"] * (1 / overall if self.format.divides else overall)
        weight *= spread("scale")
        return weight


def _unpack(words: Array, part: Part) -> Array:
    """A part's numbers in float32, by the weight's rows and columns."""
    words = words.swapaxes(-1, -2) if part.transposed else words
    if part.bits:
        words = np.moveaxis(words + words.dtype.type(part.lacks), part.along - 2, -1)
        fields = (words[..., None] >> np.array(part.fields, words.dtype) * part.bits) & (2**part.bits - 1)
        words = np.moveaxis(fields.reshape(*words.shape[:-1], -1), -1, part.along - 2)
    if part.numbers in _NARROW_FLOATS:
        words = words.view(_NARROW_FLOATS[part.numbers])
    return words.astype(np.float32, order="C")
