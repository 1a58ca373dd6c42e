"""A tensor in another float dtype."""

from dataclasses import dataclass

import numpy as np

from sharding.errors import InputError
from sharding.theta.dense import Tensor
from sharding.theta.derived import Box, DerivedStorage, Observer, blocks, in_parallel, place_of
from sharding.theta.layout import Array, DType, Shape

FLOATS = ("float32", "float16", "bfloat16")


@dataclass(eq=False)
class Cast(DerivedStorage):
    key: str
    shape: Shape
    dtype: DType
    observer: Observer
    source: Tensor

    @property
    def stored_keys(self) -> frozenset[str]:
        return self.source.stored_keys

    def fill(self, box: Box, destination: Array) -> None:
        def cast(block: Box) -> None:
            wide, place = read_wide(self.source, block), place_of(block, box, destination)
            store_narrow(self.key, wide, place)
            if ((place.astype(np.float32) != wide) & (wide == wide)).any():
                self.observer.warn_once(
                    "cast",
                    f"casting `{self.key}` and its like from {self.source.dtype} to the bundle's "
                    f"{self.dtype} loses digits; export these weights themselves to keep them",
                )

        in_parallel(cast, blocks(box))


def read_wide(source: Tensor, box: Box) -> Array:
    """A box as a new array of float32."""
    return source[tuple(slice(*it) for it in box)].read().astype(np.float32, copy=False)


def store_narrow(key: str, wide: Array, destination: Array) -> None:
    """Round to the destination's dtype. Only float16 has much less range than float32."""
    with np.errstate(over="ignore"):
        destination[...] = wide
    if destination.dtype == np.float16 and (np.isinf(destination) & np.isfinite(wide)).any():
        raise InputError(
            f"`{key}` has values of up to {np.abs(wide).max():.3g}, which float16 cannot hold",
            hint="export the model from a checkpoint in bfloat16 or float32",
        )
