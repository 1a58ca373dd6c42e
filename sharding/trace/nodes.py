"""Making the nodes of a graph from torch's operators and tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sharding.ir.graph import Constant, Node, Op, Size, Value, leaves
from sharding.ir.source_location import SourceLocation
from sharding.trace.torch_private import schema_of, without_modes


def constant_of(tensor: torch.Tensor) -> Constant:
    with without_modes():
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return Constant(tensor, flat.view(torch.uint8).numpy().tobytes())


def named_arguments(op: Op, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {
        formal.name: positional[at]
        if at < len(positional)
        else keywords.get(formal.name, formal.default_value)
        for at, formal in enumerate(schema_of(op).arguments)
    }


class NodeList:
    """A list of nodes that grows."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.location: SourceLocation | None = None

    def add(self, op: Op, *arguments: Any, shape: Sequence[Size], dtype: torch.dtype | None = None) -> Value:
        """The one result of an operator; unless given, its dtype is that of the first operand."""
        named = (
            named_arguments(op, arguments, {})
            if callable(op)
            else dict(zip(["self"], arguments, strict=False))
        )
        result = Value(tuple(shape), dtype or next(leaves(arguments)).dtype)
        self.nodes.append(Node(op, named, (result,), self.location))
        return result
