"""Which value each torch tensor stands for, as views are taken and tensors are changed in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sharding.ir.graph import Node, Value
from sharding.ir.source_location import refusal
from sharding.trace.nodes import NodeList, constant_of
from sharding.trace.source_locations import current_location
from sharding.trace.torch_private import FakeTensor

aten = torch.ops.aten


@dataclass
class _Held:
    tensor: Tensor  # kept alive, so that its id stays its own
    value: Value
    base: _Held | None = None
    view: Node | None = None  # how `value` came from the base's
    is_weight: bool = False  # a weight or a buffer
    has_twin: bool = False  # in torch it shares memory with a tensor that stands apart here


class Scope(NodeList):
    """The model's `forward`, or one layer's. A layer takes as an input whatever it reads of the other."""

    def __init__(self, outer: Scope | None = None) -> None:
        super().__init__()
        self.inputs: list[tuple[Tensor, Value]] = []
        self._outer = outer
        self._held: dict[int, _Held] = {}

    def bind(self, tensor: Tensor, value: Value, is_weight: bool = False) -> None:
        self._held[id(tensor)] = _Held(tensor, value, is_weight=is_weight)

    def add_input(self, tensor: Tensor, value: Value, is_weight: bool = False) -> None:
        self.inputs.append((tensor, value))
        self.bind(tensor, value, is_weight)

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._held

    def bind_view(self, tensor: Tensor, base: Tensor, view: Node) -> None:
        self._held[id(tensor)] = _Held(tensor, view.results[0], self._find(base), view)

    def rebind(self, tensor: Tensor, like: Tensor) -> None:
        self._held[id(tensor)] = replace(self._find(like), tensor=tensor)

    def read(self, tensor: Tensor) -> Value:
        return self._refresh(self._find(tensor))

    def write(self, tensor: Tensor, value: Value) -> None:
        held = self._find(tensor)
        while held.base and held.view:
            value = self._put_back(held.view, self._refresh(held.base), value)
            held = held.base
        if held.is_weight:
            raise refusal(
                "it changes a weight or a buffer in place", self.location, "a module keeps no state"
            )
        if held.has_twin:
            cause = "it writes to a tensor that shares memory with another argument or result of a layer"
            raise refusal(cause, self.location, "clone one of them")
        held.value = value

    def sharing_memory(self, tensors: Sequence[Tensor]) -> list[int]:
        """The positions of the tensors that are views of the same memory as another of them."""
        roots = [id(self._root(tensor)) for tensor in tensors]
        return [at for at, root in enumerate(roots) if roots.count(root) > 1]

    def forbid_writes(self, tensor: Tensor) -> None:
        self._root(tensor).has_twin = True

    def _root(self, tensor: Tensor) -> _Held:
        held = self._find(tensor)
        while held.base:
            held = held.base
        return held

    def _find(self, tensor: Tensor) -> _Held:
        if id(tensor) in self._held:
            return self._held[id(tensor)]
        if not isinstance(tensor, FakeTensor):
            if tensor.is_meta:
                raise refusal("it reads a tensor on `meta` that is not in the state dict", current_location())
            value = self.add(constant_of(tensor), shape=tensor.shape, dtype=tensor.dtype)
            self.bind(tensor, value, is_weight=True)
        elif self._outer:
            outside = self._outer._find(tensor)
            self.add_input(tensor, replace(outside.value), outside.is_weight)
        else:
            cause = "it reads a tensor that a layer made and did not return"
            raise refusal(cause, current_location(), "return it from the layer")
        return self._held[id(tensor)]

    def _refresh(self, held: _Held) -> Value:
        if held.base and held.view and (base := self._refresh(held.base)) is not held.view.arguments["self"]:
            held.value = replace(held.value)
            held.view = replace(held.view.with_arguments(self=base), results=(held.value,))
            self.nodes.append(held.view)
        return held.value

    def _put_back(self, view: Node, base: Value, part: Value) -> Value:
        """`base`, with the elements that `view` shows replaced by `part`."""
        _, *how = view.arguments.values()
        if view.op is aten.view.default:
            return self.add(aten.view.default, part, list(base.shape), shape=base.shape)
        if view.op is aten.permute.default:
            order = [dim % len(base.shape) for dim in how[0]]
            return self.add(view.op, part, [order.index(dim) for dim in sorted(order)], shape=base.shape)
        if view.op is aten.slice.Tensor:
            return self.add(aten.slice_scatter.default, base, part, *how, shape=base.shape)
        if view.op is aten.select.int:
            return self.add(aten.select_scatter.default, base, part, *how, shape=base.shape)
        raise refusal(f"it writes through the view `{view.op}`", self.location, "clone the view first")
