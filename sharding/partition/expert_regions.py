"""Cutting the routed experts out of a graph, so that devices of their own can run them.

What the experts need of a token is packed into one float32 row: the number of the call, the chosen experts,
and then all else. So the host can send each device only its tokens, and knows nothing more of the model.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from sharding.ir.graph import FROM_EXPERTS, OWN_PART, TO_EXPERTS, Graph, Node, Size, Value, needed_for
from sharding.ir.source_location import refusal
from sharding.trace.nodes import NodeList
from sharding.trace.ops import linear_by_expert

aten = torch.ops.aten

_WEIGHING = {aten._to_copy.default, aten.mul.Tensor, aten.view.default}
_WITHOUT = "leave `experts: {devices: ...}` out; `experts: true` gives whole experts to the stage's own ranks"


@dataclass(frozen=True)
class Region:
    """One use of a layer's routed experts."""

    graph: Graph  # from the packed rows and the weights to a float32 row for each token
    weights: tuple[Value, ...]  # in the graph that it was cut from
    matrices: Value  # one of those, with a leading dimension over the experts
    choices: int  # of each token
    number: Value  # one int32, which the rest of that graph now reads


def cut_regions(graph: Graph, routed: Collection[Value]) -> tuple[Graph, list[Region]]:
    """The graph without the `routed` inputs' nodes. Its inputs are not brought up to date."""
    regions = []
    while readers := [node for node in graph.nodes if any(it in routed for it in node.operands)]:
        inside, matmul = _first_region(graph, routed, readers[0])
        graph, region = _cut(graph, inside, matmul, routed)
        regions.append(region)
    return graph, regions


def _descendants(nodes: Iterable[Node], of: Collection[Value], also: Collection[Node] = ()) -> list[Node]:
    reached, found = set(of), []
    for node in nodes:
        if node in also or reached.intersection(node.operands):
            reached.update(node.results)
            found.append(node)
    return found


def _first_region(graph: Graph, routed: Collection[Value], reader: Node) -> tuple[Sequence[Node], Node]:
    """Its nodes, of which the last gives the result, and its last matmul."""
    later = _descendants(graph.nodes, routed)
    made = {result for node in later for result in node.results}
    uses = Counter([*graph.outputs, *(operand for node in graph.nodes for operand in set(node.operands))])
    for matmul in (node for node in later if node.op is linear_by_expert):
        last = _sum_over_choices(matmul, later, uses) or (matmul if matmul.arguments["x"] in made else None)
        if last is None:
            continue
        inside = needed_for(last.results, later, states=False)
        own_uses = Counter(operand for node in inside for operand in set(node.operands))
        leaks = any(own_uses[it] != uses[it] for node in inside[:-1] for it in node.results)
        if (
            not leaks
            and not any(node.writes_state for node in inside)
            and matmul.arguments["chosen"] not in made
        ):
            return inside, matmul
    cause = "its experts are not one block of matmuls by expert, so they cannot run on other devices"
    raise refusal(cause, reader.location, _WITHOUT)


def _sum_over_choices(matmul: Node, nodes: Sequence[Node], uses: Counter[Value]) -> Node | None:
    """The sum of its weighted results. With that in the region, one row for a token comes back."""
    value = matmul.results[0]
    for node in nodes:
        if value not in node.operands or uses[value] > 1:
            continue
        if node.op is aten.sum.dim_IntList:
            return node
        if node.op not in _WEIGHING:
            break
        value = node.results[0]
    return None


def _tokens_of(value: Value) -> Size | None:
    """Its dynamic size, if its elements are one run for each token."""
    tokens, *rest = [size for size in value.shape if size != 1] or [1]
    return tokens if isinstance(tokens, sympy.Symbol) and all(isinstance(it, int) for it in rest) else None


def _row_width(value: Value) -> int:
    return math.prod(size for size in value.shape if isinstance(size, int))


