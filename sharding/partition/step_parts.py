"""The parts of a rank's `step`, which its module calls in turn, skipping those that a call does not need."""

from dataclasses import dataclass, replace

import sympy
import torch

from sharding.ir.batch import CHOICE_TYPES, OUTPUT_TYPES, Shape
from sharding.ir.graph import CHOOSE_TOKENS, Graph, Node, Size, Value, needed_for
from sharding.partition.partitioner import Partitioned
from sharding.partition.rank_graph import RankGraph, Shard
from sharding.theta.placement import Replicated, Split
from sharding.trace.ops import look_up


@dataclass(frozen=True)
class Head:
    """What the last stage does for the wanted tokens."""

    logits: Graph  # from what the layers leave to this rank's share of the logits
    choosing: Graph  # from that share and `Choices`, but for `kept`, to `Outputs`, but for `logits`
    keeping: Graph  # from that share and `kept` to whole logits


def split_head(own: Partitioned, wanted: Value, vocabulary: int) -> tuple[Graph, Head]:
    """The layers, which run for every token, and the head. Outputs after the logits lead the layers' own."""
    further = own.program.outputs[1:]
    own = replace(own, program=replace(own.program, outputs=own.program.outputs[:1]))
    later, head = {wanted}, []
    for node in own.program.nodes:
        if later.intersection(node.operands):
            later.update(node.results)
            head.append(node)
    read = dict.fromkeys(operand for node in head for operand in node.operands if operand not in later)
    # What depends on no token, such as a constant or a weight's transpose, is no result of the layers.
    of_tokens = {value for value in own.program.inputs if not all(isinstance(it, int) for it in value.shape)}
    fixed = []
    for node in own.program.nodes:
        if of_tokens.intersection(node.operands) or any(_is_dynamic(it) for it in node.results):
            of_tokens.update(node.results)
        else:
            fixed.append(node)
    handed = tuple(it for it in read if it in of_tokens and it not in own.program.inputs)
    nodes = needed_for(own.program.outputs, [*fixed, *head])
    operands = {operand for node in nodes for operand in node.operands}
    logits = Graph(
        (*handed, *(it for it in own.program.inputs if it in operands)), nodes, own.program.outputs
    )
    results = tuple(dict.fromkeys([*further, *handed]))
    layers = Graph(own.program.inputs, needed_for(results, own.program.nodes), results)
    return layers, Head(logits, _choosing(own), _keeping(own, vocabulary))


def _is_dynamic(value: Value) -> bool:
    return not all(isinstance(size, int) for size in value.shape)


def _value(dtype: str, shape: Shape) -> Value:
    sizes: list[Size] = [
        it if isinstance(it, int) else sympy.Symbol(it, integer=True, positive=True) for it in shape
    ]
    return Value(tuple(sizes), getattr(torch, dtype))


def _choosing(own: Partitioned) -> Graph:
    rank, (share,), split = RankGraph(own.index, own.width), own.program.outputs, own.logits
    settings = {name: _value(*form) for name, form in CHOICE_TYPES.items() if name != "kept"}
    if isinstance(split, Split):
        first, ranks = rank.table([split.ranges[own.index][0][0]]), own.width
    else:
        first, ranks = rank.add(torch.ops.aten.full.default, [1], 0, shape=[1], dtype=torch.int32), 1
    results = tuple(_value(*form) for form in OUTPUT_TYPES.values())
    node = Node(CHOOSE_TOKENS, {"logits": share, "first": first, "ranks": ranks, **settings}, results)
    return Graph((share, *settings.values()), (*rank.nodes, node), results)


def _keeping(own: Partitioned, vocabulary: int) -> Graph:
    rank, (share,), kept = RankGraph(own.index, own.width), own.program.outputs, _value(*CHOICE_TYPES["kept"])
    whole = Value((*kept.shape, vocabulary), share.dtype)
    rank.shards[whole] = Shard(
        rank.add(look_up, share, kept, shape=(*kept.shape, share.shape[1])), own.logits
    )
    result = rank.take(whole, Replicated())
    return Graph((share, kept), tuple(rank.nodes), (result,))
