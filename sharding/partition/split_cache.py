"""The operators on a cache that is split by tokens.

Every rank attends with all heads to the keys that it holds. The ranks then weigh their results by the
softmax's denominators, and add them up. A node gets a further argument, `first_slot`, for the kernels.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from sharding.ir.graph import ALL_GATHER, Node, Value, resized
from sharding.ir.paging import HEADS_DIM, LOG_COLUMNS, is_by_tokens
from sharding.partition.rank_graph import Partial, RankGraph, Shard
from sharding.theta.placement import Placement, Replicated, Split
from sharding.trace.ops import choose_keys, indexed_attention, paged_attention, write_cache

aten = torch.ops.aten


def over_split_cache(node: Node, rank: RankGraph) -> bool:
    if node.op not in (write_cache, paged_attention, indexed_attention, choose_keys):
        return False
    cache = node.arguments["cache"]
    if not (isinstance(split := rank.placement(cache), Split) and is_by_tokens(split)):
        return False
    slots, warnings = [own for (own,) in split.ranges], len(rank.gathers)
    arguments = rank.take_all(
        node.with_arguments(sinks=None) if "sinks" in node.arguments else node, {"cache": split}
    )
    arguments["first_slot"] = rank.table([slots[rank.index][0]])
    del rank.gathers[warnings:]  # no other split would spare them
    if node.op is write_cache:
        rank.emit(node, arguments, split, cache)
    elif node.op is choose_keys:
        rank.emit(node, arguments | {"slots_by_rank": slots}, Replicated(), None)
    else:
        _attend(node, rank, arguments, Counter(slots)[slots[rank.index]])
    return True


def _attend(node: Node, rank: RankGraph, arguments: dict[str, Any], holders: int) -> None:
    """So many `holders` have this rank's keys, in a stage of more ranks than a page has tokens."""
    result, queries = node.results[0], node.arguments["queries"]
    own, logarithm = _partial_attention(node, rank, arguments)
    if holders > 1:
        logarithm = _apply(rank, aten.sub.Tensor, logarithm, torch.tensor(holders).log().item())
    whole = _log_sum_exp(rank, logarithm)
    weight = _apply(rank, aten.exp.default, _apply(rank, aten.sub.Tensor, logarithm, whole))
    total, of_all = replace(own), replace(whole)
    rank.shards[total] = Shard(_apply(rank, aten.mul.Tensor, own, weight), Partial())
    rank.shards[of_all] = Shard(whole, Replicated())

    heads = rank.placement(queries)
    heads = heads if isinstance(heads, Split) and heads.dim == HEADS_DIM else Replicated()
    mixed, cause = rank.take(total, heads), rank.shards[queries].cause
    if sinks := node.arguments.get("sinks"):
        mixed = _with_sinks(rank, mixed, rank.take(of_all, heads), sinks, heads)
    rank.shards[result] = Shard(rank.convert(mixed, result.dtype), heads, cause)
    if node.op is indexed_attention:
        rank.shards[node.results[1]] = Shard(rank.take(of_all, heads), heads, cause)


def _apply(rank: RankGraph, op: Any, first: Value, *others: Value | float) -> Value:
    return rank.add(op, first, *others, shape=first.shape)


def _partial_attention(node: Node, rank: RankGraph, arguments: dict[str, Any]) -> tuple[Value, Value]:
    """In float32: its result, and the logarithm of its denominator."""
    if node.op is indexed_attention:
        own, logarithm = results = tuple(map(replace, node.results))
        rank.nodes.append(replace(node, arguments=arguments, results=results))
        return rank.convert(own, torch.float32), logarithm
    shape = node.results[0].shape
    both = Value(resized(shape, 3, (width := shape[3]) + LOG_COLUMNS), torch.float32)
    rank.nodes.append(replace(node, arguments=arguments, results=(both,)))
    return (
        rank.add(aten.slice.Tensor, both, 3, 0, width, shape=shape),
        rank.add(aten.slice.Tensor, both, 3, width, width + 1, shape=resized(shape, 3, 1)),
    )


def _log_sum_exp(rank: RankGraph, own: Value) -> Value:
    """Over the ranks. One without keys gives a very low number, which is finite."""
    stacked = rank.add(ALL_GATHER, own, shape=(rank.width, *own.shape[1:3]))
    beside = rank.add(aten.permute.default, stacked, [1, 2, 0], shape=(*own.shape[1:3], rank.width))
    beside = rank.add(aten.view.default, beside, [1, *beside.shape], shape=(1, *beside.shape))
    largest = rank.add(aten.amax.default, beside, [3], True, shape=own.shape)
    weights = _apply(rank, aten.exp.default, _apply(rank, aten.sub.Tensor, beside, largest))
    total = rank.add(aten.sum.dim_IntList, weights, [3], True, shape=own.shape)
    return _apply(rank, aten.add.Tensor, largest, _apply(rank, aten.log.default, total))


def _with_sinks(rank: RankGraph, mixed: Value, logarithm: Value, sinks: Value, heads: Placement) -> Value:
    """A sink takes its share once, after the ranks' parts are joined."""
    own = rank.take(sinks, replace(heads, dim=0) if isinstance(heads, Split) else heads)
    column = rank.add(aten.view.default, rank.convert(own, torch.float32), [-1, 1], shape=(*own.shape, 1))
    kept = _apply(rank, aten.sigmoid.default, _apply(rank, aten.sub.Tensor, logarithm, column))
    return _apply(rank, aten.mul.Tensor, mixed, kept)
