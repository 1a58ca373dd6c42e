"""What a model's graph says about how to verify it."""

from sharding.ir.graph import Graph, LayerCall, ModelGraph, Value
from sharding.trace.ops import paged_attention


def widest_window(program: Graph) -> int:
    """The most tokens that a sliding or chunked attention sees; 0 if there is none."""
    bodies = {node.op.body for node in program.nodes if isinstance(node.op, LayerCall)}
    own = (
        node.arguments[name]
        for node in program.nodes
        if node.op is paged_attention
        for name in ("window", "chunk")
    )
    return max([0, *own, *map(widest_window, bodies)])


def exact_outputs(graph: ModelGraph) -> set[str]:
    """Those that are computed from integers alone, so that no rounding excuses a difference."""
    exact = _exact(graph.program, set(graph.program.inputs))
    return {name for name, value in graph.outputs.items() if value in exact}


def _exact(program: Graph, given: set[Value]) -> set[Value]:
    exact = {value for value in given if not value.dtype.is_floating_point}
    for node in program.nodes:
        if isinstance(node.op, LayerCall):
            body = node.op.body
            inner = _exact(
                body, {own for own, it in zip(body.inputs, node.operands, strict=True) if it in exact}
            )
            exact.update(it for it, own in zip(node.results, body.outputs, strict=True) if own in inner)
        elif exact.issuperset(node.operands):
            exact.update(value for value in node.results if not value.dtype.is_floating_point)
    return exact
