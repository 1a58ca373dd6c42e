"""The rules that put off a sum across the ranks, so that several sums become one, or a smaller one."""

import numpy as np
import torch

from sharding.ir.graph import Node, Value, map_operands
from sharding.partition.indices import held_by_rank, is_disjoint
from sharding.partition.rank_graph import ByExpert, Partial, Pending, RankGraph
from sharding.theta.placement import Replicated, Split
from sharding.trace.ops import look_up
from sharding.trace.sharding_rules import sharding_rule

aten = torch.ops.aten

_ADDING = {aten.add.Tensor, aten.sub.Tensor}
_LINEAR_IN_FIRST = {
    *(aten.view.default, aten.permute.default, aten.clone.default, aten._to_copy.default),
    *(aten.sum.dim_IntList, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar),
}


def keep_pending(node: Node, rank: RankGraph) -> bool:
    pending = [it for it in node.operands if isinstance(rank.shards[it].placement, Pending)]
    if not pending or any(isinstance(rank.placement(it), Split) for it in node.operands):
        return False
    return _row_by_row(node, rank) or _linearly(node, rank, pending)


def _row_by_row(node: Node, rank: RankGraph) -> bool:
    """What keeps each choice's row to itself can run on the rows that a rank has."""
    held = {
        it: placement for it in node.operands if isinstance(placement := rank.shards[it].placement, ByExpert)
    }
    if len(set(held.values())) != 1 or len(node.results) != 1:
        return False
    placement, rule_of = next(iter(held.values())), sharding_rule(node)
    rows = placement.numbers.shape
    for name, argument in node.arguments.items():
        for value in (
            it for it in (argument if isinstance(argument, list) else [argument]) if isinstance(it, Value)
        ):
            dims = rule_of.get(name, [])
            if value in held and not (
                dims and all(dims[at] == at or size == 1 for at, size in enumerate(rows))
            ):
                return False
    if node.results[0].shape[:-1] != rows:
        return False
    arguments = map_operands(
        node.arguments, lambda it: rank.shards[it].value if it in held else rank.take(it, Replicated())
    )
    rank.emit(node, arguments, placement, None)
    return True


def _linearly(node: Node, rank: RankGraph, pending: list[Value]) -> bool:
    if node.op in _ADDING:
        is_linear = len(pending) == 2
    else:
        is_linear = node.op in _LINEAR_IN_FIRST and (
            node.op is aten.mul.Tensor or pending[0] is node.operands[0]
        )
        pending = pending[:1]
    result = node.results[0]
    grows = (node.op in _ADDING or len(node.operands) > 1) and any(it.shape != result.shape for it in pending)
    # A sum that something else needs too would be added up twice.
    if (
        not is_linear
        or grows
        or not result.dtype.is_floating_point
        or any(rank.uses[it] > 1 for it in pending)
    ):
        return False
    arguments = map_operands(
        node.arguments, lambda it: rank.part_of_sum(it) if it in pending else rank.take(it, Replicated())
    )
    rank.emit(node, arguments, Partial(), None)
    return True


def whole_experts(node: Node, rank: RankGraph) -> bool:
    x, chosen, weight = node.operands
    split = rank.placement(weight)
    if not isinstance(split, Split) or split.dim != 0 or not is_disjoint(split, weight.shape[0]):
        return False
    if (chosen, split) not in rank.expert_numbers:
        rank.expert_numbers[chosen, split] = _own_numbers(
            rank, rank.take(chosen, Replicated()), split, weight.shape[0]
        )
    placement = ByExpert(rank.expert_numbers[chosen, split])
    rows = rank.shards[x].value if rank.shards[x].placement == placement else rank.take(x, Replicated())
    rank.emit(
        node, {"x": rows, "chosen": placement.numbers, "weight": rank.take(weight, split)}, placement, weight
    )
    return True


def _own_numbers(rank: RankGraph, chosen: Value, split: Split, experts: int) -> Value:
    own_number = np.full(experts, -1)
    own_number[held_by_rank(split)[rank.index]] = range(split.size(rank.index))
    table = rank.add(aten.view.default, rank.table(own_number.tolist()), [-1, 1], shape=[experts, 1])
    numbers = rank.add(look_up, table, chosen, shape=[*chosen.shape, 1])
    return rank.add(aten.view.default, numbers, list(chosen.shape), shape=chosen.shape)
