"""Merges a graph's nodes into fewer, each of which a GPU does in one launch.

The matmuls of one input become one `PROJECT`, with their biases, and with a gate's activation or a residual.
A write to the cache takes along the queries of the attention that follows, whose RoPE is that of the keys.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from sharding.ir.graph import Collective, Node, Op, Value
from sharding.trace.ops import linear, linear_by_expert, paged_attention, write_cache

aten = torch.ops.aten

PROJECT = "project"
_MOST_WEIGHTS = 4  # of one launch
_HALVES = (torch.bfloat16, torch.float16)
_RESTATING = (aten._to_copy.default, aten.permute.default, aten.view.default)  # they cost nothing until read


@dataclass
class _Matmul:
    """A matmul with what it has taken in so far."""

    nodes: list[Node]
    weights: list[Value]
    biases: list[Value | None]
    results: list[Value]
    further: dict[str, object] = field(default_factory=dict)  # arguments of `PROJECT`

    def take(self, *nodes: Node) -> None:
        self.nodes += nodes
        self.results = [nodes[-1].results[0]]


def merge_launches(nodes: Sequence[Node], outputs: Sequence[Value], weights: Collection[Value]) -> list[Node]:
    return _Merger(nodes, outputs, weights).merged()


class _Merger:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], weights: Collection[Value]) -> None:
        self._outputs, self._fixed, first = set(outputs), set(weights), []
        for node in nodes:  # weights' casts go first, so that any matmul can move up to the one before it
            if node.op in _RESTATING and node.operands[0] in self._fixed:
                self._fixed.update(node.results)
                first.append(node)
        self._nodes = list(dict.fromkeys([*first, *nodes]))
        self._maker = {result: node for node in nodes for result in node.results}
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for operand in dict.fromkeys(node.operands):
                self._users[operand].append(node)
        self._changes: dict[Node, list[Node]] = {}

    def merged(self) -> list[Node]:
        by_input: dict[tuple[Value, Value | None], list[_Matmul]] = defaultdict(list)
        for node in self._nodes:
            if node.op in (linear, linear_by_expert) and self._is_plain(node):
                by_input[self._source(node), node.arguments.get("chosen")].append(self._with_bias(node))
            elif node.op is write_cache:
                self._write_with_queries(node)
        for matmuls in by_input.values():
            self._merge_matmuls(matmuls)
        return [new for node in self._nodes for new in self._changes.get(node, [node])]

    def _is_plain(self, node: Node) -> bool:
        weight, x = node.arguments["weight"], node.arguments["x"]
        is_static = all(isinstance(size, int) and size for size in weight.shape)
        return is_static and weight in self._fixed and x.dtype in (*_HALVES, torch.float32)

    def _source(self, node: Node) -> Value:
        """Its input. Each matmul by expert has a view of its own, which puts a 1 before the last size."""
        x: Value = node.arguments["x"]
        maker = self._maker.get(x)
        is_view = node.op is linear_by_expert and maker and maker.op is aten.view.default and x.shape[-2] == 1
        return maker.operands[0] if maker and is_view else x

    def _only_user(self, value: Value, op: Op) -> Node | None:
        users = self._users[value]
        is_only = len(users) == 1 and value not in self._outputs and users[0] not in self._changes
        return users[0] if is_only and users[0].op is op else None

    def _addition(self, value: Value) -> tuple[Node, Value] | None:
        """The only node that reads the value, if it just adds another tensor to it; and that tensor."""
        node = self._only_user(value, aten.add.Tensor)
        others = [it for it in node.operands if it is not value] if node else []
        if not node or len(others) != 1 or node.arguments["alpha"] != 1:
            return None
        is_alike = (node.results[0].shape, node.results[0].dtype) == (value.shape, value.dtype)
        return (node, others[0]) if is_alike and others[0].dtype == value.dtype else None

    def _uncast(self, value: Value) -> Value:
        maker = self._maker.get(value)
        is_cast = maker and maker.op is aten._to_copy.default
        return (
            maker.operands[0]
            if maker and is_cast and maker.operands[0].dtype in (*_HALVES, torch.float32)
            else value
        )

    def _with_bias(self, node: Node) -> _Matmul:
        matmul = _Matmul([node], [node.arguments["weight"]], [None], [node.results[0]])
        if node.op is linear and (addition := self._addition(node.results[0])):
            adding, bias = addition
            if bias in self._fixed and bias.shape == node.results[0].shape[-1:]:
                matmul.take(adding)
                matmul.biases = [self._uncast(bias)]
        return matmul

    def _activation(self, gate: Value) -> tuple[str, list[Node]] | None:
        """Its name and nodes, if nothing else reads the gate."""
        if node := self._only_user(gate, aten.gelu.default):
            return "gelu_tanh" if node.arguments["approximate"] == "tanh" else "gelu", [node]
        widening = self._only_user(gate, aten._to_copy.default)
        x = widening.results[0] if widening else gate
        if [it.op for it in self._users[x]] != [aten.sigmoid.default, aten.mul.Tensor] or x in self._outputs:
            return None
        sigmoid, product = self._users[x]
        if self._only_user(sigmoid.results[0], aten.mul.Tensor) is not product:
            return None
        if not widening:
            return "silu", [sigmoid, product]
        narrowing = self._only_user(product.results[0], aten._to_copy.default)
        is_silu = narrowing and (x.dtype, narrowing.results[0].dtype) == (torch.float32, gate.dtype)
        return ("silu", [widening, sigmoid, product, narrowing]) if narrowing and is_silu else None

    def _gated(self, gate: _Matmul, others: Sequence[_Matmul]) -> _Matmul | None:
        """Makes `gate` take in the matmul that it gates, and gives that one."""
        if not (activation := self._activation(gate.results[0])):
            return None
        name, nodes = activation
        product = self._only_user(nodes[-1].results[0], aten.mul.Tensor)
        for up in others if product else ():
            is_alike = up.weights[0].shape == gate.weights[0].shape and not up.further
            if product and is_alike and self._only_user(up.results[0], aten.mul.Tensor) is product:
                gate.take(*up.nodes, *nodes, product)
                gate.weights += up.weights
                gate.biases += up.biases
                gate.further["activation"] = name
                return up
        return None

    def _merge_matmuls(self, matmuls: Sequence[_Matmul]) -> None:
        left = list(matmuls)
        for gate in matmuls:
            if any(it is gate for it in left) and (up := self._gated(gate, left)):
                left = [it for it in left if it is not up]
        alone = [it for it in left if it.further or it.nodes[0].op is linear_by_expert]
        together = [it for it in left if all(it is not other for other in alone)]
        for matmul in alone:
            self._replace([matmul], matmul.nodes[-1])
        if len(together) == 1:
            self._take_ending(together[0])
            self._replace(together, together[0].nodes[-1])
            return
        for start in range(0, len(together), _MOST_WEIGHTS):
            self._replace(together[start : start + _MOST_WEIGHTS], together[start].nodes[0])

    def _take_ending(self, matmul: _Matmul) -> None:
        """A residual; or the widening for a collective or for the logits, which would be a launch."""
        (result,) = matmul.results
        if (addition := self._addition(result)) and addition[1].shape == result.shape:
            matmul.take(addition[0])
            matmul.further["residual"] = addition[1]
        elif cast := self._only_user(result, aten._to_copy.default):
            is_handed_on = all(isinstance(user.op, Collective) for user in self._users[cast.results[0]])
            if is_handed_on and cast.results[0].dtype == torch.float32:
                matmul.take(cast)

    def _replace(self, matmuls: Sequence[_Matmul], at: Node) -> None:
        first = matmuls[0].nodes[0]
        x = first.arguments["x"]
        narrow = self._uncast(x) if x.dtype == torch.float32 else x
        arguments = {
            "x": x,
            "narrow_x": narrow if narrow.dtype in _HALVES and narrow is not x else None,
            "chosen": first.arguments.get("chosen"),
            "weights": [weight for it in matmuls for weight in it.weights],
            "biases": [bias for it in matmuls for bias in it.biases],
            "activation": "",
            "residual": None,
            **matmuls[0].further,
        }
        self._changes |= {node: [] for it in matmuls for node in it.nodes}
        results = tuple(result for it in matmuls for result in it.results)
        self._changes[at] = [Node(PROJECT, arguments, results, first.location)]

    def _write_with_queries(self, write: Node) -> None:
        """The write moves down to the attention, by when the queries are known."""
        user = next(iter(self._users[write.results[0]]), None)
        if user and user.op is paged_attention:
            self._changes[write] = []
            self._changes[user] = [write.with_arguments(queries=user.arguments["queries"]), user]
