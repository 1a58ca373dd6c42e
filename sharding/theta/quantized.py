"""A quantized weight as one tensor, and stacks of experts of either kind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sharding.errors import InputError
from sharding.theta.dense import Assembled, Dense, Tile
from sharding.theta.layout import Array, DType, Shape, with_item
from sharding.theta.lazy import Lazy
from sharding.theta.placement import Range
from sharding.theta.quantization import Quantization
from sharding.theta.storage import Storage


@dataclass(frozen=True)
class Quantized(Lazy):
    """Values, scales and zero points that are cut and placed together. `Quantization` has their layout."""

    name: str
    shape: Shape  # of the expanded weight
    dtype: DType  # of the values as stored
    encoding: Quantization
    members: tuple[tuple[str, Dense], ...] = field(repr=False)  # by role

    @property
    def quantization(self) -> Quantization:
        return self.encoding

    @cached_property
    def nbytes(self) -> int:
        return sum(part.nbytes for _, part in self.members)

    @property
    def storages(self) -> frozenset[Storage]:
        return frozenset().union(*(part.storages for _, part in self.members))

    def parts(self) -> Mapping[str, Dense]:
        return dict(self.members)

    def is_contiguous(self) -> bool:
        return all(part.is_contiguous() for _, part in self.members)

    def granule(self, dim: int) -> int:
        dim = self._dim(dim)
        return math.lcm(*(self.stored_axis(role, dim)[1] or 1 for role, _ in self.members))

    def cut(self, dim: int, ranges: Sequence[Range]) -> "Quantized":
        dim = self._dim(dim)
        self._check_cuts(dim, ranges)
        if any(stop % self.granule(dim) for _, stop in ranges[:-1]):
            raise InputError(f"the short last quantization group of `{self.name}` has to stay last")
        members = tuple(
            (role, part.cut(*own) if (own := self._part_ranges(role, dim, ranges)) else part)
            for role, part in self.members
        )
        shape = with_item(self.shape, dim, sum(stop - start for start, stop in ranges))
        return Quantized(self.name, shape, self.dtype, self.encoding, members)

    def cut_nbytes(self, dim: int, ranges: Sequence[Range]) -> int:
        dim = self._dim(dim)
        return sum(
            part.cut_nbytes(*own) if (own := self._part_ranges(role, dim, ranges)) else part.nbytes
            for role, part in self.members
        )

    def read(self) -> Array:
        return self.encoding.expand({role: part.read() for role, part in self.members}, self.shape)

    def clone(self) -> "Quantized":
        members = tuple((role, part.clone()) for role, part in self.members)
        return Quantized(self._clone_name(), self.shape, self.dtype, self.encoding, members)

    def stored_axis(self, role: str, dim: int) -> tuple[int, int]:
        """The part's dimension that runs along `dim`, and how many indices one of its covers (0: all)."""
        leading = len(self.shape) - 2
        if dim < leading:
            return dim, 1
        axis, part = dim - leading, self.encoding.format.parts[role]
        step, stored = self.encoding.coverage(role)[axis], dict(self.members)[role].shape
        if role == "values" and axis == part.along:  # the words of a block may have a dimension of their own
            step *= math.prod(stored[leading + 2 :])
        return leading + (1 - axis if part.transposed else axis), step

    def _part_ranges(self, role: str, dim: int, ranges: Sequence[Range]) -> tuple[int, list[Range]] | None:
        """The cut in a part's own dimension and indices; None if every cut needs the whole part."""
        own, step = self.stored_axis(role, dim)
        return (own, [(start // step, math.ceil(stop / step)) for start, stop in ranges]) if step else None


def stack(tensors: Sequence[Lazy], name: str) -> Lazy:
    """Tensors of one shape and format, along a new first dimension."""
    first, parts = tensors[0], [tensor.parts() for tensor in tensors]
    expected = _form(first, parts[0])
    for other, own in zip(tensors, parts, strict=True):
        if _form(other, own) != expected:
            raise InputError(
                f"`{other.name}` is {_describe(other)}, but `{first.name}` is {_describe(first)}",
                hint="the experts of a layer must all have one shape, dtype and quantization",
            )
    members = tuple((role, stack_dense([each[role] for each in parts], name)) for role in parts[0])
    if first.quantization is None:
        return members[0][1]
    return Quantized(name, (len(tensors), *first.shape), first.dtype, first.quantization, members)


def concatenate(tensors: Sequence[Lazy], dim: int, name: str) -> Lazy:
    """Tensors side by side: unquantized ones, or matrices with one and the same scale."""
    first, tiles, offset = tensors[0], [], 0
    if isinstance(first, Quantized) and all(_differs_only_in_values(first, it) for it in tensors):
        values = concatenate([it.parts()["values"] for it in tensors], dim, name)
        assert isinstance(values, Dense)
        members = (("values", values), *first.members[1:])
        return Quantized(name, values.shape, first.dtype, first.encoding, members)
    for tensor in tensors:
        fits = tensor.dtype == first.dtype and with_item(tensor.shape, dim, 0) == with_item(
            first.shape, dim, 0
        )
        if not isinstance(tensor, Dense) or not fits:
            raise InputError(
                f"`{tensor.name}` cannot be joined with `{first.name}` into `{name}`",
                hint="the parts of a fused weight must be unquantized, and of one dtype",
            )
        tiles += [Tile(with_item(at, dim, at[dim] + offset), view) for at, view in tensor.tiles()]
        offset += tensor.shape[dim]
    return Assembled(name, with_item(first.shape, dim, offset), first.dtype, tuple(tiles))


def _differs_only_in_values(first: Quantized, other: Lazy) -> bool:
    encoding = first.encoding
    is_plain = encoding.block == (0, 0) and encoding.per_word == 1 and other.quantization == encoding
    return is_plain and tuple(other.parts().items())[1:] == first.members[1:]


def stack_dense(tensors: Sequence[Dense], name: str) -> Dense:
    tiles = tuple(Tile((i, *at), view) for i, tensor in enumerate(tensors) for at, view in tensor.tiles())
    return Assembled(name, (len(tensors), *tensors[0].shape), tensors[0].dtype, tiles)


def _form(tensor: Lazy, parts: Mapping[str, Dense]) -> object:
    return tensor.shape, tensor.quantization, [(part.dtype, part.shape) for part in parts.values()]


def _describe(tensor: Lazy) -> str:
    parts = (f"{part.dtype}{list(part.shape)} {role}" for role, part in tensor.parts().items())
    return " with ".join(parts)
