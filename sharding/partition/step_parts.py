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


@dataclass(frozen=True)
class SharedHead:
    """A head in two parts, of which the second needs no weight but the table."""

    trunk: Graph  # from what the layers leave to what the table projects
    head: Head  # from that on
    table: Value


def split_head(own: Partitioned, wanted: Value, vocabulary: int) -> tuple[Graph, Head]:
    """The layers, which run for every token, and the head. Outputs after the logits lead the layers' own."""
    further = own.program.outputs[1:]
    own = replace(own, program=replace(own.program, outputs=own.program.outputs[:1]))
    handed, logits = _from(wanted, own.program)
    layers = _up_to(tuple(dict.fromkeys([*further, *handed])), own.program)
    return layers, Head(logits, _choosing(own), _keeping(own, vocabulary))


def split_at_table(head: Head, table: Value) -> SharedHead | None:
    """None if the logits need more than the table and one value, such as a bias."""
    handed, logits = _from(table, head.logits)
    if len(handed) != 1 or logits.inputs != (*handed, table):
        return None
    return SharedHead(_up_to(handed, head.logits), replace(head, logits=logits), table)


def _up_to(results: tuple[Value, ...], program: Graph) -> Graph:
    return Graph(program.inputs, needed_for(results, program.nodes), results)


def _from(first: Value, program: Graph) -> tuple[tuple[Value, ...], Graph]:
    """What depends on an input, as a graph, and the values that the rest of the program hands to that."""
    later, dependent = {first}, []
    for node in program.nodes:
        if later.intersection(node.operands):
            later.update(node.results)
            dependent.append(node)
    read = dict.fromkeys(operand for node in dependent for operand in node.operands if operand not in later)
    # What depends on no token, such as a constant or a weight's transpose, is not handed but made again.
    of_tokens = set(filter(_is_dynamic, program.inputs))
    fixed = []
    for node in program.nodes:
        if of_tokens.intersection(node.operands) or any(_is_dynamic(it) for it in node.results):
            of_tokens.update(node.results)
        elif later.isdisjoint(node.results):
            fixed.append(node)
    handed = tuple(it for it in read if it in of_tokens and it not in program.inputs)
    nodes = needed_for(program.outputs, [*fixed, *dependent])
    operands = {operand for node in nodes for operand in node.operands}
    return handed, Graph((*handed, *(it for it in program.inputs if it in operands)), nodes, program.outputs)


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
