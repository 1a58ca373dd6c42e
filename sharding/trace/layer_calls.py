"""Repeated layers as opaque calls: each distinct one is traced once."""

from collections.abc import Callable, Collection, Hashable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sharding.ir.graph import Graph, LayerCall, Node, needed_for
from sharding.trace.declared_state import DeclaredStates, Need
from sharding.trace.layer_number import LayerNumber
from sharding.trace.nodes import constant_of
from sharding.trace.recorder import Recorder
from sharding.trace.scope import Scope
from sharding.trace.source_locations import current_location
from sharding.trace.torch_private import (
    CALL,
    MODULE_PARTS,
    FakeTensor,
    pytree,
    tensor_slots,
    without_modes,
    without_top_mode,
)

_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.SymInt, torch.SymFloat)


@dataclass(frozen=True)
class _Traced:
    body: Graph
    taken: list[int]  # which of its arguments, weights and extras are the body's inputs
    extras: list[Tensor | Need]  # what it reads beyond its arguments and its own weights
    returned: list[Any]  # the leaves of the result, as first traced
    named: int  # how many of those tensors the layer itself returns; the others it left in a mapping
    structure: pytree.TreeSpec
    passed_on: dict[int, int]  # a leaf that is one of the inputs itself, to that input
    changed: list[int]  # the inputs that it changes in place
    twins: list[int]  # among the inputs and then the new results, those that share memory


class LayerCalls:
    """Stands in for the calls of a model's repeated layers while it is traced."""

    def __init__(
        self, recorder: Recorder, states: DeclaredStates, ambient: Collection[Tensor], drops_unread: bool
    ) -> None:
        """Any layer may read the `ambient` tensors without being passed them."""
        self._recorder, self._states, self._drops_unread = recorder, states, drops_unread
        self._ambient = set(map(id, ambient))
        self._needs: dict[int, Need] = {}
        self._traced: dict[Hashable, _Traced] = {}
        self._bodies: dict[str, Graph] = {}
        self._inside = False

    def provide(self, need: Need) -> Tensor | None:
        if not self._inside:
            return None
        with without_top_mode():
            tensor = self._states.stand_in(need)
        self._recorder.scope.add_input(tensor, self._recorder.value_like(tensor))
        self._needs[id(tensor)] = need
        return tensor

    def stand_in(self, layer: nn.Module, indices: list[int]) -> Callable[..., Any]:
        """A replacement for the layer's call. One module may stand at several indices of the list."""
        run: Callable[..., Any] = getattr(layer, CALL)
        turns = iter(indices)

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return run(*args, **kwargs)
            # A mapping is how some layers leave tensors for later ones.
            mappings = [it for it in (*args, *kwargs.values()) if isinstance(it, MutableMapping)]
            before = list(map(dict, mappings))
            arguments, structure = pytree.tree_flatten((args, kwargs, before))
            state = [*layer.parameters(), *layer.buffers()]
            given = list({id(t): t for t in [*arguments, *state] if isinstance(t, FakeTensor)}.values())
            numbers = {id(tensor): number for number, tensor in enumerate(given)}

            def situation() -> Hashable:
                with without_modes():
                    return str(structure), _describe(arguments, numbers), *_describe_module(layer, numbers)

            def with_changes() -> tuple[Any, list[dict[Any, Any]]]:
                return run(*args, **kwargs), [
                    {key: it for key, it in now.items() if it is not old.get(key)}
                    for old, now in zip(before, mappings, strict=True)
                ]

            if (traced := self._traced.get(key := situation())) is None:
                traced = self._trace(with_changes, given)
                is_closed = all(isinstance(it, Need) or id(it) in self._ambient for it in traced.extras)
                if is_closed and situation() == key:  # else running it has effects
                    self._traced[key] = traced
            index = next(turns, indices[-1])
            extras = [self._state(it, index) if isinstance(it, Need) else it for it in traced.extras]
            result, changes = self._call(traced, index, [*given, *extras])
            for mapping, changed in zip(mappings, changes, strict=True):
                mapping.update(changed)
            return result

        return call

    def _state(self, need: Need, layer: int) -> Tensor:
        with without_top_mode():
            tensor = self._states.of_layer(need, layer)
        if not self._recorder.scope.knows(tensor):
            self._recorder.scope.bind(tensor, self._recorder.value_like(tensor))
        return tensor

    def _trace(self, run: Callable[[], Any], given: list[FakeTensor]) -> _Traced:
        outer = self._recorder.scope
        self._recorder.scope = scope = Scope(outer)
        self._inside = True
        for tensor in given:
            scope.read(tensor)
        returned, structure = pytree.tree_flatten(result := run())
        self._recorder.scope, self._inside = outer, False
        outputs = [scope.read(leaf) for leaf in returned if isinstance(leaf, Tensor)]
        tensors = [tensor for tensor, _ in scope.inputs]
        changed = [at for at, (tensor, value) in enumerate(scope.inputs) if scope.read(tensor) is not value]
        outputs += [scope.read(tensors[at]) for at in changed]
        nodes = needed_for(outputs, scope.nodes)
        read = {*outputs, *(operand for node in nodes for operand in node.operands)}
        taken = [at for at, (_, value) in enumerate(scope.inputs) if value in read or not self._drops_unread]
        body = Graph(tuple(scope.inputs[at][1] for at in taken), nodes, tuple(outputs))
        with without_modes():
            body = self._bodies.setdefault(body.digest, body)
        passed_on = {
            at: source for at, leaf in enumerate(returned) for source, t in enumerate(tensors) if leaf is t
        }
        new = [leaf for at, leaf in enumerate(returned) if isinstance(leaf, Tensor) and at not in passed_on]
        twins = scope.sharing_memory([*tensors, *new])
        extras = [self._needs.pop(id(tensor), tensor) for tensor in tensors[len(given) :]]
        named = sum(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result[0]))
        return _Traced(body, taken, extras, returned, named, structure, passed_on, changed, twins)

    def _call(self, traced: _Traced, layer: int, inputs: list[Tensor]) -> Any:
        scope = self._recorder.scope
        results = tuple(replace(value) for value in traced.body.outputs)
        call = LayerCall(traced.body, layer, returned=traced.named)
        arguments = {"inputs": [scope.read(inputs[at]) for at in traced.taken]}
        scope.nodes.append(Node(call, arguments, results, current_location(), traced.body.writes_state))
        scope.location = current_location()
        for at, value in zip(traced.changed, results[len(results) - len(traced.changed) :], strict=True):
            if at in scope.sharing_memory(inputs):
                scope.forbid_writes(inputs[at])
            scope.write(inputs[at], value)
        leaves, values, tensors = list(traced.returned), iter(results), list(inputs)
        for at, leaf in enumerate(leaves):
            if at in traced.passed_on:
                leaves[at], _ = inputs[traced.passed_on[at]], next(values)
            elif isinstance(leaf, Tensor):
                with without_top_mode():
                    leaves[at] = torch.empty(leaf.shape, dtype=leaf.dtype)
                scope.bind(leaves[at], next(values))
                tensors.append(leaves[at])
        for at in traced.twins:
            scope.forbid_writes(tensors[at])
        return pytree.tree_unflatten(leaves, traced.structure)


