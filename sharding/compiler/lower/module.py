"""One rank's program as an MLIR module: each distinct layer once, and no weights."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sharding.bundle.manifest import Signature
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.lower.calls import (
    VIEW,
    Operand,
    Reference,
    StateForm,
    WeightForm,
    call_inner,
    define_entry,
    define_inner,
    dimension,
    exported,
    imported,
)
from sharding.compiler.lower.function import Function, Lowered, UnsupportedError, element_of
from sharding.compiler.lower.fusion import fuse
from sharding.compiler.lower.merging import PROJECT, merge_launches
from sharding.compiler.lower.operations import LOWERINGS, constant, shortcut
from sharding.compiler.lower.parameter_names import loader, parameter_at
from sharding.compiler.lower.projection import project
from sharding.compiler.lower.step import HeadProgram, Part, StepFunctions, StepProgram, define_head
from sharding.compiler.lower.torch_dialect import lower_with_torch
from sharding.compiler.mlir import Code, Register, Tensor, quoted
from sharding.compiler.record import Slot
from sharding.ir.graph import Collective, Constant, Graph, LayerCall, Node, Table, Value, needed_for
from sharding.ir.source_location import SourceLocation, refusal
from sharding.theta import Lazy

_STORED_ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "i1"}


@dataclass(frozen=True)
class LeftToIree:
    """An operator that shardc does not lower itself."""

    name: str
    location: SourceLocation | None
    text: str  # of a module that holds it alone


@dataclass(frozen=True)
class ModuleText:
    """A module's text. It lacks the listing, so stages that differ only in weights' names are equal."""

    text: str
    parameters: tuple[Slot, ...]
    locations: frozenset[SourceLocation]
    operators: tuple[LeftToIree, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


@dataclass(frozen=True)
class Program:
    """A function takes its graph's inputs that are neither weights nor states, and then the states."""

    name: str
    graph: Graph | StepProgram | HeadProgram
    weights: Mapping[Value, tuple[str, Lazy]]
    states: Sequence[Value | None]  # all of the device's; None for one that it does not touch


@dataclass(frozen=True)
class Chain:
    """A function that only calls some of the programs in turn."""

    name: str
    signature: Signature
    links: Mapping[str, Signature]


def write_module(programs: Sequence[Program], chains: Sequence[Chain], kernels: Kernels) -> ModuleText:
    return _Module(kernels).write(programs, chains)


