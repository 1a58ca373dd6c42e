"""Operators that IREE lacks or computes wrongly, in terms of those that shardc lowers itself."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharding.ir.graph import Op
from sharding.trace.ops import accumulated
from sharding.trace.scattering import into_places

aten = torch.ops.aten


def _reduced_whole(op: Op, x: Tensor, dim: Sequence[int] | None = None, *rest: Any, **options: Any) -> Any:
    """With its dimensions named, as every later step expects."""
    if not x.dim():
        return x.to(options.get("dtype") or (x.dtype if x.is_floating_point() else torch.int64)).clone()
    return NotImplemented if dim else op(x, list(range(x.dim())), *rest, **options)


def _running(how: str, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    rows = torch.atleast_1d(x.float() if x.is_floating_point() else x if x.dtype == torch.int32 else x.long())
    return accumulated(rows.movedim(dim, -1), how).movedim(-1, dim).to(x.dtype).reshape(x.shape)


def _matmul(x: Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    running = _running("prod", x, dim, dtype=dtype)
    last = running.select(dim, -1) if x.dim() else running
    return last.unsqueeze(dim) if keepdim and x.dim() else last


def _any(x: Tensor, dim: list[int] | int | None = None, keepdim: bool = False) -> Tensor:
    truths = x != 0
    found = truths if dim in ([], ()) else truths.float().amax(() if dim is None else dim, keepdim) > 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide, dims = x.float(), list(dim or range(x.dim()))
    count = math.prod(x.shape[it] for it in dims) if x.dim() else 1
    centred, freedom = wide - wide.mean(dims, keepdim=True), count - (1 if correction is None else correction)
    variance = (centred * centred).sum(dims, keepdim) / torch.full((), freedom, dtype=torch.float32).clamp(
        min=0
    )
    return variance.to(x.dtype), wide.mean(dims, keepdim).to(x.dtype)


def _norm(
    x: Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    sizes, dims = x.float().abs(), list(dim or range(x.dim()))
    if math.isinf(ord):
        norm = sizes.amax(dims, keepdim) if ord > 0 else sizes.amin(dims, keepdim)
    else:
        norm = (
            (sizes**ord).sum(dims, keepdim) ** (1 / ord) if ord else (sizes != 0).float().sum(dims, keepdim)
        )
    result: Tensor = norm.to(dtype or x.dtype)
    return result


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    below = x.float() - x.float().amax(dim, keepdim=True)
    logarithms: Tensor = below - below.exp().sum(dim, keepdim=True).log()
    return logarithms.to(torch.float32 if half_to_float else x.dtype)


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.reshape(1)[:size].clone()
    dim %= x.dim()
    windows = torch.arange((x.shape[dim] - size) // step + 1)[:, None] * step + torch.arange(size)
    return torch.unflatten(x.index_select(dim, windows.flatten()), dim, windows.shape).movedim(dim + 1, -1)


def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    places = torch.arange(math.prod(x.shape)).view(x.shape).diagonal(offset, dim1, dim2)
    return into_places(x, places, values, "set")


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    longer, shorter = torch.maximum(x.abs(), y.abs()).float(), torch.minimum(x.abs(), y.abs())
    length = torch.where(longer == 0, 0, longer * (1 + (shorter / longer) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(torch.result_type(x, y))


def _clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


def _round(x: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return ((x.float() * unit).round() / unit if decimals > 0 else (x.float() / unit).round() * unit).to(
        x.dtype
    )


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Any:
    """A transposed one is a plain one with the kernel turned round, over x with zeros put between."""
    if not transposed:
        return NotImplemented
    dims = list(range(2, x.dim()))
    settings = ((list(it) * len(dims))[: len(dims)] for it in (stride, padding, dilation, extra))
    for dim, step, pad, gap, more in zip(dims, *settings, strict=True):
        after, reach = [0, 0] * (x.dim() - dim - 1), gap * (weight.shape[dim] - 1) - pad
        x = torch.constant_pad_nd(x.unsqueeze(dim + 1), [*after, 0, step - 1]).flatten(dim, dim + 1)
        x = torch.constant_pad_nd(x, [*after, reach, reach + more - step + 1])
    turned = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(dims)
    return torch.convolution(
        x, turned, bias, [1] * len(dims), [0] * len(dims), dilation, False, [0] * len(dims), groups
    )


def _cdist(x: Tensor, y: Tensor, p: float, _: int | None) -> Tensor:
    return _norm(x[..., None, :] - y[..., None, :, :], p, [-1])


REWRITES: dict[Op, Callable[..., Any]] = {
    aten.sum.dim_IntList: partial(_reduced_whole, aten.sum.dim_IntList),
    aten.mean.dim: partial(_reduced_whole, aten.mean.dim),
    aten.sum.default: lambda x, dtype=None: x.sum(None, dtype=dtype),
    aten.mean.default: lambda x, dtype=None: x.mean(None, dtype=dtype),
    **dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], _any),
    aten.cumsum.default: partial(_running, "sum"),
    aten.cumprod.default: partial(_running, "prod"),
    aten.prod.dim_int: _matmul,
    aten.prod.default: lambda x, dtype=None: _matmul(x.reshape(-1), 0, dtype=dtype),
    aten.var_mean.correction: _var_mean,
    aten.var.correction: lambda *given, **options: _var_mean(*given, **options)[0],
    aten.linalg_vector_norm.default: _norm,
    aten.dist.default: lambda x, y, p=2: _norm(x - y, p),
    aten._cdist_forward.default: _cdist,
    aten._log_softmax.default: _log_softmax,
    aten.floor_divide.default: lambda x, y: torch.div(x, y, rounding_mode="floor"),
    aten.convolution.default: _convolution,
    aten.unfold.default: _unfold,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.hypot.default: _hypot,
    aten.clamp.Tensor: _clamp,
    aten.round.decimals: _round,
    aten.addmv.default: lambda bias, x, y, beta=1, alpha=1: x @ y * alpha + (bias * beta if beta else 0),
}
