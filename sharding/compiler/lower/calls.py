"""Defining and calling a module's functions, and what is passed to them by reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.parameter_names import parameter_at
from sharding.compiler.mlir import ON_THE_DEVICE, Code, Register, Size, Tensor, formals, names, types
from sharding.theta import Quantization

VIEW = "!hal.buffer_view"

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


def define_entry(name: str, arguments: Sequence[Operand], results: Sequence[Tensor], code: Code) -> str:
    returned = f"{names(results)} : {types(results)}" if results else ""
    return (
        f"util.func public @{name}({formals(arguments)}) -> ({types(results)}) {{\n"
        f"{code.text()}\n  util.return {returned}\n}}"
    )


def define_inner(name: str, arguments: Sequence[Operand], results: Sequence[Tensor], code: Code) -> str:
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


def call_inner(code: Code, name: str, arguments: Sequence[Operand], results: Sequence[Tensor]) -> None:
    token = code.index(0)
    given: list[Operand] = [token, *arguments]
    taken: list[Operand] = [code.fresh("index"), *results]
    code.line(
        f"{names(taken)} = util.call @{name}({names(given)}) : ({types(given)}) -> ({_tied(token, results)})"
    )


def _tied(token: Register, results: Sequence[Tensor]) -> str:
    return ", ".join([token.name, *(result.type for result in results)])
