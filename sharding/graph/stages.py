"""Cutting a traced model into pipeline stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sharding.graph.program import Call, Node, Program, Value, needed_for
from sharding.graph.sites import refusal
from sharding.graph.trace import Trace


@dataclass(frozen=True)
class StageGraph:
    program: Program  # its inputs are the arguments, then the weights
    arguments: Mapping[str, Value]  # model inputs, and results of the stage before
    weights: Mapping[str, Value]
    results: Mapping[str, Value]


def homes(trace: Trace) -> dict[Node, int]:
    """The layer whose stage runs each node: the next one called. The nodes left out run wherever needed."""
    at_hand = {trace.inputs[name] for name in trace.shared}
    homes: dict[Node, int] = {}
    waiting: list[Node] = []
    latest = 0
    for node in trace.program.nodes:
        if isinstance(node.op, Call):
            if node.op.layer < latest:
                cause = f"it calls layer {node.op.layer} after layer {latest}"
                raise refusal(cause, node.site, "a pipeline runs the list under `model.layers` in its order")
            latest = node.op.layer
            homes |= dict.fromkeys([*waiting, node], latest)
            waiting = []
        elif at_hand.issuperset(node.operands):
            at_hand.update(node.results)
        else:
            waiting.append(node)
    return homes | dict.fromkeys(waiting, trace.layers - 1)


def layers_needing(trace: Trace) -> dict[str, tuple[int, ...]]:
    """For each weight, the layers whose stages read it."""
    readers: dict[Value, set[int]] = {output: {trace.layers - 1} for output in trace.outputs.values()}
    for node, layer in homes(trace).items():
        for operand in node.operands:
            readers.setdefault(operand, set()).add(layer)
    return {name: tuple(sorted(readers[value])) for name, value in trace.weights.items()}


def cut(trace: Trace, stages: Sequence[range]) -> list[StageGraph]:
    """Work back from the outputs. What a stage needs from further back is handed on by those between."""
    home, names = homes(trace), _names(trace)
    shared = {trace.inputs[name] for name in trace.shared}
    graphs: list[StageGraph] = []
    results = dict(trace.outputs)
    for layers in reversed(stages):
        candidates = [node for node in trace.program.nodes if home.get(node, layers[0]) in layers]
        nodes = needed_for(results.values(), candidates)
        made = {result for node in nodes for result in node.results}
        wanted = {*results.values(), *(operand for node in nodes for operand in node.operands)} - made
        weights = {name: value for name, value in trace.weights.items() if value in wanted}
        if layers[0] == 0:
            wanted |= set(trace.inputs.values()) - shared
        taken = [value for value in names if value in wanted]
        taken += _size_carriers(Program(tuple(taken), nodes, ()), trace)
        arguments = {names[value]: value for value in taken}
        program = Program((*taken, *weights.values()), nodes, tuple(results.values()))
        graphs.append(StageGraph(program, arguments, weights, results))
        results = {name: value for name, value in arguments.items() if value not in shared}
    return graphs[::-1]


def _size_carriers(program: Program, trace: Trace) -> list[Value]:
    """The model inputs that tell the dynamic sizes which none of a stage's arguments has as a dimension."""
    carriers: list[Value] = []
    for symbol in program.symbols:
        if not any(symbol in value.shape for value in (*program.inputs, *carriers)):
            carriers.append(next(value for value in trace.inputs.values() if symbol in value.shape))
    return carriers


def layer_result_name(layer: int, position: int) -> str:
    return f"layer{layer}.{position}"


def _names(trace: Trace) -> dict[Value, str]:
    """A name for each value that could cross a boundary, in the order of their making."""
    names = {value: name for name, value in trace.inputs.items()}
    others = 0
    for node in trace.program.nodes:
        for position, result in enumerate(node.results):
            if isinstance(node.op, Call) and position < node.op.returned:
                names[result] = layer_result_name(node.op.layer, position)
            else:
                names[result] = f"value.{others}"
                others += 1
    latest = {name: value for value, name in names.items()}  # a layer may be called more than once
    return {v: name if latest[name] is v else f"{name}.{at}" for at, (v, name) in enumerate(names.items())}
