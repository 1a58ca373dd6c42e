"""The proof that a decoder's tokens mix only in shardc's own operators.

A call holds only some of a row's tokens, beside other rows. Code that mixed tokens in any other way, or
counted them from 0, would be right for one whole prompt and quietly wrong from then on.
"""

from collections.abc import Iterable
from pathlib import Path

import sympy
import torch

from sharding.frontends.transformers.layers.step import NO_SUCH_LAYER
from sharding.ir.graph import Graph, LayerCall, Node, Size, Value, leaves
from sharding.ir.source_location import refusal
from sharding.trace.ops import batch_matmul, linear, look_up, whole_attention

aten = torch.ops.aten

_OWN_FOLDER = Path(__file__).parents[3]
_REARRANGING = {
    aten.view.default,
    aten.permute.default,
    aten.expand.default,
    aten.clone.default,
    aten._to_copy.default,
    aten.full.default,
}


def check_causality(graph: Graph, checked: set[Graph] | None = None) -> None:
    checked = checked or {graph}
    for node in graph.nodes:
        if isinstance(node.op, LayerCall):
            if node.op.body not in checked:
                checked.add(node.op.body)
                check_causality(node.op.body, checked)
        elif (
            node.location and not Path(node.location.file).is_relative_to(_OWN_FOLDER) and _mixes_tokens(node)
        ):
            name = node.op.overloadpacket.__name__
            raise refusal(
                f"`{name}` works across tokens, outside the attention and recurrences that shardc knows",
                node.location,
                NO_SUCH_LAYER,
            )


def _symbols(sizes: Iterable[Size]) -> set[str]:
    return {symbol.name for size in sizes if isinstance(size, sympy.Expr) for symbol in size.free_symbols}


def _mixes_tokens(node: Node) -> bool:
    if node.op in _REARRANGING:
        return False
    if node.op is look_up:
        return bool(_symbols(node.arguments["weight"].shape))
    arguments, shapes = node.arguments, [it.shape for it in node.operands]
    if node.op is aten.arange.start_step:
        return "step" in _symbols(arguments.values())
    if not any(map(_symbols, shapes)):
        return False
    if node.op in (linear, batch_matmul):
        return bool(_symbols(shapes[0][-1:]) or (_symbols(shapes[0][-2:]) and _symbols(shapes[1][-2:])))
    if node.op is whole_attention:
        return bool(_symbols(shapes[1][2:]))
    if node.op is aten.index.Tensor:
        return bool(
            _symbols(size for size, index in zip(shapes[0], arguments["indices"], strict=False) if index)
        )
    if node.op in (aten.slice.Tensor, aten.cat.default) and node.results[0].shape in shapes:
        return False
    if node.op is aten.constant_pad_nd.default:
        return bool(_symbols(shapes[0][-len(arguments["pad"]) // 2 :]))
    if (dims := arguments.get("dim", arguments.get("dims"))) is not None and dims != []:
        return bool(_symbols(shapes[0][dim] for dim in leaves([dims])))
    numbers = (it for it in leaves(arguments.values()) if not isinstance(it, Value))
    return torch.Tag.pointwise not in node.op.tags or bool(_symbols(numbers))
