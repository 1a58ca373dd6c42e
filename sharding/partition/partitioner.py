"""Derives each rank's program from the placements of a program's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from sharding.ir.graph import Constant, Graph, LayerCall, Node, Size, Value, needed_for
from sharding.partition.indices import held_by_rank, split_of
from sharding.partition.rank_graph import Gather, RankGraph, Shard
from sharding.partition.rules import place
from sharding.partition.stages import StageGraph
from sharding.theta.placement import Placement, Replicated, Split


@dataclass(frozen=True)
class Partitioned:
    program: Graph  # the stage's inputs and outputs, in the same order
    gathers: tuple[Gather, ...]  # those that a better split would spare
    index: int
    width: int
    logits: Placement  # of that output, where there is one; all others are whole


@dataclass(frozen=True)
class _Body:
    program: Graph
    results: list[Shard]


def partition(
    graph: StageGraph,
    placements: Mapping[str, Placement],
    index: int,
    width: int,
    logits: Value | None = None,
) -> Partitioned:
    """The program of one of `width` ranks. An input that `placements` does not name is replicated.

    The output `logits` stays split, if each rank has one range of the vocabulary.
    """
    rank = RankGraph(index, width)
    for name, value in (*graph.arguments.items(), *graph.weights.items()):
        # A tied weight has several names and one value; the first with a placement decides.
        if value not in rank.shards and (name in placements or name in graph.arguments):
            placement = _simplest(placements.get(name, Replicated()), value.shape)
            rank.shards[value] = Shard(
                Value(rank.local_shape(value.shape, placement), value.dtype), placement, name
            )
    inputs = tuple(rank.shards[value].value for value in graph.program.inputs)
    _run(graph.program, rank, {})
    gathers = tuple(dict.fromkeys(rank.gathers))
    kept = (
        rank.placement(logits) if logits and _is_by_ranges(rank.placement(logits), logits) else Replicated()
    )
    outputs = tuple(rank.take(it, kept if it is logits else Replicated()) for it in graph.program.outputs)
    return Partitioned(Graph(inputs, needed_for(outputs, rank.nodes), outputs), gathers, index, width, kept)


def _is_by_ranges(placement: Placement, logits: Value) -> bool:
    if not isinstance(placement, Split) or placement.dim != 1 or any(len(it) != 1 for it in placement.ranges):
        return False
    starts, stops = zip(*(own for (own,) in placement.ranges), strict=True)
    return (*starts, logits.shape[1]) == (0, *stops)


@cache  # every layer and every rank asks about the same few splits
def _simplest(placement: Placement, shape: tuple[Size, ...]) -> Placement:
    if isinstance(placement, Split):
        return split_of(placement.dim, held_by_rank(placement), shape[placement.dim])
    return placement


def _run(program: Graph, rank: RankGraph, bodies: dict[object, _Body]) -> None:
    rank.uses.update([*program.outputs, *(operand for node in program.nodes for operand in node.operands)])
    for node in program.nodes:
        rank.location = node.location
        if isinstance(node.op, LayerCall):
            _call(node, rank, bodies)
            continue
        if isinstance(node.op, Constant):
            rank.constants[node.results[0]] = node.op
        place(node, rank)


def _call(node: Node, rank: RankGraph, bodies: dict[object, _Body]) -> None:
    inputs = list(map(rank.settled, node.operands))
    key = (node.op.body, *(shard.placement for shard in inputs))
    if key not in bodies:
        bodies[key] = _partition_body(node.op.body, inputs, rank)
    body = bodies[key]
    results = tuple(replace(shard.value) for shard in body.results)
    arguments = {"inputs": [shard.value for shard in inputs]}
    rank.nodes.append(
        replace(node, op=replace(node.op, body=body.program), arguments=arguments, results=results)
    )
    for whole, local, shard in zip(node.results, results, body.results, strict=True):
        rank.shards[whole] = replace(shard, value=local)


def _partition_body(body: Graph, given: Sequence[Shard], caller: RankGraph) -> _Body:
    rank = RankGraph(caller.index, caller.width)
    inputs = [replace(shard, value=replace(shard.value)) for shard in given]
    rank.shards.update(zip(body.inputs, inputs, strict=True))
    _run(body, rank, {})
    caller.gathers += rank.gathers
    results = list(map(rank.settled, body.outputs))
    outputs = tuple(shard.value for shard in results)
    return _Body(
        Graph(tuple(shard.value for shard in inputs), needed_for(outputs, rank.nodes), outputs), results
    )
