"""Turns the operators that a model calls on fake tensors into nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.ir.graph import Node, Op, Value, leaves, map_leaves
from sharding.ir.source_location import refusal
from sharding.trace.nodes import named_arguments
from sharding.trace.ops import STATE_WRITERS
from sharding.trace.rewrites import rewrite_of
from sharding.trace.scope import Scope
from sharding.trace.sizes import Sizes
from sharding.trace.source_locations import MASK_HINT, current_location
from sharding.trace.torch_private import DEPENDS_ON_DATA, TorchDispatchMode, schema_of

aten = torch.ops.aten

_RESHAPES = {aten.unsqueeze.default, aten.squeeze.dims, aten.alias.default}


class Recorder(TorchDispatchMode):
    """A dispatch mode that writes down every operator as a node."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes = sizes
        self.scope = Scope()

    def value_like(self, tensor: Tensor) -> Value:
        return Value(tuple(map(self.sizes.expression, tensor.shape)), tensor.dtype)

    def __torch_dispatch__(
        self, func: Op, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self.scope.location = current_location()
        if func in _RESHAPES:
            return self._record(aten.view.default, (args[0], func(*args, **kwargs).shape), {})
        if rewrite := rewrite_of(func):
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        if schema_of(func).is_mutable:
            return self._in_place(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise refusal(f"`{_name(func)}` gives random numbers", self.scope.location)
        if func is aten.as_strided.default:
            raise refusal(
                "`as_strided` depends on how memory is laid out", self.scope.location, "use `unfold`"
            )
        return self._record(func, args, kwargs)

    def _record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            # A rewrite may leave other strides than torch's own kernel, and a program has none.
            result = (aten.reshape.default if op is aten.view.default else op)(*args, **kwargs)
        except DEPENDS_ON_DATA as error:
            cause = f"`{_name(op)}` makes a size or a Python value depend on a tensor's data"
            raise refusal(cause, self.scope.location, MASK_HINT) from error
        tensors = [leaf for leaf in leaves([result]) if isinstance(leaf, Tensor)]
        if not tensors:
            return result
        if op is aten.lift_fresh.default:
            op = aten.clone.default
        arguments = map_leaves(named_arguments(op, args, kwargs), self._translate)
        node = Node(
            op, arguments, tuple(map(self.value_like, tensors)), self.scope.location, op in STATE_WRITERS
        )
        if op is aten.slice.Tensor:
            source, dim, *bounds = arguments.values()
            self.sizes.check_slice(source.shape[dim], bounds, node.results[0].shape[dim])
        self.scope.nodes.append(node)
        if op.is_view:
            self.scope.bind_view(result, args[0], node)
        else:
            for tensor, value in zip(tensors, node.results, strict=True):
                self.scope.bind(tensor, value)
        return result

    def _translate(self, leaf: Any) -> Any:
        return self.scope.read(leaf) if isinstance(leaf, Tensor) else self.sizes.expression(leaf)

    def _in_place(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        name = _name(op)
        pure_name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
        if pure_name == name or not hasattr(aten, pure_name):
            raise refusal(
                f"`{op}` writes to its arguments", self.scope.location, "use the form without `out=`"
            )
        target: Tensor = args[0]
        with self:
            result = getattr(aten, pure_name)(*args, **kwargs).to(target.dtype)
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
            self.scope.rebind(target, result)
        else:
            self.scope.write(target, self.scope.read(result))
        return target


def _name(op: Op) -> str:
    return "item" if op is aten._local_scalar_dense.default else str(op.overloadpacket.__name__)