class _Rows(NodeList):
    def viewed(self, value: Value, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        if value.dtype != dtype:
            value = self.add(aten._to_copy.default, value, dtype, shape=value.shape, dtype=dtype)
        return self.add(aten.view.default, value, list(shape), shape=shape)

    def packed(self, values: Sequence[Value], tokens: Size) -> Value:
        """Every row repeats what does not depend on the token."""
        columns = []
        for value in values:
            rows = self.viewed(value, (_tokens_of(value) or 1, width := _row_width(value)), torch.float32)
            columns.append(self.add(aten.expand.default, rows, [tokens, width], shape=(tokens, width)))
        return self.add(aten.cat.default, columns, 1, shape=(tokens, sum(map(_row_width, values))))

    def unpack(self, packed: Value, start: int, value: Value) -> None:
        tokens, width = packed.shape[0], _row_width(value)
        rows = self.add(aten.slice.Tensor, packed, 1, start, start + width, shape=(tokens, width))
        if not _tokens_of(value):
            rows = self.add(aten.slice.Tensor, rows, 0, 0, 1, shape=(1, width))
        self.becomes(rows, value)

    def becomes(self, rows: Value, value: Value) -> None:
        self.viewed(rows, value.shape, value.dtype)
        self.nodes[-1] = replace(self.nodes[-1], results=(value,))


def _cut(
    graph: Graph, inside: Sequence[Node], matmul: Node, routed: Collection[Value]
) -> tuple[Graph, Region]:
    (result,), chosen, number = inside[-1].results, matmul.arguments["chosen"], Value((1,), torch.int32)
    made = {it for node in inside for it in node.results}
    read = dict.fromkeys(it for node in inside for it in node.operands if it not in made)
    varying = {
        *graph.inputs,
        *(it for node in _descendants(graph.nodes, graph.inputs) for it in node.results),
    }
    weights = tuple(it for it in read if it in routed)
    sent = list(dict.fromkeys([number, chosen, *(it for it in read if it in varying and it not in routed)]))
    tokens = _tokens_of(chosen)
    dynamic = (it for it in (*sent, result) if not all(isinstance(size, int) for size in it.shape))
    if tokens is None or any(_tokens_of(it) != tokens for it in dynamic):
        raise refusal("its experts do not take one row for each token", matmul.location, _WITHOUT)

    sending, receiving, running = _Rows(), _Rows(), _Rows()
    sending.location = receiving.location = running.location = matmul.location
    packed, shape = sending.packed(sent, tokens), (tokens, _row_width(result))
    ticket = sending.add(TO_EXPERTS, packed, shape=(1,))
    receiving.becomes(receiving.add(FROM_EXPERTS, ticket, shape=shape), result)

    start = 0
    for value in sent:
        running.unpack(packed, start, value)
        start += _row_width(value)
    running.nodes += (*needed_for(read.keys() - varying, graph.nodes, states=False), *inside)
    output = running.viewed(running.add(OWN_PART, result, shape=result.shape), shape, torch.float32)
    region = Graph((packed, *weights), needed_for([output], running.nodes), (output,))

    (matrices,) = (it for it in weights if matmul in _readers(it, inside))
    rest = _overlapped(graph.nodes, inside, sending.nodes, receiving.nodes)
    kept = Graph((*graph.inputs, number), needed_for(graph.outputs, rest), graph.outputs)
    return kept, Region(region, weights, matrices, chosen.shape[-1], number)


def _readers(weight: Value, nodes: Sequence[Node]) -> list[Node]:
    """The matmuls that have it as their weight, perhaps transposed."""
    views = _descendants((it for it in nodes if it.op is not linear_by_expert), [weight])
    forms = {weight, *(result for node in views for result in node.results)}
    return [it for it in nodes if it.op is linear_by_expert and it.arguments["weight"] in forms]


def _overlapped(
    nodes: Sequence[Node], inside: Sequence[Node], sending: Sequence[Node], receiving: Sequence[Node]
) -> list[Node]:
    """Whatever can run while the experts work, such as a shared expert, goes between sending and receiving.

    Nodes that touch state keep their side, since it is written in place.
    """
    states = {node.operands[0] for node in nodes if node.writes_state}
    at, others = nodes.index(inside[-1]), [node for node in nodes if node not in inside]
    earlier = {node for node in nodes[:at] if node not in inside}
    fixed = [node for node in others if node.writes_state or states.intersection(node.operands)]
    needed = [it for node in sending for it in node.operands]
    needed += (it for node in fixed if node in earlier for it in node.results)
    before = needed_for(needed, [node for node in others if node in earlier])
    after = _descendants(others, inside[-1].results, [node for node in fixed if node not in earlier])
    between = [node for node in others if node not in before and node not in after]
    return [*before, *sending, *between, *receiving, *after]
