"""One rank's program as an MLIR module: each distinct layer once, and its weights as named parameters."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sharding.compiler import mlir
from sharding.compiler.function import Function, Held, Lowered, UnsupportedError, element_of
from sharding.compiler.fusion import fuse
from sharding.compiler.kernels.formula import Formula
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.mlir import Code, Tensor, formals, names, quoted, types
from sharding.compiler.operations import LOWERINGS, VIEW, import_cache, shortcut
from sharding.compiler.record import Slot, placeholder
from sharding.compiler.stored import Stored
from sharding.compiler.torch_dialect import lower_with_torch
from sharding.graph.program import Call, Collective, Constant, Node, Program, Table, Value, needed_for
from sharding.graph.sites import Site, refusal
from sharding.theta import Lazy

Operand = Tensor | mlir.Value

# Unless it knows a weight's device, IREE copies the weight on every call that it is passed to.
_ON_THE_DEVICE = "{stream.affinity = #hal.device.promise<@__device_0>}"

_STORED_ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "i1"}


@dataclass(frozen=True)
class Source:
    """A module's text. Its parameters go by `placeholder`, so stages that differ only in them are equal."""

    text: str
    parameters: tuple[Slot, ...]
    sites: frozenset[Site]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def write_module(
    program: Program,
    weights: Mapping[Value, tuple[str, Lazy]],
    caches: Sequence[Value],
    entries: Sequence[str],
    kernels: Kernels,
) -> Source:
    """Each of `entries` takes the program's inputs that are neither weights nor caches, then the caches."""
    return _Module(kernels).write(program, weights, caches, entries)


def _flatten(lowered: Lowered) -> list[Operand]:
    if isinstance(lowered, Stored):
        return list(lowered.parts.values())
    assert not isinstance(lowered, Formula)
    return [lowered.view if isinstance(lowered, Held) else lowered]


def _define_entry(name: str, arguments: Sequence[Operand], results: Sequence[Tensor], body: str) -> str:
    return (
        f"util.func public @{name}({formals(arguments)}) -> ({types(results)}) {{\n"
        f"{body}\n  util.return {names(results)} : {types(results)}\n}}"
    )


def _define_inner(name: str, arguments: Sequence[Operand], results: Sequence[Tensor], code: Code) -> str:
    """A function that is never inlined, and whose signature IREE leaves alone.

    IREE's interprocedural pass merges two parameters once a later call gives both the same value, which
    turns f(a, b) into f(a, a). It skips functions with a tied result, so each hands back a token.
    """
    token = code.fresh("index")
    returned: list[Operand] = [token, *results]
    return (
        f"util.func private @{name}({formals([token, *arguments])}) -> ({_tied(token, results)})"
        " attributes {inlining_policy = #util.inline.never} {\n"
        f"{code.text()}\n  util.return {names(returned)} : {types(returned)}\n}}"
    )


def _call_inner(code: Code, name: str, arguments: Sequence[Operand], results: Sequence[Tensor]) -> None:
    token = code.index(0)
    given: list[Operand] = [token, *arguments]
    taken: list[Operand] = [code.fresh("index"), *results]
    code.line(
        f"{names(taken)} = util.call @{name}({names(given)}) : ({types(given)}) -> ({_tied(token, results)})"
    )


def _tied(token: mlir.Value, results: Sequence[Tensor]) -> str:
    return ", ".join([token.name, *(result.type for result in results)])


def _varying_inputs(nodes: Sequence[Node]) -> set[tuple[Program, int]]:
    """The inputs of each layer function that are not one and the same value in all its calls."""
    first: dict[tuple[Program, int], Value] = {}
    return {
        (node.op.body, at)
        for node in nodes
        if isinstance(node.op, Call)
        for at, value in enumerate(node.operands)
        if first.setdefault((node.op.body, at), value) is not value
    }