def _describe_module(layer: nn.Module, numbers: dict[int, int]) -> Iterator[object]:
    for name, module in layer.named_modules(remove_duplicate=False):
        attributes = {key: item for key, item in vars(module).items() if key not in MODULE_PARTS}
        if module is layer:
            del attributes[CALL]
        yield name, type(module), _describe([attributes, *tensor_slots(module)], numbers)


def _describe(item: Any, numbers: dict[int, int], depth: int = 2) -> Hashable:
    """Equal only for things that a layer cannot tell apart.

    What is not understood goes by its identity and, `depth` objects deep, its attributes.
    """
    if isinstance(item, _PLAIN):
        return repr(item)
    if isinstance(item, LayerNumber):
        return LayerNumber, int(item) if item.was_read else None
    if isinstance(item, dict):
        return tuple((key, _describe(value, numbers, depth)) for key, value in item.items())
    if isinstance(item, list | tuple | set):
        return type(item), tuple(_describe(part, numbers, depth) for part in item)
    if id(item) in numbers:
        return numbers[id(item)], str(item.shape), item.dtype
    if type(item) is Tensor and not item.is_meta:
        return item.shape, item.dtype, constant_of(item).bytes
    if depth and not isinstance(item, Tensor | ModuleType) and not callable(item):
        return _Identity(item), _describe(getattr(item, "__dict__", None), numbers, depth - 1)
    return _Identity(item)


@dataclass(frozen=True, eq=False)
class _Identity:
    item: object

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item
