"""Cutting a traced model into pipeline stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sharding.ir.graph import Graph, LayerCall, ModelGraph, Value, needed_for
from sharding.ir.stage_assignment import assigned_layers, layer_result_name


@dataclass(frozen=True)
class StageGraph:
    program: Graph  # its inputs are the arguments, then the weights
    arguments: Mapping[str, Value]  # model inputs, and results of the stage before
    weights: Mapping[str, Value]
    results: Mapping[str, Value]


def cut(trace: ModelGraph, stages: Sequence[range]) -> list[StageGraph | None]:
    """Work back from the outputs. What a stage needs from further back is handed on by those between.

    A stage that has none of the program's layers has no graph.
    """
    layer_of, names = assigned_layers(trace), _names(trace)
    shared = {trace.inputs[name] for name in trace.shared}
    graphs: list[StageGraph | None] = []
    results = dict(trace.outputs)
    for layers in reversed(stages):
        if layers[-1] < trace.layers[0] or layers[0] > trace.layers[-1]:
            graphs.append(None)
            continue
        candidates = [node for node in trace.program.nodes if layer_of.get(node, layers[0]) in layers]
        nodes = needed_for(results.values(), candidates)
        made = {result for node in nodes for result in node.results}
        wanted = {*results.values(), *(operand for node in nodes for operand in node.operands)} - made
        weights = {name: value for name, value in trace.weights.items() if value in wanted}
        if trace.layers[0] in layers:
            wanted |= set(trace.inputs.values()) - shared
        taken = [value for value in names if value in wanted]
        taken += _size_carriers(Graph(tuple(taken), nodes, ()), trace)
        arguments = {names[value]: value for value in taken}
        program = Graph((*taken, *weights.values()), nodes, tuple(results.values()))
        graphs.append(StageGraph(program, arguments, weights, results))
        results = {name: value for name, value in arguments.items() if value not in shared}
    return graphs[::-1]


def _size_carriers(program: Graph, trace: ModelGraph) -> list[Value]:
    """The model inputs that tell the dynamic sizes which none of a stage's arguments has as a dimension."""
    carriers: list[Value] = []
    for symbol in program.symbols:
        if not any(symbol in value.shape for value in (*program.inputs, *carriers)):
            carriers.append(next(value for value in trace.inputs.values() if symbol in value.shape))
    return carriers


def _names(trace: ModelGraph) -> dict[Value, str]:
    """A name for each value that could cross a boundary, in the order of their making."""
    names = {value: name for name, value in trace.inputs.items()}
    others = 0
    for node in trace.program.nodes:
        for position, result in enumerate(node.results):
            if isinstance(node.op, LayerCall) and position < node.op.returned:
                names[result] = layer_result_name(node.op.layer, position)
            else:
                names[result] = f"value.{others}"
                others += 1
    latest = {name: value for value, name in names.items()}  # a layer may be called more than once
    return {v: name if latest[name] is v else f"{name}.{at}" for at, (v, name) in enumerate(names.items())}
