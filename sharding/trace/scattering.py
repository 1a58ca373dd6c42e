"""Every scatter as one along a row, which never writes out of bounds."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharding.ir.graph import Op
from sharding.trace.ops import scatter_into

aten = torch.ops.aten

_FEW = 16
_SUM, _MEAN = 0, 1  # the modes of `embedding_bag`
_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def into_places(x: Tensor, places: Tensor, values: Tensor, how: str) -> Tensor:
    """`places` count through all of x."""
    kind = torch.float32 if x.is_floating_point() else torch.int64 if x.dtype == torch.int64 else torch.int32
    rows = x.reshape(-1).to(kind), places.reshape(-1).int(), values.expand(places.shape).reshape(-1).to(kind)
    return scatter_into(*rows, how).to(x.dtype).view(x.shape)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    whole, index, source = torch.atleast_1d(x, index, source)
    places = torch.arange(math.prod(whole.shape), dtype=torch.int32).view(whole.shape).gather(dim, index)
    values = source[tuple(slice(size) for size in index.shape)]
    if not include_self:  # any of the values will do to start a maximum or a minimum
        start = values if how in ("amax", "amin") else torch.full((), int(how == "prod"), dtype=x.dtype)
        x = into_places(x, places, start, "set")
    if how != "mean":
        return into_places(x, places, values, how)
    counts = into_places(
        torch.full(x.shape, int(include_self)), places, torch.ones((), dtype=torch.int64), "sum"
    )
    total, rounding = into_places(x, places, values, "sum"), None if x.is_floating_point() else "floor"
    return total.div(counts.clamp(min=1), rounding_mode=rounding).to(x.dtype)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str = "set") -> Tensor:
    if not isinstance(source, Tensor):
        is_last = x.dim() > 0 and dim % x.dim() == x.dim() - 1 and str(index.shape[:-1]) == str(x.shape[:-1])
        is_short = (
            is_last and all(isinstance(it.shape[-1], int) for it in (x, index)) and index.shape[-1] <= _FEW
        )
        if is_short and reduce == "set":
            return _by_comparing(x, index, torch.full((), source, dtype=x.dtype))
        source = torch.full(index.shape, source, dtype=x.dtype)
    return _scatter_reduce(x, dim, index, source, _OLD_NAMES.get(reduce, reduce))


def _by_comparing(x: Tensor, index: Tensor, filler: Tensor) -> Tensor:
    """A few places in each short row, as in a router: this is quicker to compile and to run."""
    columns = torch.arange(x.shape[-1])
    for at in range(index.shape[-1]):
        x = torch.where(index[..., at : at + 1] == columns, filler, x)
    return x.clone()


def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, **options: bool) -> Tensor:
    source = torch.atleast_1d(source)
    spread = index.view([-1 if it == dim % source.dim() else 1 for it in range(source.dim())])
    return _scatter_reduce(x, dim, spread.long().expand(source.shape), source, how, **options)


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    _sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Its other results serve training."""
    rows, count = torch.embedding(weight, indices), offsets.shape[0] - include_last_offset
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    bags = torch.searchsorted(offsets.narrow(0, 0, count), torch.arange(indices.shape[0]), right=True) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % weight.shape[0], count, bags)
    how = "sum" if mode == _SUM else "mean" if mode == _MEAN else "amax"
    result = _index_reduce(rows.new_zeros((count + 1, rows.shape[1])), 0, bags, rows, how, include_self=False)
    return result.narrow(0, 0, count), bags, bags, bags


REWRITES: dict[Op, Callable[..., Any]] = {
    **dict.fromkeys(
        [aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce], _scatter
    ),
    aten.scatter_add.default: lambda *given: _scatter(*given, reduce="sum"),
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_reduce.default: _index_reduce,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
}
