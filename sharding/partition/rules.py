"""How each node runs on shards. A rule returns False where it does not apply."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from sharding.ir.graph import FROM_EXPERTS, OWN_PART, Collective, Node, Op, Value, leaves
from sharding.ir.paging import HEADS_DIM
from sharding.ir.source_location import refusal
from sharding.partition.indices import held_by_rank, is_disjoint, reshaped, split_of
from sharding.partition.pending_sums import keep_pending, whole_experts
from sharding.partition.rank_graph import Partial, Pending, RankGraph, Shard
from sharding.partition.split_cache import over_split_cache
from sharding.theta.placement import Placement, Replicated, Split
from sharding.trace.ops import (
    indexed_attention,
    linear_by_expert,
    look_up,
    paged_attention,
    read_slots,
    write_cache,
    write_slots,
)
from sharding.trace.sharding_rules import SUMMED, sharding_rule

aten = torch.ops.aten


def place(node: Node, rank: RankGraph) -> None:
    if over_split_cache(node, rank):
        return
    special = _SPECIAL.get(node.op)
    if not (keep_pending(node, rank) or (special and special(node, rank)) or _follow_a_split(node, rank)):
        rank.emit(node, rank.take_all(node, {}), Replicated(), None)


def _follow_a_split(node: Node, rank: RankGraph) -> bool:
    """Keep one operand's split, a weight's if possible, and cut the others to match."""
    rule_of = sharding_rule(node)
    splits = [
        (name, value, split)
        for name in rule_of
        for value in leaves([node.arguments[name]])
        if isinstance(value, Value) and isinstance(split := rank.placement(value), Split)
    ]
    for name, leader, split in sorted(splits, key=lambda item: not _is_static(item[1])):
        becomes = rule_of[name][split.dim]
        if becomes is None or (becomes == SUMMED and not is_disjoint(split, leader.shape[split.dim])):
            continue
        wanted = {
            other: replace(split, dim=dims.index(becomes))
            for other, dims in rule_of.items()
            if becomes in dims
        } | {name: split}  # a sum may take several of its dimensions
        arguments = rank.take_all(node, wanted)
        placement = replace(split, dim=becomes) if isinstance(becomes, int) else Partial()
        if node.op is aten.expand.default:
            arguments["size"] = list(rank.local_shape(node.results[0].shape, placement))
        cause = next(value for other, value, own in splits if own == wanted.get(other))
        rank.emit(node, arguments, placement, cause)
        return True
    return False


def _is_static(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.shape)


def _view(node: Node, rank: RankGraph) -> bool:
    source, shape = node.arguments["self"], node.results[0].shape
    split = rank.placement(source)
    if not isinstance(split, Split) or not (placement := reshaped(split, source.shape, shape)):
        return False
    arguments = {"self": rank.take(source, split), "size": list(rank.local_shape(shape, placement))}
    rank.emit(node, arguments, placement, source)
    return True


def _slice_of_split(node: Node, rank: RankGraph) -> bool:
    """A section of a fused result, of which every rank holds a part."""
    source, dim, start, stop, step = node.arguments.values()
    split = rank.placement(source)
    if not isinstance(split, Split) or dim % len(source.shape) != split.dim:
        return False
    if not all(isinstance(it, int | None) for it in (start, stop, step, source.shape[split.dim])):
        return False
    taken, held = np.arange(source.shape[split.dim])[start:stop:step], held_by_rank(split)
    places = [np.flatnonzero(np.isin(items, taken)) for items in held]
    if not all(len(own) and (np.diff(own) == step).all() for own in places):
        return False
    kept = [np.searchsorted(taken, items[own]) for items, own in zip(held, places, strict=True)]
    own = places[rank.index]
    arguments = rank.take_all(node, {"self": split}) | {"start": int(own[0]), "end": int(own[-1]) + 1}
    rank.emit(node, arguments, split_of(split.dim, kept, len(taken)), source)
    return True


def _join_splits(node: Node, rank: RankGraph) -> bool:
    """Sections that are each split by themselves, or whole, put side by side."""
    shape, placements = node.results[0].shape, list(map(rank.placement, node.operands))
    dim, splits = node.arguments["dim"] % len(shape), [it for it in placements if isinstance(it, Split)]
    if not splits or any(it.dim != dim for it in splits) or not isinstance(shape[dim], int):
        return False
    sections, offset = [], 0
    for value, placement in zip(node.operands, placements, strict=True):
        held = (
            held_by_rank(placement)
            if isinstance(placement, Split)
            else [np.arange(value.shape[dim])] * rank.width
        )
        sections.append([items + offset for items in held])
        offset += value.shape[dim]
    joined = split_of(dim, [np.concatenate(own) for own in zip(*sections, strict=True)], offset)
    arguments = {"tensors": list(map(rank.take, node.operands, placements)), "dim": dim}
    rank.emit(node, arguments, joined, node.operands[placements.index(splits[0])])
    return True


def _mean_of_split(node: Node, rank: RankGraph) -> bool:
    """As in a norm over all heads. An index that several ranks hold counts for a share on each."""
    source, dims = node.arguments["self"], node.arguments["dim"] or ()
    split, last = rank.placement(source), len(source.shape) - 1
    if not isinstance(split, Split) or [dim % (last + 1) for dim in dims] != [last] or split.dim != last:
        return False
    if not isinstance(size := source.shape[last], int):
        return False
    held, local = held_by_rank(split), rank.take(source, split)
    counts = rank.table((np.bincount(np.concatenate(held))[held[rank.index]] * size).tolist())
    shares = rank.add(aten.div.Tensor, rank.convert(local, torch.float32), counts, shape=local.shape)
    summing = replace(node, op=aten.sum.dim_IntList)
    rank.emit(summing, {**node.arguments, "self": shares, "dtype": node.results[0].dtype}, Partial(), source)
    return True


def _look_up_by_row(node: Node, rank: RankGraph) -> bool:
    weight = node.arguments["weight"]
    split = rank.placement(weight)
    if not _owns_whole_rows(split, weight) or not weight.dtype.is_floating_point:
        return False
    assert isinstance(split, Split)
    if any(len(ranges) > 1 for ranges in split.ranges):
        return False
    arguments = rank.take_all(node, {"weight": split})
    rows, ((first, _),) = arguments["rows"], split.ranges[rank.index]
    offset = rank.add(aten.view.default, rank.table([first]), [], shape=[])
    arguments["rows"] = rank.add(aten.sub.Tensor, rows, offset, shape=rows.shape)
    rank.emit(node, arguments, Partial(), weight)
    return True


def _owns_whole_rows(placement: Placement, weight: Value) -> bool:
    return isinstance(placement, Split) and placement.dim == 0 and is_disjoint(placement, weight.shape[0])


def _at_the_state(node: Node, rank: RankGraph) -> bool:
    """State never moves: what is written comes to it, and what is read stays with it."""
    state = node.operands[0]
    placement = rank.placement(state)
    floats = [
        name for name, it in node.arguments.items() if isinstance(it, Value) and it.dtype.is_floating_point
    ]
    rank.emit(node, rank.take_all(node, dict.fromkeys(floats, placement)), placement, state)
    return True


def _attention(node: Node, rank: RankGraph) -> bool:
    """Each rank attends with query heads whose keys it holds: those that it has already, if it can."""
    queries, cache, table = (node.arguments[name] for name in ("queries", "cache", "kv_head_of"))
    kv_head_of = rank.constants[table].data.numpy()
    cached, placement = rank.placement(cache), rank.placement(queries)
    kv_heads = (
        held_by_rank(cached)
        if isinstance(cached, Split)
        else [np.arange(cache.shape[HEADS_DIM])] * rank.width
    )
    heads = [np.flatnonzero(np.isin(kv_head_of, held)) for held in kv_heads]
    leader = cache
    if isinstance(placement, Split) and placement.dim == HEADS_DIM:
        own = held_by_rank(placement)
        if all(np.isin(mine, possible).all() for mine, possible in zip(own, heads, strict=True)):
            heads, leader = own, queries
    placement = split_of(HEADS_DIM, heads, len(kv_head_of))
    by_head = replace(placement, dim=0) if isinstance(placement, Split) else placement
    biases = dict.fromkeys(["sinks", "key_bias", "distance_bias"], by_head)
    chosen = node.arguments.get("chosen")
    by_kv_head = {"chosen": cached} if chosen and chosen.shape[HEADS_DIM] > 1 else {}
    arguments = rank.take_all(node, {"queries": placement, "cache": cached, **biases, **by_kv_head})
    if rank.width > 1:
        local = np.searchsorted(kv_heads[rank.index], kv_head_of[heads[rank.index]])
        arguments["kv_head_of"] = rank.table(local.tolist())
    rank.emit(node, arguments, placement, leader)
    return True


def _from_experts(node: Node, rank: RankGraph) -> bool:
    """Each rank hears from some of the expert devices."""
    rank.emit(node, rank.take_all(node, {}), Partial() if rank.width > 1 else Replicated(), None)
    return True


def _own_part(node: Node, rank: RankGraph) -> bool:
    """Expert devices exchange nothing among themselves."""
    (value,) = node.operands
    is_pending = isinstance(rank.shards[value].placement, Pending)
    if any(isinstance(it.op, Collective) for it in rank.nodes) or (rank.width > 1 and not is_pending):
        cause = "its experts need one another's results, so they cannot lie on several expert devices"
        raise refusal(cause, node.location, "give `experts` one device")
    rank.shards[node.results[0]] = Shard(rank.part_of_sum(value), Replicated())
    return True


_SPECIAL: dict[Op, Callable[[Node, RankGraph], bool]] = {
    aten.view.default: _view,
    aten.slice.Tensor: _slice_of_split,
    look_up: _look_up_by_row,
    linear_by_expert: whole_experts,
    aten.cat.default: _join_splits,
    FROM_EXPERTS: _from_experts,
    OWN_PART: _own_part,
    aten.mean.dim: _mean_of_split,
    **dict.fromkeys([write_cache, read_slots, write_slots], _at_the_state),
    **dict.fromkeys([paged_attention, indexed_attention], _attention),
}
