"""A weight with an adapter's changes in it."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from sharding.errors import InputError
from sharding.theta.casting import read_wide, store_narrow
from sharding.theta.dense import Tensor
from sharding.theta.derived import Box, DerivedStorage, Observer, blocks, in_parallel, place_of
from sharding.theta.layout import Array, DType, Shape, runs
from sharding.theta.placement import Range

_ONE_THREAD = 1 << 18  # multiplications; for more, OpenBLAS starts threads that compete with ours
_NORM_TILE = (256, 1024)  # outputs and inputs


@dataclass(frozen=True, eq=False)
class LowRank:
    """`scaling * up @ down`, for one matrix or for each of a stack, as PEFT lays those out."""

    down: Tensor  # lora_A: [experts x rank, inputs]
    up: Tensor  # lora_B: [outputs, rank x experts]
    scaling: float
    transposed: bool  # the weight is [inputs, outputs]
    experts: int = 1
    expert: int = 0  # where the weight is only one of them
    first_row: int = 0  # where it is only a section of a fused one
    magnitude: Tensor | None = None  # DoRA's length of each output's weights


@dataclass
class Change:
    """All that an adapter does to one weight, in this order."""

    replacement: Tensor | None = None
    rows: tuple[tuple[int, ...], Tensor] | None = None  # the trained tokens of an embedding
    low_rank: LowRank | None = None
    added: tuple[Tensor, float] | None = None  # to a bias, with its scaling


@dataclass(eq=False)
class Merged(DerivedStorage):
    """Computed in float32 and rounded once. With no change, it is a tied weight under a key of its own."""

    key: str
    shape: Shape
    dtype: DType
    observer: Observer
    source: Tensor
    change: Change
    _norms: dict[int, Array] = field(default_factory=dict)  # by tile of outputs

    @property
    def stored_keys(self) -> frozenset[str]:
        return self.source.stored_keys if self.change.replacement is None else frozenset()

    def fill(self, box: Box, destination: Array) -> None:
        def merge(block: Box) -> None:
            wide, low_rank = self._sum(block), self.change.low_rank
            if low_rank and low_rank.magnitude is not None:
                factors = self._dora_factors(low_rank.magnitude, low_rank.transposed, block)
                wide *= factors if low_rank.transposed else factors[:, None]
            store_narrow(self.key, wide, place_of(block, box, destination))

        in_parallel(merge, blocks(box))

    def _sum(self, box: Box) -> Array:
        change = self.change
        wide = read_wide(self.source if change.replacement is None else change.replacement, box)
        if change.rows:
            (tokens, trained), (start, stop) = change.rows, box[0]
            for number, token in enumerate(tokens):
                if start <= token < stop:
                    wide[token - start] = read_wide(trained[number], box[1:])
        if change.added:
            wide += read_wide(change.added[0], box) * np.float32(change.added[1])
        if low_rank := change.low_rank:
            first = box[0][0] if len(box) == 3 else low_rank.expert
            for number, matrix in enumerate(wide.reshape(-1, *wide.shape[-2:])):
                _add_product(matrix, low_rank, first + number, box[-2], box[-1])
        return wide

    def _dora_factors(self, magnitude: Tensor, transposed: bool, box: Box) -> Array:
        (start, stop), size = box[transposed], _NORM_TILE[0]
        tiles = range(start // size, (stop - 1) // size + 1)
        norms = np.concatenate([self._norms_of(tile, transposed) for tile in tiles])[start % size :]
        lengths = read_wide(magnitude, ((start, stop),))
        factors: Array = lengths / np.maximum(norms[: stop - start], np.finfo(np.float32).tiny)
        return factors

    def _norms_of(self, tile: int, transposed: bool) -> Array:
        """Always summed over the same tiles, so in the same order."""
        if tile not in self._norms:
            count, inputs = self.shape[::-1] if transposed else self.shape
            outputs = (tile * _NORM_TILE[0], min((tile + 1) * _NORM_TILE[0], count))
            squares = np.zeros(outputs[1] - outputs[0])
            for run in runs(inputs, _NORM_TILE[1]):
                part = self._sum((run, outputs)).T if transposed else self._sum((outputs, run))
                squares += np.square(part.astype(np.float64, order="C")).sum(1)
            self._norms[tile] = np.sqrt(squares).astype(np.float32)
        return self._norms[tile]


def _add_product(matrix: Array, low_rank: LowRank, expert: int, rows: Range, columns: Range) -> None:
    left, right = _factors(low_rank, expert)
    left, right = left[low_rank.first_row :][slice(*rows)].astype(np.float64), right[:, slice(*columns)]
    height, product = min(len(left), 64), np.empty_like(matrix)
    for start, stop in runs(right.shape[1], max(16, _ONE_THREAD // (height * len(right)))):
        strip = right[:, start:stop].astype(np.float64)
        for top, bottom in runs(len(left), height):
            product[top:bottom, start:stop] = left[top:bottom] @ strip
    matrix += product


@lru_cache(maxsize=4)
def _factors(low_rank: LowRank, expert: int) -> tuple[Array, Array]:
    """Two matrices whose product is exact in float64, and so the same from every BLAS and in any order."""
    rank = low_rank.down.shape[0] // low_rank.experts
    down = low_rank.down[expert * rank : (expert + 1) * rank].read().astype(np.float32)
    up = low_rank.up.read()[:, expert :: low_rank.experts].astype(np.float32) * np.float32(low_rank.scaling)
    for tensor, numbers in ((low_rank.down, down), (low_rank.up, up)):
        if not np.isfinite(numbers).all():
            raise InputError(f"the adapter's `{tensor.name}` holds NaN or infinity", hint="train it again")
    bits = min(24, (53 - math.ceil(math.log2(rank))) // 2)
    up, down = _in_fixed_point(up, 1, bits), _in_fixed_point(down, 0, bits)
    return (np.ascontiguousarray(down.T), np.ascontiguousarray(up.T)) if low_rank.transposed else (up, down)


def _in_fixed_point(numbers: Array, axis: int, bits: int) -> Array:
    """Along `axis`, they become multiples of one power of two, of at most so many bits."""
    _, exponent = np.frexp(np.abs(numbers).max(axis, keepdims=True))
    rounded: Array = np.ldexp(np.rint(np.ldexp(numbers, bits - exponent)), exponent - bits)
    return rounded
