"""What every kind of lazy tensor can do, and a tensor placed on devices."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from sharding.errors import InputError
from sharding.theta.derived import DerivedStorage
from sharding.theta.layout import Array, DType, Shape
from sharding.theta.placement import Placement, Range, Replicated, Split
from sharding.theta.quantization import Quantization
from sharding.theta.ranges import count_units, cut_evenly
from sharding.theta.storage import FileStorage, Storage

if TYPE_CHECKING:
    from sharding.theta.dense import Dense

_clone_numbers = itertools.count(1)


class Lazy(ABC):
    """The description of a tensor. Only `read`, `clone` and a dense tensor's own readers touch its bytes.

    `==` is deep equality: the same name, and the same view of the same storage.
    """

    name: str
    shape: Shape
    dtype: DType

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Its size as stored, with scales and zero points."""

    @property
    @abstractmethod
    def storages(self) -> frozenset[Storage]:
        """The storage identities that it is a view of."""

    @property
    def quantization(self) -> Quantization | None:
        return None

    @abstractmethod
    def parts(self) -> Mapping[str, "Dense"]:
        """What a device holds of it, by role: `values`, and if quantized `scale` and maybe `zero_point`."""

    @abstractmethod
    def read(self) -> Array:
        """A new row-major array; of float32 for a quantized tensor."""

    @abstractmethod
    def is_contiguous(self) -> bool:
        """Whether each of its parts is one byte range of its storage."""

    @abstractmethod
    def cut(self, dim: int, ranges: Sequence[Range]) -> "Lazy":
        """A view of these ranges of `dim`, joined in order."""

    @abstractmethod
    def cut_nbytes(self, dim: int, ranges: Sequence[Range]) -> int:
        """The `nbytes` of `cut`, without making it."""

    @abstractmethod
    def clone(self) -> "Lazy":
        """New data in memory under a new name: no alias, and no link to the checkpoint."""

    def granule(self, dim: int) -> int:
        """Cuts along `dim` fall on multiples of this, or at its end."""
        return 1

    @property
    def stored_keys(self) -> frozenset[str]:
        """Its link to the checkpoint: the keys that reading it needs. A clone has none."""
        storages = self.storages
        own = frozenset(it.key for it in storages if isinstance(it, FileStorage))
        return own.union(*(it.stored_keys for it in storages if isinstance(it, DerivedStorage)))

    def is_alias_of(self, other: "Lazy | ShardedTensor") -> bool:
        return not self.storages.isdisjoint(other.storages)

    def replicate(self, devices: Iterable[int]) -> "ShardedTensor":
        return self.shard(Replicated(), devices)

    def split(self, dim: int, devices: Iterable[int]) -> "ShardedTensor":
        """Cut `dim` as evenly as its granule allows. Earlier devices take the larger shards."""
        dim, devices = self._dim(dim), tuple(devices)
        size, granule = self.shape[dim], self.granule(dim)
        units = count_units(size, granule)
        if not 0 < len(devices) <= units:
            raise InputError(
                f"cannot split dimension {dim} of `{self.name}` over {len(devices)} devices",
                hint=f"it can be split over 1 to {units}",
            )
        ranges = cut_evenly(size, granule, len(devices))
        return self.shard(Split(dim, tuple((own,) for own in ranges)), devices)

    def shard(self, placement: Placement, devices: Iterable[int]) -> "ShardedTensor":
        if isinstance(placement, Split):
            placement = Split(self._dim(placement.dim), placement.ranges)
            self._check_cuts(placement.dim, itertools.chain.from_iterable(placement.ranges))
        return ShardedTensor(self, placement, tuple(devices))

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "Lazy":
        view = self
        for dim, item in enumerate(index if isinstance(index, tuple) else (index,)):
            if not isinstance(item, slice) or item.step not in (None, 1):
                raise IndexError(f"`{self.name}` is not one strided view, so it takes only `start:stop`")
            view = view.cut(dim, [item.indices(self.shape[dim])[:2]])
        return view

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"`{self.name}` is a description and holds no data; call `read()` for an array")

    def _dim(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise InputError(f"`{self.name}` has no dimension {dim}: its shape is {list(self.shape)}")
        return dim % len(self.shape)

    def _check_cuts(self, dim: int, ranges: Iterable[Range]) -> None:
        size, granule = self.shape[dim], self.granule(dim)
        for start, stop in ranges:
            if not 0 <= start < stop <= size:
                raise InputError(
                    f"{start}:{stop} is not a range of dimension {dim} of `{self.name}`, of size {size}"
                )
            if start % granule or (stop % granule and stop != size):
                raise InputError(
                    f"{start}:{stop} cuts inside a quantization group of `{self.name}`",
                    hint=f"dimension {dim} can be cut at multiples of {granule}",
                )

    def _clone_name(self) -> str:
        return f"{self.name}.clone{next(_clone_numbers)}"


@dataclass(frozen=True)
class ShardedTensor:
    """A tensor with a placement: `shards[rank]` belongs on `devices[rank]`."""

    whole: Lazy
    placement: Placement
    devices: tuple[int, ...]

    def __post_init__(self) -> None:
        devices = list(self.devices)
        if not devices or len(set(devices)) < len(devices):
            raise InputError(f"`{self.name}` needs one or more distinct devices, not {devices}")
        if isinstance(self.placement, Split) and len(self.placement.ranges) != len(devices):
            raise InputError(
                f"`{self.name}` has {len(self.placement.ranges)} shards, but the devices are {devices}",
                hint="give one device for each shard, or split the tensor again",
            )

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def shape(self) -> Shape:
        return self.whole.shape

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def storages(self) -> frozenset[Storage]:
        return self.whole.storages

    @property
    def stored_keys(self) -> frozenset[str]:
        return self.whole.stored_keys

    @cached_property
    def shards(self) -> tuple[Lazy, ...]:
        if isinstance(self.placement, Replicated):
            return (self.whole,) * len(self.devices)
        return tuple(self.whole.cut(self.placement.dim, ranges) for ranges in self.placement.ranges)

    def shard_nbytes(self, rank: int) -> int:
        if isinstance(self.placement, Replicated):
            return self.whole.nbytes
        return self.whole.cut_nbytes(self.placement.dim, self.placement.ranges[rank])

    def is_alias_of(self, other: "Lazy | ShardedTensor") -> bool:
        return self.whole.is_alias_of(other)

    def place(self, devices: Iterable[int]) -> "ShardedTensor":
        """The same shards on other devices. Only metadata changes."""
        return replace(self, devices=tuple(devices))

    def clone(self) -> "ShardedTensor":
        """New data with the same placement. A byte that several shards hold is still copied once."""
        return replace(self, whole=self.whole.clone())
