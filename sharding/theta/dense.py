"""Unquantized lazy tensors: a strided view of one storage, and tensors put together from such views."""

import math
import operator
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from sharding.errors import InputError
from sharding.theta import layout
from sharding.theta.derived import DerivedStorage
from sharding.theta.layout import Array, DType, Shape, row_major_strides, runs, with_item
from sharding.theta.lazy import Lazy
from sharding.theta.placement import Range
from sharding.theta.storage import FileStorage, MemoryStorage, Storage

Index = int | slice | EllipsisType | None


@dataclass(frozen=True)
class Piece:
    """A box of a stored tensor, and where it lands in a result."""

    key: str
    ranges: tuple[Range, ...]  # one for each stored dimension
    at: tuple[int, ...]  # its first index in the result, whose last dimensions are the stored ones


class Tile(NamedTuple):
    """A view and its first index in a larger tensor, which may have more dimensions in front."""

    at: tuple[int, ...]
    tensor: "Tensor"

    @property
    def box(self) -> tuple[Range, ...]:
        sizes = (1,) * (len(self.at) - len(self.tensor.shape)) + self.tensor.shape
        return tuple((start, start + size) for start, size in zip(self.at, sizes, strict=True))


class Dense(Lazy):
    """A tensor whose elements are stored as they are."""

    @abstractmethod
    def tiles(self) -> Iterator[Tile]:
        """Strided views that cover it exactly."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def storages(self) -> frozenset[Storage]:
        return frozenset(tile.tensor.storage for tile in self.tiles())

    def parts(self) -> Mapping[str, "Dense"]:
        return {"values": self}

    def pieces(self) -> tuple[Piece, ...]:
        """The boxes of stored tensors that it consists of; `assemble` is the inverse."""
        return tuple(tensor.as_piece(at) for at, tensor in self.tiles())

    def is_contiguous(self) -> bool:
        first, *others = self.tiles()
        return not others and first.tensor.is_contiguous()

    def cut(self, dim: int, ranges: Sequence[Range]) -> "Dense":
        dim = self._dim(dim)
        self._check_cuts(dim, ranges)
        merged: list[Range] = []
        for start, stop in ranges:
            merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
        if merged == [(0, self.shape[dim])]:
            return self
        if isinstance(self, Tensor) and len(merged) == 1:
            return self.between(dim, *merged[0])
        shape = with_item(self.shape, dim, sum(stop - start for start, stop in merged))
        return Joined(self.name, shape, self.dtype, self, dim, tuple(merged))

    def cut_nbytes(self, dim: int, ranges: Sequence[Range]) -> int:
        return self.nbytes // self.shape[dim] * sum(stop - start for start, stop in ranges)

    def read(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        return array

    def read_into(self, destination: Array) -> None:
        """Copy each byte once, into an array of this shape and dtype, which may have any strides."""
        if (destination.shape, destination.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"`{self.name}` is {self.dtype}{list(self.shape)}, "
                f"but the destination is {destination.dtype}{list(destination.shape)}"
            )
        if destination.size == 0:
            return
        for tile in self.tiles():
            tensor = tile.tensor
            lead = len(tile.at) - len(tensor.shape)
            index: tuple[Index, ...] = (*tile.at[:lead], *(slice(*pair) for pair in tile.box[lead:]), ...)
            tensor.storage.copy(tensor.offset, tensor.strides, destination[index])

    def chunks(self, max_bytes: int) -> Iterator[memoryview]:
        """Its row-major bytes, at most `max_bytes` at a time (or one element, if that is larger)."""
        if self.nbytes > max(max_bytes, self.dtype.itemsize):
            dim = next(dim for dim, size in enumerate(self.shape) if size > 1)
            for run in runs(self.shape[dim], max(1, max_bytes * self.shape[dim] // self.nbytes)):
                yield from self.cut(dim, [run]).chunks(max_bytes)
        elif self.nbytes:
            yield self.read().reshape(-1).view(np.uint8).data

    def clone(self) -> "Tensor":
        storage = MemoryStorage(self.read())
        return Tensor(self._clone_name(), self.shape, self.dtype, storage, row_major_strides(self.shape))


@dataclass(frozen=True)
class Tensor(Dense):
    """A strided view of one storage. Strides and the offset count elements."""

    name: str
    shape: Shape
    dtype: DType
    storage: Storage = field(repr=False)
    strides: Shape
    offset: int = 0

    @staticmethod
    def whole(storage: FileStorage | DerivedStorage) -> "Tensor":
        return Tensor(storage.key, storage.shape, storage.dtype, storage, row_major_strides(storage.shape))

    def tiles(self) -> Iterator[Tile]:
        yield Tile((0,) * len(self.shape), self)

    def is_contiguous(self) -> bool:
        return layout.is_contiguous(self.shape, self.strides)

    def between(self, dim: int, start: int, stop: int) -> "Tensor":
        """`start:stop` of one dimension, unchecked: the quick path of cutting."""
        shape = with_item(self.shape, dim, stop - start)
        return self._view(shape, self.strides, self.offset + start * self.strides[dim])

    def transpose(self, a: int, b: int) -> "Tensor":
        order = list(range(len(self.shape)))
        a, b = self._dim(a), self._dim(b)
        order[a], order[b] = b, a
        return self._with_dims(order)

    def squeeze(self, dim: int | None = None) -> "Tensor":
        """Drop `dim`, or every dimension, where its size is 1. As in torch, any other stays."""
        chosen = range(len(self.shape)) if dim is None else [self._dim(dim)]
        return self._with_dims([i for i, size in enumerate(self.shape) if size != 1 or i not in chosen])

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "Tensor":
        """Integers, slices with a positive step, `...` and `None`, as in torch."""
        dims = iter(zip(self.shape, self.strides, strict=True))
        kept: list[tuple[int, int]] = []
        offset = self.offset
        for item in self._spell_out(index if isinstance(index, tuple) else (index,)):
            if item is None:
                kept.append((1, 0))
                continue
            size, stride = next(dims)
            if isinstance(item, slice):
                chosen = range(size)[item]
                if chosen.step < 0:
                    raise IndexError("a slice's step must be positive")
                kept.append((len(chosen), stride * chosen.step))
                offset += stride * chosen.start
            elif -size <= operator.index(item) < size:
                offset += stride * (operator.index(item) % size)
            else:
                raise IndexError(f"index {item} is outside a dimension of `{self.name}` of size {size}")
        return self._view(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset)

    def as_piece(self, at: tuple[int, ...]) -> Piece:
        storage = self.storage
        if isinstance(storage, MemoryStorage):
            raise InputError(f"`{self.name}` is a clone, so no checkpoint holds it")
        if (ranges := layout.box_of(storage.shape, self.offset, self.shape, self.strides)) is None:
            raise InputError(f"this view of `{self.name}` is not a box of the stored tensor")
        return Piece(storage.key, ranges, at)

    def _spell_out(self, index: tuple[Index, ...]) -> list[int | slice | None]:
        items = [item for item in index if not isinstance(item, EllipsisType)]
        missing = len(self.shape) - sum(item is not None for item in items)
        if missing < 0 or len(index) - len(items) > 1:
            raise IndexError(f"too many indices for `{self.name}`, of shape {list(self.shape)}")
        gap = index.index(...) if len(items) < len(index) else len(items)
        return [*items[:gap], *[slice(None)] * missing, *items[gap:]]

    def _with_dims(self, dims: Sequence[int]) -> "Tensor":
        shape, strides = tuple(self.shape[i] for i in dims), tuple(self.strides[i] for i in dims)
        return self._view(shape, strides, self.offset)

    def _view(self, shape: Shape, strides: Shape, offset: int) -> "Tensor":
        return Tensor(self.name, shape, self.dtype, self.storage, strides, offset)


@dataclass(frozen=True)
class Joined(Dense):
    """Ranges of one dimension of another tensor, side by side, as a shard of a fused weight is."""

    name: str
    shape: Shape
    dtype: DType
    source: Dense = field(repr=False)
    dim: int
    ranges: tuple[Range, ...]

    def tiles(self) -> Iterator[Tile]:
        for at, tensor in self.source.tiles():
            own_dim = self.dim - (len(at) - len(tensor.shape))
            first = at[self.dim]
            end = first + (tensor.shape[own_dim] if own_dim >= 0 else 1)
            landing = 0
            for start, stop in self.ranges:
                low, high = max(start, first), min(stop, end)
                if low < high:
                    view = tensor.between(own_dim, low - first, high - first) if own_dim >= 0 else tensor
                    yield Tile(with_item(at, self.dim, landing + low - start), view)
                landing += stop - start


@dataclass(frozen=True)
class Assembled(Dense):
    """Views of any storages, each in its place: stacked experts, or a parameter of a manifest."""

    name: str
    shape: Shape
    dtype: DType
    members: tuple[Tile, ...] = field(repr=False)

    def tiles(self) -> Iterator[Tile]:
        return iter(self.members)

    def __hash__(self) -> int:
        # Hashing hundreds of experts, for each rank of each layer, would take seconds.
        return hash((self.name, self.shape, self.members[:1]))
