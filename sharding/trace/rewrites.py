"""Operators in terms of simpler ones, so that the partitioner and the compiler see few kinds."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharding.ir.graph import Op
from sharding.trace import further_ops, indexing, ordering, scattering
from sharding.trace.ops import batch_matmul, linear, look_up, whole_attention
from sharding.trace.torch_private import (
    check,
    core_decompositions,
    decomposition_of,
    further_decompositions,
    schema_of,
    statically_known_true,
    without_top_mode,
)

aten = torch.ops.aten

_WIDEST_HEAD = 1024

_WORKING = {torch.float64: torch.float32} | dict.fromkeys([torch.int8, torch.uint8, torch.int16], torch.int32)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(x, weight.t()) if weight.dim() < 2 or not x.is_floating_point() else linear(x, weight)
    return product if bias is None else product + bias


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.dim() == 1:
        return (left * right).sum(-1).to(left.dtype)
    if left.dim() == 1:
        return _matmul(left[None], right).squeeze(-2)
    check(left.shape[-1] == right.shape[-2], lambda: f"cannot multiply {left.shape} by {right.shape}")
    if right.dim() == 2 and left.is_floating_point():
        return linear(left, right.t())
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return batch_matmul(left.expand(*batch, -1, -1), right.expand(*batch, -1, -1))


def _add_product(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not left.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    product = _matmul(left, right) if alpha == 1 else _matmul(left, right) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _has_plain_heads(*tensors: Tensor) -> bool:
    """Whether they are [batch, heads, length, width], of a fixed width and with no broadcasting."""
    return all(
        it.dim() == 4
        and it.dtype == tensors[0].dtype != torch.float64
        and isinstance(it.shape[3], int)
        and 0 < it.shape[3] <= _WIDEST_HEAD
        and all(map(statically_known_true, map(operator.eq, it.shape[:2], tensors[0].shape[:2])))
        for it in tensors
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise ValueError("attention with dropout is random; pass dropout_p=0 outside training")
    if enable_gqa:
        group = query.shape[-3] // key.shape[-3]
        key, value = (
            t.unsqueeze(-3).expand(*t.shape[:-2], group, -1, -1).flatten(-4, -3) for t in (key, value)
        )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if _has_plain_heads(query, key, value) and isinstance(scale, int | float):
        mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.dim())]
        return whole_attention(query, key, value, mask, float(scale))
    scores = _matmul(query.float(), key.float().mT) * scale
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # As in torch, a query that may see nothing gets zeros.
    shares = (scores - scores.amax(-1, keepdim=True).clamp(min=torch.finfo().min)).exp()
    total = shares.sum(-1, keepdim=True).clamp(min=torch.finfo().tiny)
    return (_matmul(shares, value.float()) / total).to(query.dtype)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    centred = x.float() - x.float().mean(list(range(-len(shape), 0)), keepdim=True)
    return _affine(_rms_norm(centred, shape, None, eps), weight, bias).to(x.dtype)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    wide = x.float()
    spread = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    result = wide * (spread + (torch.finfo().eps if eps is None else eps)).rsqrt()
    return _affine(result, weight, None).to(x.dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    _: float,
    eps: float,
    *__: Any,
) -> Tensor:
    by_channel = [-1, *[1] * (x.dim() - 2)]
    if training or mean is None or variance is None:
        variance, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())], correction=0)
    result = (x.float() - mean.view(by_channel)) * (variance.float() + eps).rsqrt().view(by_channel)
    return _affine(result, *(None if it is None else it.view(by_channel) for it in (weight, bias))).to(
        x.dtype
    )


def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    result, by_channel = (
        _layer_norm(rows.float(), rows.shape[-1:], eps=eps).view(x.shape),
        [-1, *[1] * (x.dim() - 2)],
    )
    return _affine(result, *(None if it is None else it.view(by_channel) for it in (weight, bias))).to(
        x.dtype
    )


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shares = (x.float() - x.float().amax(dim, keepdim=True)).exp()
    return (shares / shares.sum(dim, keepdim=True)).to(torch.float32 if half_to_float else x.dtype)


def _power_by_number(x: Tensor, power: Any) -> Any:
    if x.dtype != (dtype := torch.result_type(x, power)):
        return x.to(dtype) ** power
    if not isinstance(power, int | float):
        return x ** torch.full((), power, dtype=dtype)
    if power % 1 != 0 or (power < 0 and not x.is_floating_point()):
        return _widened(aten.pow.Tensor_Scalar, x, power)
    if power == 2:
        return x * x
    if power < 2:
        return torch.ones_like(x) if power == 0 else x.clone() if power == 1 else (x**-power).reciprocal()
    wide = x.float() if x.is_floating_point() else x
    half = wide ** (int(power) // 2)
    return (half * half * wide if power % 2 else half * half).to(dtype)


def _pool_whole(x: Tensor, sizes: Sequence[int]) -> Any:
    """torch's own way to one value for each channel goes through `as_strided`."""
    if all(size == 1 for size in sizes):
        return x.mean(list(range(-len(sizes), 0)), keepdim=True)
    return (aten._adaptive_avg_pool2d if len(sizes) == 2 else aten._adaptive_avg_pool3d)(x, sizes)


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """torch's own way joins along a dimension that may be dynamic, or split."""
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(repeats) - x.dim())]
    for dim, count in enumerate(repeats):
        if not indexing.is_one(count):
            x = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]).flatten(dim, dim + 1)
    return x.clone()