class _Module:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._parameters: dict[object, tuple[int, Slot]] = {}
        self._globals: list[str] = []
        self._functions: list[str] = []
        self._layers: dict[object, str] = {}
        self._imports: set[str] = set()
        self._sites: set[Site] = set()

    def write(
        self,
        program: Program,
        weights: Mapping[Value, tuple[str, Lazy]],
        caches: Sequence[Value],
        entries: Sequence[str],
    ) -> Source:
        function = Function(self._kernels)
        given = [value for value in program.inputs if value not in weights and value not in caches]
        arguments = self._take_arguments(function, given, caches)
        for value, (name, shard) in weights.items():
            function.values[value] = self._load_weight(function, name, shard)
        results = self._lower(function, program.nodes, program.outputs)
        body = function.code.text()
        if entries[1:]:  # they share one copy of it
            self._functions.append(_define_inner("stage", arguments, results, function.code))
            forwarding = function.code.sibling()
            _call_inner(forwarding, "stage", arguments, results)
            body = forwarding.text()
        parts = [
            *(f"util.func private @comm.{name}({VIEW}) -> {VIEW}" for name in sorted(self._imports)),
            *self._globals,
            self._kernels.definitions(),
            *self._functions,
            *(_define_entry(entry, arguments, results, body) for entry in entries),
        ]
        parameters = tuple(slot for _, slot in self._parameters.values())
        return Source("\n".join(parts) + "\n", parameters, frozenset(self._sites))

    def _take_arguments(
        self, function: Function, given: Sequence[Value], caches: Sequence[Value]
    ) -> list[Operand]:
        """The host's arguments, from whose shapes the dynamic sizes are read."""
        code = function.code
        arguments: dict[Value, Operand] = {value: code.fresh(VIEW) for value in caches}
        unknown = code.fresh("index")
        for value in given:
            shape = [size if isinstance(size, int) else unknown for size in value.shape]
            arguments[value] = code.fresh_tensor(shape, element_of(value.dtype))
        for value in (*given, *caches):
            argument = arguments[value]
            for dim, size in enumerate(value.shape):
                if not isinstance(size, int) and size not in function.sizes:
                    read = (
                        f"tensor.dim {argument.name}, {code.index(dim).name} : {argument.type}"
                        if isinstance(argument, Tensor)
                        else f"hal.buffer_view.dim<{argument.name} : {VIEW}>[{dim}] : index"
                    )
                    function.sizes[size] = code.value(read, "index")
            function.values[value] = (
                replace(argument, shape=function.shape(value), origin="outside")
                if isinstance(argument, Tensor)
                else Held(argument)
            )
        return [arguments[value] for value in (*given, *caches)]

    def _load_weight(self, function: Function, name: str, shard: Lazy) -> Stored:
        parts = {}
        for role, part in shard.parts().items():
            shape = part.shape
            if shard.quantization and (
                role == "scale" or (role == "zero_point" and shard.quantization.per_word == 1)
            ):
                shape = shard.quantization.grid(shard.shape)
            element = _STORED_ELEMENTS.get(part.dtype.name, f"i{part.dtype.itemsize * 8}")
            # Tied weights are equal views of one storage, and so one parameter.
            parts[role] = self._load(function, (part, shape), Slot(name, role), shape, element)
        return Stored(parts, shard.shape, shard.quantization)

    def _load(
        self, function: Function, key: object, slot: Slot, shape: Sequence[int], element: str
    ) -> Tensor:
        number, _ = self._parameters.setdefault(key, (len(self._parameters), slot))
        if number == len(self._globals):
            named = f'#flow.parameter.named<"model"::"{placeholder(number)}">'
            self._globals.append(
                f"util.global private @p{number} {_ON_THE_DEVICE} = {named} : {mlir.shaped('tensor', shape, element)}"
            )
        load = f"util.global.load immutable @p{number}"
        return function.code.tensor(shape, element, lambda it: f"{load} : {it.type}", "outside")

    def _lower(self, function: Function, nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Tensor]:
        nodes = needed_for(outputs, nodes)
        function.uses.update([*outputs, *(operand for node in nodes for operand in set(node.operands))])
        varying = _varying_inputs(nodes)
        for node in nodes:
            function.code.location = self._location(node.site)
            try:
                if isinstance(node.op, Call):
                    self._call_layer(
                        function, node, [result in function.uses for result in node.results], varying
                    )
                else:
                    function.values.update(zip(node.results, self._lower_node(function, node), strict=True))
            except UnsupportedError as error:
                raise refusal(str(error), node.site) from None
        function.code.location = ""
        return [function.code.owned(function.tensor(value)) for value in outputs]

    def _location(self, site: Site | None) -> str:
        """No folder is named, so that a module is the same wherever its source is checked out."""
        if site is None:
            return ""
        self._sites.add(site)
        return f" loc({quoted(os.path.basename(site.file))}:{site.line}:0)"

    def _lower_node(self, function: Function, node: Node) -> Sequence[Lowered]:
        op, result = node.op, node.results[0]
        if isinstance(op, Table):
            return [self._load(function, node, Slot(values=op.values), result.shape, "i32")]
        if isinstance(op, Constant):
            data = (
                str(op.data.tolist()).lower() if element_of(result.dtype) == "i1" else f'"0x{op.bytes.hex()}"'
            )
            return [
                function.code.tensor(
                    result.shape,
                    element_of(result.dtype),
                    lambda it: f"arith.constant dense<{data}> : {it.type}",
                    "outside",
                )
            ]
        if isinstance(op, Collective):
            self._imports.add(op.name)
        lowered = shortcut(function, node) or fuse(function, node)
        if not lowered and op in LOWERINGS:
            lowered = LOWERINGS[op](function, node)
        if lowered:
            return [lowered]
        results, definition = lower_with_torch(function, node, f"operator{len(self._functions)}")
        self._functions.append(definition)
        return results

    def _call_layer(
        self, caller: Function, node: Node, wanted: Sequence[bool], varying: set[tuple[Program, int]]
    ) -> None:
        body: Program = node.op.body
        given = [
            caller.tensor(value) if isinstance(caller.values[value], Formula) else caller.values[value]
            for value in node.operands
        ]
        for at, lowered in enumerate(given):
            if isinstance(lowered, Tensor) and lowered.origin == "outside" and (body, at) in varying:
                given[at] = caller.code.owned(lowered)
        arguments = [
            *(caller.sizes[size] for size in body.symbols),
            *(part for it in given for part in _flatten(it)),
        ]
        forms = [(it.quantization, it.transposed, *it.parts) for it in given if isinstance(it, Stored)]
        key = (body, types(arguments), *forms, *wanted)
        if key not in self._layers:
            self._layers[key] = name = f"layer{len(self._layers)}"
            self._define_layer(name, body, given, wanted)
        kept = [value for value, is_wanted in zip(node.results, wanted, strict=True) if is_wanted]
        results = [caller.code.fresh_tensor(caller.shape(value), element_of(value.dtype)) for value in kept]
        _call_inner(caller.code, self._layers[key], arguments, results)
        caller.values.update(zip(kept, (caller.code.sized(it, "call") for it in results), strict=True))

    def _define_layer(
        self, name: str, body: Program, given: Sequence[Lowered], wanted: Sequence[bool]
    ) -> None:
        function = Function(self._kernels)
        code = function.code
        function.sizes = {size: code.fresh("index") for size in body.symbols}
        arguments: list[Operand] = list(function.sizes.values())
        for value, like in zip(body.inputs, given, strict=True):
            if isinstance(like, Stored):
                parts = {
                    role: code.fresh_tensor(part.shape, part.element) for role, part in like.parts.items()
                }
                function.values[value] = replace(like, parts=parts)
            elif isinstance(like, Held):
                function.values[value] = Held(code.fresh(VIEW))
            else:
                function.values[value] = code.fresh_tensor(function.shape(value), like.element)
            arguments += _flatten(lowered := function.values[value])
            if isinstance(lowered, Tensor):
                function.values[value] = code.sized(lowered, "outside")
            elif isinstance(lowered, Held):
                function.values[value] = import_cache(function, value, lowered)
        outputs = [value for value, is_wanted in zip(body.outputs, wanted, strict=True) if is_wanted]
        results = self._lower(function, body.nodes, outputs)
        self._functions.append(_define_inner(name, arguments, results, code))
