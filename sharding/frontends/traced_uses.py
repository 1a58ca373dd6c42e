"""The uses of a model's matrices, read off its graph."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sharding.frontends.uses import Use, common
from sharding.ir.graph import Graph, LayerCall, ModelGraph, Node, Value
from sharding.ir.programs import programs

_CASTS = ("_to_copy", "clone", "alias", "detach")
_RESHAPES = (*_CASTS, "view", "unsqueeze", "squeeze", "expand", "select", "slice", "index_select", "look_up")
_MATMULS = ("linear", "linear_by_expert")


def traced_uses(model: ModelGraph) -> dict[str, Use]:
    """By name. A weight that is used in any other way is left out: a module would expand it whole."""
    found: dict[str, set[Use]] = defaultdict(set)
    for trace in programs(model).values():
        for name, use in _uses(trace.program, {value: name for name, value in trace.weights.items()}):
            found[name].add(use)
    return {name: common(uses) for name, uses in found.items()}


def _name_of(node: Node) -> str:
    return str(node.op).partition(".")[2].partition(".")[0]


def _uses(graph: Graph, names: Mapping[Value, str]) -> Iterator[tuple[str, Use]]:
    calls = [node for node in graph.nodes if isinstance(node.op, LayerCall)]
    for node in calls:
        pairs = zip(node.op.body.inputs, node.operands, strict=True)
        yield from _uses(node.op.body, {own: names[it] for own, it in pairs if it in names})
    nodes = [node for node in graph.nodes if not isinstance(node.op, LayerCall)]
    makers = {result: node for node in nodes for result in node.results}
    routers = _routers(nodes, makers)
    for node in nodes:
        if (op := _name_of(node)) in (*_MATMULS, "look_up"):
            weight, inputs_first = _as_stored(node.arguments["weight"], makers)
            if weight not in names or (op == "look_up" and inputs_first):
                continue
            use = Use("table" if op == "look_up" else "router" if node in routers else "matmul", inputs_first)
            if op in _MATMULS and (gain := _gain(node.arguments["x"], makers, names)):
                use = replace(use, gain=gain[0], gain_offset=gain[1])
            yield names[weight], use
        elif op == "view" and (weight := node.operands[0]) in names:
            # Latent attention multiplies each head's rows of one matrix.
            (result,) = node.results
            if (len(weight.shape), len(result.shape)) == (2, 3) and weight.shape[-1] == result.shape[-1]:
                yield names[weight], Use("matmul")


def _as_stored(value: Value, makers: Mapping[Value, Node]) -> tuple[Value, bool]:
    """The value before any casts and transposes, and whether it lies the other way round."""
    is_transposed, count = False, len(value.shape)
    while node := makers.get(value):
        if _name_of(node) == "permute":
            if [dim % count for dim in node.arguments["dims"]] != [*range(count - 2), count - 1, count - 2]:
                break
            is_transposed = not is_transposed
        elif _name_of(node) not in _CASTS:
            break
        value = node.operands[0]
    return value, is_transposed


def _routers(nodes: list[Node], makers: Mapping[Value, Node]) -> set[Node]:
    """The last matmuls before a choice of experts."""
    pending = [node.arguments["chosen"] for node in nodes if _name_of(node) == "linear_by_expert"]
    seen: set[Node] = set()
    while pending:
        if (node := makers.get(pending.pop())) and node not in seen:
            seen.add(node)
            pending += [] if _name_of(node) in _MATMULS else node.operands
    return seen


def _gain(x: Value, makers: Mapping[Value, Node], names: Mapping[Value, str]) -> tuple[str, float] | None:
    """The vector that `x` was last multiplied by, before any bias."""
    width = x.shape[-1]
    while (node := makers.get(x)) and node.operands and x.shape[-1:] == (width,):
        vectors = {it: _vector(it, makers, names) for it in node.operands}
        vector = next((found for it, found in vectors.items() if found and it.shape[-1:] == (width,)), None)
        if _name_of(node) == "mul":
            return vector
        if _name_of(node) not in _RESHAPES and not (_name_of(node) == "add" and vector):
            break
        x = next((it for it, found in vectors.items() if not found), node.operands[0])
    return None


def _vector(
    value: Value, makers: Mapping[Value, Node], names: Mapping[Value, str]
) -> tuple[str, float] | None:
    """The weight of one dimension that a value is, and the number that has been added to it."""
    offset = 0.0
    while (node := makers.get(value)) and len(node.operands) == 1:
        numbers = [it for key in ("self", "other") if isinstance(it := node.arguments.get(key), int | float)]
        if _name_of(node) == "add" and numbers:
            offset += numbers[0]
        elif _name_of(node) not in _RESHAPES:
            return None
        value = node.operands[0]
    return (names[value], offset) if value in names and len(value.shape) == 1 else None
