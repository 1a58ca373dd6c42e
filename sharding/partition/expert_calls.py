"""A stage's graphs without their routed experts, and the calls that its expert devices answer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch

from sharding.ir.graph import Graph, LayerCall, Node, Table, Value, needed_for
from sharding.partition.expert_regions import Region, cut_regions
from sharding.partition.stages import StageGraph


@dataclass(frozen=True)
class ExpertCall:
    rows: Value
    node: Node  # it applies a region to those rows and one layer's weights
    matrices: str  # the name of a weight whose placement says which device has which experts
    choices: int


class ExpertCalls:
    """Numbers the calls of all of one stage's programs."""

    def __init__(self, routed: Collection[str]) -> None:
        self.calls: list[ExpertCall] = []
        self._routed = routed
        self._names: dict[Value, str] = {}
        self._bodies: dict[object, tuple[Graph, list[Region]]] = {}

    def take_from(self, graph: StageGraph) -> StageGraph:
        own = {value: name for name, value in graph.weights.items() if name in self._routed}
        self._names |= own
        nodes = [
            made
            for node in graph.program.nodes
            for made in (self._layer(node) if isinstance(node.op, LayerCall) else [node])
        ]
        rest, regions = cut_regions(replace(graph.program, nodes=tuple(nodes)), own)
        numbers = [self._numbered(it, {weight: weight for weight in it.weights}, it.number) for it in regions]
        inputs = tuple(it for it in graph.program.inputs if it not in own)
        weights = {name: value for name, value in graph.weights.items() if value not in own}
        return replace(graph, program=Graph(inputs, (*numbers, *rest.nodes), rest.outputs), weights=weights)

    def _layer(self, node: Node) -> list[Node]:
        """The layers of one kind share a body, so each is given the numbers of its calls."""
        given = dict(zip(node.op.body.inputs, node.operands, strict=True))
        if not (routed := tuple(inner for inner, outer in given.items() if outer in self._names)):
            return [node]
        if (key := (node.op.body, routed)) not in self._bodies:
            body, regions = cut_regions(node.op.body, routed)
            self._bodies[key] = (
                replace(body, inputs=tuple(it for it in body.inputs if it not in routed)),
                regions,
            )
        body, regions = self._bodies[key]
        numbers = [self._numbered(region, given, Value((1,), torch.int32)) for region in regions]
        inputs = [outer for inner, outer in given.items() if inner not in routed]
        inputs += (number.results[0] for number in numbers)
        return [*numbers, replace(node, op=replace(node.op, body=body), arguments={"inputs": inputs})]

    def _numbered(self, region: Region, weights: Mapping[Value, Value], number: Value) -> Node:
        """Adds a call, and gives the node that makes its number."""
        rows, inputs = replace(region.graph.inputs[0]), [weights[it] for it in region.weights]
        call = LayerCall(region.graph, len(self.calls), 1)
        node = Node(call, {"inputs": [rows, *inputs]}, (replace(region.graph.outputs[0]),))
        self.calls.append(ExpertCall(rows, node, self._names[weights[region.matrices]], region.choices))
        return Node(Table((call.layer,)), {}, (number,))

    def graph(self) -> StageGraph:
        """All the calls side by side, so that each kind of region is partitioned and written once."""
        arguments = {f"rows{number}": call.rows for number, call in enumerate(self.calls)}
        nodes = tuple(call.node for call in self.calls)
        outputs = tuple(node.results[0] for node in nodes)
        program = Graph((*arguments.values(), *self._names), nodes, outputs)
        return StageGraph(program, arguments, {name: value for value, name in self._names.items()}, {})


def one_call(program: Graph, number: int) -> Graph:
    """Out of a rank's part of `ExpertCalls.graph`."""
    nodes = needed_for([output := program.outputs[number]], program.nodes)
    return Graph(tuple(dict.fromkeys(it for node in nodes for it in node.operands)), nodes, (output,))
