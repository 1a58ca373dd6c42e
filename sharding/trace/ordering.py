"""Maxima with their places, sorts and searches. IREE's own lose NaN, or the order of equal values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharding.ir.graph import Op
from sharding.trace.ops import best_so_far, order_of

aten = torch.ops.aten

MOST_PICKS = 64  # of the quick `topk`, for which each takes a pass over the row
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

Pair = tuple[Tensor, Tensor]


def _comparable(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x if x.dtype == torch.int64 else x.int()


def _by_columns(columns_of: Callable[[Tensor], Tensor], x: Tensor, dim: int) -> Pair:
    """The values and the indices that a function of rows chooses along `dim`."""
    if x.dim() == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    indices = columns_of(_comparable(x).movedim(dim, -1)).movedim(-1, dim).long()
    return x.gather(dim, indices), indices


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    return _by_columns(lambda rows: order_of(rows, descending), x, dim)


def _running(largest: bool, x: Tensor, dim: int) -> Pair:
    return _by_columns(lambda rows: best_so_far(rows, largest), x, dim)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    is_quick = x.dim() > 1 and dim % x.dim() == x.dim() - 1 and isinstance(x.shape[-1], int) and largest
    if is_quick and x.dtype in _FLOATS and isinstance(k, int) and 0 < k <= MOST_PICKS:
        return NotImplemented
    return _by_columns(lambda rows: order_of(rows, largest).narrow(-1, 0, k), x, dim)


def _kept(pair: Pair, dim: int, keepdim: bool) -> Pair:
    return pair if keepdim or not pair[0].dim() else (pair[0].squeeze(dim), pair[1].squeeze(dim))


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    return _kept(_by_columns(lambda rows: order_of(rows, False).narrow(-1, k - 1, 1), x, dim), dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    def middle(rows: Tensor) -> Tensor:
        numbers = (rows == rows).sum(-1, keepdim=True)
        place = (numbers - 1).clamp(min=0) // 2
        place = place if skips_nan else torch.where(numbers < rows.shape[-1], numbers, place)
        return order_of(rows, False).gather(-1, place)

    return _kept(_by_columns(middle, x, dim), dim, keepdim)


def _extreme(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    def first(rows: Tensor) -> Tensor:
        best = rows.amax(-1, keepdim=True) if largest else rows.amin(-1, keepdim=True)
        columns = torch.arange(rows.shape[-1], dtype=torch.int32)
        return torch.where((rows == best) | (rows != rows), columns, 2**31 - 1).amin(-1, keepdim=True)

    return _kept(_by_columns(first, x, dim), dim, keepdim)


def _place_of_extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return _extreme(largest, x, dim, keepdim)[1]
    return _extreme(largest, x.reshape(-1), 0)[1].view([1] * x.dim() * keepdim)


def _amax(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """One dimension at a time, which shardc's own kernels take."""
    dims = sorted(it % max(x.dim(), 1) for it in dim or range(x.dim()))
    if not x.dim() or x.dtype == torch.bool:
        return x.int().amax(list(dim), keepdim).bool() if x.dim() else x.clone()
    if len(dim) == 1 and (keepdim or dims[0] < x.dim() - 1):
        return NotImplemented
    for each in dims:
        x = x.amax(each, keepdim=True)
    return x if keepdim else x.squeeze(dims)


def _amin(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return -(-x).amax(list(dim), keepdim) if x.is_floating_point() else ~(~x).amax(list(dim), keepdim)


def _searchsorted(
    edges: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A count, for which the edges need no order."""
    values = x[..., None] if isinstance(x, Tensor) else x
    edges = edges if edges.dim() == 1 else edges[..., None, :]
    after = edges > values if right or side == "right" else edges >= values
    return (~after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _largest_in(x: Tensor, windows: Sequence[Tensor]) -> Pair:
    """For each of the last dimensions, [count, size] lists the places of each window."""
    area = x.shape[-len(windows) :]
    places = torch.arange(math.prod(area)).view(area).expand(x.shape)
    for dim, own in reversed(list(enumerate(windows, x.dim() - len(windows)))):
        x, places = (it.index_select(dim, own.flatten()).unflatten(dim, own.shape) for it in (x, places))
        best = _extreme(True, x, dim + 1, keepdim=True)[1]
        x, places = x.amax(dim + 1), places.gather(dim + 1, best).squeeze(dim + 1)
    return x, places


def _adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> Pair:
    def windows(length: int, count: int) -> Tensor:
        steps, longest = torch.arange(count)[:, None], (length + count - 1) // count + 1
        last = ((steps + 1) * length + count - 1) // count - 1
        return torch.minimum(steps * length // count + torch.arange(longest), last)

    return _largest_in(x, list(map(windows, x.shape[-len(sizes) :], sizes)))


def _max_pool(
    dims: int,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Pair:
    def windows(length: int, size: int, stride: int, pad: int, gap: int) -> Tensor:
        reach = length + 2 * pad - gap * (size - 1) - 1
        count = (
            torch.sym_min(reach + stride - 1, length + pad - 1) // stride if ceil_mode else reach // stride
        )
        taps = torch.arange(count + 1)[:, None] * stride - pad + torch.arange(size) * gap
        # A tap in the padding repeats the nearest one inside.
        return torch.where(taps < 0, taps % gap, torch.minimum(taps, length - 1 - (length - 1 - taps) % gap))

    settings = ((list(it) * dims)[:dims] for it in (sizes, strides or sizes, padding, dilation))
    return _largest_in(x, list(map(windows, x.shape[-dims:], *settings)))


REWRITES: dict[Op, Callable[..., Any]] = {
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _topk,
    aten.kthvalue.default: _kthvalue,
    aten.median.dim: partial(_median, False),
    aten.median.default: lambda x: _median(False, x.reshape(-1), 0)[0],
    aten.nanmedian.dim: partial(_median, True),
    aten.nanmedian.default: lambda x: _median(True, x.reshape(-1), 0)[0],
    aten.cummax.default: partial(_running, True),
    aten.cummin.default: partial(_running, False),
    aten.max.dim: partial(_extreme, True),
    aten.min.dim: partial(_extreme, False),
    aten.argmax.default: partial(_place_of_extreme, True),
    aten.argmin.default: partial(_place_of_extreme, False),
    aten.amax.default: _amax,
    aten.amin.default: _amin,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.searchsorted.Tensor: _searchsorted,
    aten.searchsorted.Scalar: _searchsorted,
    aten.bucketize.Tensor: lambda x, edges, **options: _searchsorted(edges, x, **options),
    aten.max_pool2d_with_indices.default: partial(_max_pool, 2),
    aten.max_pool3d_with_indices.default: partial(_max_pool, 3),
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.adaptive_max_pool3d.default: _adaptive_max_pool,
}