def _filled_like(x: Tensor, fill_value: Any = 0, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(x.shape, fill_value, dtype=dtype or x.dtype)


def _empty(shape: Sequence[int], *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    return torch.full(shape, 0.0, dtype=dtype)


def _copy(target: Tensor, source: Tensor, *_: Any) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


_OWN: dict[Op, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _add_product,
    aten.baddbmm.default: _add_product,
    aten.embedding.default: lambda weight, rows, *_: look_up(weight, rows),
    aten.scaled_dot_product_attention.default: _attention,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
    aten.batch_norm.default: _batch_norm,
    aten.group_norm.default: _group_norm,
    aten._softmax.default: _softmax,
    aten.pow.Tensor_Scalar: _power_by_number,
    aten.pow.Scalar: lambda base, power: torch.full((), base, dtype=torch.result_type(base, power)) ** power,
    aten.adaptive_avg_pool2d.default: _pool_whole,
    aten.adaptive_avg_pool3d.default: _pool_whole,
    aten.index.Tensor: indexing.index,
    aten.index_put.default: indexing.index_put,
    aten.roll.default: indexing.roll,
    aten.constant_pad_nd.default: indexing.crop_before_padding,
    aten.split_with_sizes.default: _split,
    aten.stack.default: _stack,
    aten.repeat.default: _repeat,
    aten.full_like.default: _filled_like,
    aten.empty_like.default: _filled_like,
    aten.fill.Scalar: _filled_like,
    aten.fill.Tensor: _copy,
    aten.copy.default: _copy,
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty,
    aten.new_empty.default: lambda x, shape, dtype=None, **_: _empty(shape, dtype=dtype or x.dtype),
}
# torch's rewrites of these go wrong at an edge, and shardc has a kernel for each.
_KEPT = {aten.trunc, aten.hardtanh, aten.copysign, aten.signbit}
_REWRITES = {
    op: it for op, it in core_decompositions().items() if getattr(op, "overloadpacket", None) not in _KEPT
}
_REWRITES |= (
    further_decompositions([aten.grid_sampler_2d, aten.eye])
    | ordering.REWRITES
    | scattering.REWRITES
    | further_ops.REWRITES
    | _OWN
)


def _widened(op: Op, *given: Any, **options: Any) -> Any:
    """shardc's elementwise kernels take no narrow integers, and float64 is computed in float32 anyway."""
    if not any(isinstance(it, Tensor) and it.dtype in _WORKING for it in given):
        return NotImplemented
    with without_top_mode():
        like = op(*given, **options)
    wider = (it.to(_WORKING.get(it.dtype, it.dtype)) if isinstance(it, Tensor) else it for it in given)
    return op(*wider, **options).to(like.dtype) if isinstance(like, Tensor) else NotImplemented


def rewrite_of(op: Op) -> Callable[..., Any] | None:
    """A function that computes `op` from other operators, or returns NotImplemented."""
    if schema_of(op).is_mutable:
        return decomposition_of(op)
    is_elementwise = torch.Tag.pointwise in op.tags and op is not aten.clone.default
    return _REWRITES.get(op) or decomposition_of(op) or (partial(_widened, op) if is_elementwise else None)