class _Module:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._parameters: dict[object, int] = {}
        self._slots: list[Slot] = []
        self._sizes: list[int] = []
        self._functions: list[str] = []
        self._layers: dict[object, str] = {}
        self._imports: set[str] = set()
        self._locations: set[SourceLocation] = set()
        self._operators: list[LeftToIree] = []

    def write(self, programs: Sequence[Program], chains: Sequence[Chain]) -> ModuleText:
        by_name = {program.name: program for program in programs}
        entries = [it for chain in chains for it in self._chained(chain, list(map(by_name.pop, chain.links)))]
        entries += [entry for program in by_name.values() for entry in self._entries(program)]
        parts = [
            *(f"util.func private @comm.{name}({VIEW}) -> {VIEW}" for name in sorted(self._imports)),
            loader(self._sizes) if self._sizes else "",
            self._kernels.definitions(bool(self._imports)),
            *self._functions,
            *entries,
        ]
        return ModuleText(
            "\n".join(parts) + "\n", tuple(self._slots), frozenset(self._locations), tuple(self._operators)
        )

    def _entries(self, program: Program) -> list[str]:
        if isinstance(program.graph, StepProgram):
            functions = StepFunctions(
                program.name, program.graph, len(program.states), partial(self._part, program)
            )
            return functions.definitions(self._kernels)
        if isinstance(program.graph, HeadProgram):
            return [define_head(program.graph, len(program.states), partial(self._part, program))]
        function = Function(self._kernels)
        arguments = _take_tensors(function, _given(program, program.graph))
        arguments += _take_states(function, program.states)
        return [
            define_entry(program.name, arguments, self._body(function, program, program.graph), function.code)
        ]

    def _chained(self, chain: Chain, programs: Sequence[Program]) -> Iterator[str]:
        """The chain's function, and one for each of its links."""
        parts = {
            it.name: self._part(it, f"{it.name}_part", it.graph, True, shares_layers=True)
            for it in programs
            if isinstance(it.graph, Graph)
        }
        singles = (Chain(name, signature, {name: signature}) for name, signature in chain.links.items())
        for each in (chain, *singles):
            code = Code()
            given = {spec.name: code.fresh(VIEW) for spec in each.signature.arguments}
            states, known = [code.fresh(VIEW) for _ in programs[0].states], dict(given)
            for name, link in each.links.items():
                results = parts[name].call(code, [*(known[spec.name] for spec in link.arguments), *states])
                known.update(zip((spec.name for spec in link.results), results, strict=True))
            yield define_entry(each.name, [*given.values(), *states], results, code)

    def _part(
        self, program: Program, name: str, graph: Graph, takes_states: bool, *, shares_layers: bool = False
    ) -> Part:
        """IREE types a tensor by who owns its memory, so a part, which has several callers, takes views."""
        function, given = Function(self._kernels), _given(program, graph)
        function.shares_layers = shares_layers
        arguments = _take_views(function, given) + _take_states(
            function, program.states if takes_states else ()
        )
        results = list(map(exported, self._body(function, program, graph)))
        self._functions.append(define_inner(name, arguments, results, function.code))

        def call(code: Code, views: Sequence[Register]) -> list[Register]:
            call_inner(code, name, views, taken := [code.fresh(VIEW) for _ in results])
            return taken

        return Part(given, call)

    def _body(self, function: Function, program: Program, graph: Graph) -> list[Tensor]:
        read = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
        for value, (name, shard) in program.weights.items():
            if value in read:
                function.references[value] = self._list_weight(function, name, shard)
        return self._lower(function, graph.nodes, graph.outputs)

    def _number(self, key: object, slot: Slot, size: int) -> int:
        if key not in self._parameters:
            self._parameters[key] = len(self._slots)
            self._slots.append(slot)
            self._sizes.append(size)
        return self._parameters[key]

    def _list_weight(self, function: Function, name: str, shard: Lazy) -> Reference:
        forms, numbers, quantization = [], [], shard.quantization
        for role, part in shard.parts().items():
            shape = quantization.stored_shape(role, shard.shape) if quantization else part.shape
            forms.append((role, shape, _STORED_ELEMENTS.get(part.dtype.name, f"i{part.dtype.itemsize * 8}")))
            # Tied weights are equal views of one storage, and so one parameter.
            numbers.append(function.code.index(self._number(part, Slot(name, role), part.nbytes)))
        return Reference(WeightForm(tuple(forms), quantization), tuple(numbers))

    def _lower(self, function: Function, nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Tensor]:
        code, nodes = function.code, needed_for(outputs, nodes)
        if function.merges_launches:
            weights = [value for value, it in function.references.items() if isinstance(it.form, WeightForm)]
            nodes = needed_for(outputs, merge_launches(nodes, outputs, weights))
        function.calls_layers = any(isinstance(node.op, LayerCall) for node in nodes)
        function.uses.update([*outputs, *(operand for node in nodes for operand in set(node.operands))])
        # Work is not batched across an import, so weights, states and tables are all taken first.
        read_here = {
            *outputs,
            *(it for node in nodes if not isinstance(node.op, LayerCall) for it in node.operands),
        }
        for value, reference in function.references.items():
            if value in read_here:
                function.values[value] = reference.form.open(
                    code, reference.handles, function.shape(value), element_of(value.dtype)
                )
        varying = _varying_inputs(nodes)
        for node in sorted(nodes, key=lambda node: not isinstance(node.op, Table)):
            code.location = self._location(node.location)
            try:
                if isinstance(node.op, LayerCall):
                    self._call_layer(function, node, varying)
                else:
                    function.values.update(zip(node.results, self._lower_node(function, node), strict=True))
            except UnsupportedError as error:
                raise refusal(str(error), node.location) from None
        code.location = ""
        written = (
            it
            for node in nodes
            if node.writes_state and not isinstance(node.op, LayerCall)
            for it in node.results
        )
        for state in (function.tensor(value) for value in written if value not in function.uses):
            # Nothing reads it here, so IREE would drop the write, or return before it is done.
            code.value(f"util.optimization_barrier {state.name} : {state.type}", state.type)
        self._imports |= function.collectives
        return list(map(function.handed_out, outputs))

    def _location(self, location: SourceLocation | None) -> str:
        """No folder is named, so that a module is the same wherever its source is checked out."""
        if location is None:
            return ""
        self._locations.add(location)
        return f" loc({quoted(os.path.basename(location.file))}:{location.line}:0)"

    def _lower_node(self, function: Function, node: Node) -> Sequence[Lowered]:
        op, code = node.op, function.code
        if op is PROJECT:
            return project(function, node)
        if isinstance(op, Table):
            function.tables[node.results[0]] = op.values
            number = self._number(node, Slot(values=op.values), 4 * len(op.values))
            return [parameter_at(code, code.index(number), [len(op.values)], "i32")]
        if isinstance(op, Constant):
            if op.data.ndim == 1 and element_of(op.data.dtype) == "i32":
                function.tables[node.results[0]] = op.data.tolist()
            return [constant(code, op)]
        if lowered := shortcut(function, node) or fuse(function, node):
            return [lowered]
        if op in LOWERINGS and (made := LOWERINGS[op](function, node)):
            return [made] if isinstance(made, Tensor) else made
        results, definition = lower_with_torch(function, node, f"operator{len(self._functions)}")
        self._functions.append(definition)
        self._operators.append(
            LeftToIree(op.overloadpacket.__name__, node.location, definition.replace(" private", "", 1))
        )
        return results

    def _call_layer(self, caller: Function, node: Node, varying: set[tuple[Graph, int]]) -> None:
        body, code = node.op.body, caller.code
        references = [caller.references.get(value) for value in node.operands]
        arguments: list[Operand] = [caller.sizes[size] for size in body.symbols]
        for at, (value, reference) in enumerate(zip(node.operands, references, strict=True)):
            if reference:
                arguments += reference.handles
            else:
                tensor = caller.tensor(value)
                is_foreign = tensor.origin == "outside" and (caller.shares_layers or (body, at) in varying)
                arguments.append(code.copy(tensor, "argument") if is_foreign else tensor)
        wanted = [at for at, result in enumerate(node.results) if result in caller.uses]
        key = (
            body.digest if caller.shares_layers else body,
            *(reference and reference.form for reference in references),
            *wanted,
        )
        if key not in self._layers:
            self._layers[key] = f"layer{len(self._layers)}"
            self._define_layer(self._layers[key], body, references, [body.outputs[at] for at in wanted])
        kept = [node.results[at] for at in wanted]
        results = [code.fresh_tensor(caller.shape(value), element_of(value.dtype)) for value in kept]
        call_inner(code, self._layers[key], arguments, results)
        caller.values.update(zip(kept, (code.sized(it, "call") for it in results), strict=True))

    def _define_layer(
        self, name: str, body: Graph, references: Sequence[Reference | None], outputs: Sequence[Value]
    ) -> None:
        function = Function(self._kernels)
        code = function.code
        function.sizes = {size: code.fresh("index") for size in body.symbols}
        arguments: list[Operand] = list(function.sizes.values())
        exchanges = any(isinstance(node.op, Collective) for node in body.nodes)
        for value, like in zip(body.inputs, references, strict=True):
            if like:
                function.references[value] = replace(
                    like, handles=tuple(code.fresh(it.type) for it in like.handles)
                )
                arguments += function.references[value].handles
            else:
                arguments.append(tensor := code.fresh_tensor(function.shape(value), element_of(value.dtype)))
                function.values[value] = code.sized(_awaited(tensor) if exchanges else tensor, "outside")
        results = self._lower(function, body.nodes, outputs)
        self._functions.append(define_inner(name, arguments, results, code))


