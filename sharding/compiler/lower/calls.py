"""Defining and calling a module's functions, and what is passed to them by reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.parameter_names import parameter_at
from sharding.compiler.mlir import ON_THE_DEVICE, Code, Register, Size, Tensor, formals, names, types
from sharding.theta import Quantization

VIEW = "!hal.buffer_view"

_ELEMENTS = {f"float{bits}": (f"f{bits}", bits // 8) for bits in (16, 32, 64)}
_ELEMENTS |= {f"int{bits}": (f"i{bits}", bits // 8) for bits in (8, 16, 32, 64)}
_ELEMENTS |= {"bfloat16": ("bf16", 2), "uint8": ("i8", 1), "bool": ("i1", 1)}

Operand = Tensor | Register


@dataclass(frozen=True)
class StateForm:
    """State goes as the host's own buffer, so that writing to it copies nothing."""

    def open(self, code: Code, handles: Sequence[Register], shape: Sequence[Size], element: str) -> Tensor:
        # Without `consume`, IREE would protect the buffer with a copy.
        take = f"hal.tensor.import {ON_THE_DEVICE} consume {handles[0].name} : {VIEW}"
        return code.tensor(shape, element, lambda it: f"{take} -> {it.sized_type}")


@dataclass(frozen=True)
class WeightForm:
    """A weight goes as the numbers of its parts in the module's list of parameters."""

    parts: tuple[tuple[str, tuple[int, ...], str], ...]  # the role, shape and element type of each
    quantization: Quantization | None

    def open(
        self, code: Code, handles: Sequence[Register], shape: Sequence[Size], element: str
    ) -> WeightParts:
        numbered = zip(handles, self.parts, strict=True)
        parts = {
            role: parameter_at(code, number, sizes, stored) for number, (role, sizes, stored) in numbered
        }
        return WeightParts(parts, tuple(shape), self.quantization)


@dataclass(frozen=True)
class Reference:
    form: StateForm | WeightForm
    handles: tuple[Register, ...]


def imported(view: Register, shape: Sequence[Size], element: str) -> Tensor:
    take = f"hal.tensor.import {ON_THE_DEVICE} {view.name} : {VIEW}"
    return view.code.tensor(shape, element, lambda it: f"{take} -> {it.sized_type}", "outside")


def exported(tensor: Tensor) -> Register:
    return tensor.code.value(f"hal.tensor.export {tensor.name} : {tensor.sized_type} -> {VIEW}", VIEW)


def dimension(view: Register, dim: int) -> Register:
    return view.code.value(f"hal.buffer_view.dim<{view.name} : {VIEW}>[{dim}] : index", "index")


def view_of(view: Register, shape: Sequence[Size], dtype: str) -> Register:
    """The first bytes of a view's buffer, under another shape and one of numpy's types."""
    code, (element, width) = view.code, _ELEMENTS[dtype]
    buffer = code.value(f"hal.buffer_view.buffer<{view.name} : {VIEW}> : !hal.buffer", "!hal.buffer")
    kind = code.value(f"hal.element_type<{element}> : i32", "i32")
    encoding = code.value("hal.encoding_type<dense_row_major> : i32", "i32")
    sizes = names(map(code.index, shape))
    bounds = names(map(code.index, [0, code.product([width, *shape])]))
    return code.value(
        f"hal.buffer_view.create buffer({buffer.name} : !hal.buffer)[{bounds}] shape([{sizes}])"
        f" type({kind.name}) encoding({encoding.name}) : {VIEW}",
        VIEW,
    )


def define_entry(name: str, arguments: Sequence[Operand], results: Sequence[Operand], code: Code) -> str:
    returned = f"{names(results)} : {types(results)}" if results else ""
    return (
        f"util.func public @{name}({formals(arguments)}) -> ({types(results)}) {{\n"
        f"{code.text()}\n  util.return {returned}\n}}"
    )


def define_inner(name: str, arguments: Sequence[Operand], results: Sequence[Operand], code: Code) -> str:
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


def call_inner(code: Code, name: str, arguments: Sequence[Operand], results: Sequence[Operand]) -> None:
    token = code.index(0)
    given: list[Operand] = [token, *arguments]
    taken: list[Operand] = [code.fresh("index"), *results]
    code.line(
        f"{names(taken)} = util.call @{name}({names(given)}) : ({types(given)}) -> ({_tied(token, results)})"
    )


def _tied(token: Register, results: Sequence[Operand]) -> str:
    return ", ".join([token.name, *(result.type for result in results)])
