"""The operators that read large weights."""

import torch
from torch import Tensor

from sharding.trace.ops.registry import operation


@operation(lambda weight, rows: weight.new_empty((*rows.shape, weight.shape[1])))
def look_up(weight: Tensor, rows: Tensor) -> Tensor:
    """An embedding that gives zeros for rows it lacks, so that shards by row add up to the whole."""
    held = (rows >= 0) & (rows < len(weight))
    return torch.where(held[..., None], weight[rows.clamp(0, len(weight) - 1)], 0)


@operation(lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[0])))
def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., inputs] times the transpose of weight [outputs, inputs]."""
    return (x.float() @ weight.float().T).to(x.dtype)


@operation(lambda left, right: left.new_empty((*left.shape[:-1], right.shape[-1])))
def batch_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A matmul over equal leading dimensions, which torch would merge into one."""
    return left @ right


@operation(lambda x, chosen, weight: x.new_empty((*chosen.shape, weight.shape[1])))
def linear_by_expert(x: Tensor, chosen: Tensor, weight: Tensor) -> Tensor:
    """x [..., k or 1, inputs] by the experts that chosen [..., k] names in weight [experts, outputs, inputs].

    A result means nothing where its choice is negative.
    """
    rows, result = (
        x.expand(*chosen.shape, -1).float(),
        torch.full((*chosen.shape, weight.shape[1]), torch.nan),
    )
    for expert in chosen[chosen >= 0].unique().tolist():
        result[chosen == expert] = rows[chosen == expert] @ weight[expert].float().T
    return result.to(x.dtype)