def _awaited(argument: Tensor) -> Tensor:
    """IREE traces each wait back through all of a layer's calls, and gives up after many collectives."""
    barrier = f"util.optimization_barrier {argument.name} : {argument.type}"
    return argument.code.tensor(argument.shape, argument.element, lambda _: barrier)


def _given(program: Program, graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value not in program.weights and value not in program.states]


def _read_sizes(function: Function, value: Value, read: Callable[[int], Register]) -> None:
    """The dynamic sizes come from the shapes of the host's arguments."""
    for dim, size in enumerate(value.shape):
        if not isinstance(size, int) and size not in function.sizes:
            function.sizes[size] = read(dim)


def _tensor_dimension(tensor: Tensor, dim: int) -> Register:
    code = tensor.code
    return code.value(f"tensor.dim {tensor.name}, {code.index(dim).name} : {tensor.type}", "index")


def _take_tensors(function: Function, given: Sequence[Value]) -> list[Operand]:
    code, unknown, arguments = function.code, function.code.fresh("index"), list[Operand]()
    for value in given:
        shape = [it if isinstance(it, int) else unknown for it in value.shape]
        arguments.append(tensor := code.fresh_tensor(shape, element_of(value.dtype)))
        _read_sizes(function, value, partial(_tensor_dimension, tensor))
        function.values[value] = replace(tensor, shape=function.shape(value), origin="outside")
    return arguments


def _take_views(function: Function, given: Sequence[Value]) -> list[Operand]:
    arguments = list[Operand]()
    for value in given:
        arguments.append(view := function.code.fresh(VIEW))
        _read_sizes(function, value, partial(dimension, view))
        function.values[value] = imported(view, function.shape(value), element_of(value.dtype))
    return arguments


def _take_states(function: Function, states: Sequence[Value | None]) -> list[Operand]:
    arguments = list[Operand]()
    for state in states:
        arguments.append(view := function.code.fresh(VIEW))
        if state:
            _read_sizes(function, state, partial(dimension, view))
            function.references[state] = Reference(StateForm(), (view,))
    return arguments


def _varying_inputs(nodes: Sequence[Node]) -> set[tuple[Graph, int]]:
    """The inputs of each layer function that are not one and the same value in all its calls."""
    first: dict[tuple[Graph, int], Value] = {}
    return {
        (node.op.body, at)
        for node in nodes
        if isinstance(node.op, LayerCall)
        for at, value in enumerate(node.operands)
        if first.setdefault((node.op.body, at), value) is not value
    }
