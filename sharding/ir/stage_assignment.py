"""Which layer's stage runs each node of a model, wherever the stages are cut."""

from sharding.ir.graph import LayerCall, ModelGraph, Node, Value
from sharding.ir.programs import programs
from sharding.ir.source_location import refusal


def assigned_layers(trace: ModelGraph) -> dict[Node, int]:
    """The layer whose stage runs each node: the next one called. The nodes left out run wherever needed."""
    at_hand = {trace.inputs[name] for name in trace.shared}
    assigned_layers: dict[Node, int] = {}
    waiting: list[Node] = []
    latest = 0
    for node in trace.program.nodes:
        if isinstance(node.op, LayerCall):
            if node.op.layer < latest:
                cause = f"it calls layer {node.op.layer} after layer {latest}"
                raise refusal(
                    cause, node.location, "a pipeline runs the list under `model.layers` in its order"
                )
            latest = node.op.layer
            assigned_layers |= dict.fromkeys([*waiting, node], latest)
            waiting = []
        elif at_hand.issuperset(node.operands) and not node.writes_state:
            at_hand.update(node.results)
        else:
            waiting.append(node)
    return assigned_layers | dict.fromkeys(waiting, trace.layers[-1])


def layers_needing(model: ModelGraph) -> dict[str, tuple[int, ...]]:
    """For each weight, the layers whose stages read it."""
    needed: dict[str, set[int]] = {}
    for trace in programs(model).values():
        readers: dict[Value, set[int]] = {output: {trace.layers[-1]} for output in trace.outputs.values()}
        for node, layer in assigned_layers(trace).items():
            for operand in node.operands:
                readers.setdefault(operand, set()).add(layer)
        for name, value in trace.weights.items():
            needed.setdefault(name, set()).update(readers[value])
    return {name: tuple(sorted(layers)) for name, layers in needed.items()}


def layer_result_name(layer: int, position: int) -> str:
    return f"layer{layer}.{position}"
