"""A model's programs as they are compiled."""

from dataclasses import replace
from functools import cache

from sharding.ir.graph import Graph, LayerCall, ModelGraph, Node, Value, needed_for


def programs(model: ModelGraph) -> dict[str, ModelGraph]:
    """By the names of their functions. The main one is last."""
    return {name: _pruned(it) for name, it in model.programs.items()} | {model.name: model}


def _pruned(trace: ModelGraph) -> ModelGraph:
    """A program such as `encode` may go through some layers only for the state that they write."""
    wanted, kept, only_writing = set(trace.outputs.values()), list[Node](), cache(_only_writing)
    for node in reversed(trace.program.nodes):
        if not wanted.intersection(node.results):
            if not node.writes_state:
                continue
            if isinstance(node.op, LayerCall):
                body, taken = only_writing(node.op.body)
                inputs = [node.operands[at] for at in taken]
                node = replace(
                    node, op=LayerCall(body, node.op.layer, 0), arguments={"inputs": inputs}, results=()
                )
        wanted.update(node.operands)
        kept.append(node)
    weights = {name: value for name, value in trace.weights.items() if value in wanted}
    program = Graph((*trace.inputs.values(), *weights.values()), tuple(reversed(kept)), trace.program.outputs)
    return replace(trace, program=program, weights=weights)


def _only_writing(body: Graph) -> tuple[Graph, list[int]]:
    """With the indices of the inputs that it still reads."""
    nodes = needed_for((), body.nodes)
    read: set[Value] = {operand for node in nodes for operand in node.operands}
    taken = [at for at, value in enumerate(body.inputs) if value in read]
    return Graph(tuple(body.inputs[at] for at in taken), nodes, ()), taken
