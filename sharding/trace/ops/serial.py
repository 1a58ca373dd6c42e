"""The operators that go through a row one element after another. Sorts and scatters are made of them."""

import torch
from torch import Tensor

from sharding.trace.ops.registry import like_first, operation


def _indices(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int32)


@operation(_indices)
def order_of(x: Tensor, descending: bool) -> Tensor:
    """The columns of each row by their values. Equal ones keep their order, and NaN is the largest."""
    return x.argsort(dim=-1, descending=descending, stable=True).int()


@operation(_indices)
def best_so_far(x: Tensor, largest: bool) -> Tensor:
    """For each column of a row, the column of the largest or smallest value up to it, as `cummax` has it."""
    return (x.cummax(-1) if largest else x.cummin(-1)).indices.int()


@operation(like_first)
def scatter_into(target: Tensor, places: Tensor, values: Tensor, how: str) -> Tensor:
    """All are rows. `how` is "set" or a reduction of `scatter_reduce`. A place outside does nothing."""
    inside = (places >= 0) & (places < len(target))
    given = 0, places[inside].long(), values[inside]
    return target.scatter(*given) if how == "set" else target.scatter_reduce(*given, how)


@operation(like_first)
def accumulated(x: Tensor, how: str) -> Tensor:
    """The running "sum" or "prod" of each row."""
    return (x.cumsum(-1) if how == "sum" else x.cumprod(-1)).to(x.dtype)
