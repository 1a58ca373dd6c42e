"""The body of an MLIR function: constants, loops and whole-tensor maps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from sharding.compiler.mlir.values import Number, Origin, Register, Size, Tensor, formals, names, types


def _literal(number: Number, like: Register) -> str:
    if not like.is_float:
        return str(int(number))
    if like.element == "f32":  # by its bits, which also spell infinities
        with np.errstate(over="ignore"):
            return f"0x{int(np.float32(number).view(np.uint32)):08X}"
    return f"{float(number):.9e}"


class Code:
    """The body of one function, written line by line."""

    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._waiting: list[list[str]] = []
        self._constants: dict[str, Register] = {}
        self._numbers = itertools.count()
        self._depth = 1
        self.location = ""

    def sibling(self) -> Code:
        """An empty body in which this one's names stay free."""
        other = Code()
        other._numbers = self._numbers
        return other

    def text(self) -> str:
        constants = [f"  {value.name} = arith.constant {text}" for text, value in self._constants.items()]
        return "\n".join(constants + self._entry + self._lines)

    def line(self, text: str) -> None:
        opens = text.endswith(("{", ":"))
        self._lines.append("  " * self._depth + text + ("" if opens else self.location))

    def at_entry(self, text: str) -> None:
        self._entry.append(f"  {text}")

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """What is written meanwhile goes after anything that is `brought_forward` out of it."""
        earlier, self._lines = self._lines, []
        self._waiting.append(earlier)
        yield
        self._lines = self._waiting.pop() + self._lines

    @contextmanager
    def brought_forward(self) -> Iterator[None]:
        later, self._lines = self._lines, self._waiting.pop()
        yield
        self._waiting.append(self._lines)
        self._lines = later

    @contextmanager
    def region(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    def fresh(self, type: str) -> Register:
        return Register(self, f"%v{next(self._numbers)}", type)

    def fresh_tensor(self, shape: Sequence[Size], element: str) -> Tensor:
        return Tensor(self, self.fresh("").name, tuple(shape), element)

    def value(self, operation: str, type: str) -> Register:
        result = self.fresh(type)
        self.line(f"{result.name} = {operation}")
        return result

    def tensor(
        self, shape: Sequence[Size], element: str, operation: Callable[[Tensor], str], origin: Origin = "here"
    ) -> Tensor:
        """The result of an operation whose text depends on the result's type."""
        result = replace(self.fresh_tensor(shape, element), origin=origin)
        self.line(f"{result.name} = {operation(result)}")
        return result

    def constant(self, number: Number | Sequence[int], type: str) -> Register:
        value = self.fresh(type)
        literal = str(list(number)) if isinstance(number, Sequence) else _literal(number, value)
        return self._constants.setdefault(
            f"dense<{literal}> : {type}" if value.lanes else f"{literal} : {type}", value
        )

    @cached_property
    def opaque_zero(self) -> Register:
        """An index that no pass can fold. It stands first, as work is not batched across it."""
        zero = self.fresh("index")
        self.at_entry(f"{zero.name} = util.unfoldable_constant 0 : index")
        return zero

    def index(self, size: Size) -> Register:
        return size if isinstance(size, Register) else self.constant(size, "index")

    def vector(self, elements: Sequence[Register]) -> Register:
        type = f"vector<{len(elements)}x{elements[0].type}>"
        return self.value(f"vector.from_elements {names(elements)} : {type}", type)

    def product(self, sizes: Iterable[Size]) -> Size:
        result: Size = 1
        for size in sizes:
            if isinstance(result, int) and isinstance(size, int):
                result *= size
            else:
                result = size if result == 1 else self.index(result) * size
        return result

    def loop(
        self,
        start: Size,
        stop: Size,
        step: int,
        body: Callable[[Register, list[Register]], Sequence[Register]],
        carried: Sequence[Register],
    ) -> list[Register]:
        """A loop that carries values from turn to turn; `body` returns the next ones."""
        results, inner = ([self.fresh(value.type) for value in carried] for _ in range(2))
        starts = ", ".join(f"{name.name} = {value.name}" for name, value in zip(inner, carried, strict=True))
        turn, header = self._loop_header(start, stop, step)
        with self.region(f"{names(results)} = {header} iter_args({starts}) -> ({types(carried)})"):
            self.line(f"scf.yield {names(body(turn, inner))} : {types(carried)}")
        return results

    def repeat(
        self,
        goes_on: Callable[[list[Register]], Register],
        body: Callable[[list[Register]], Sequence[Register]],
        carried: Sequence[Register],
    ) -> list[Register]:
        """A loop that turns while `goes_on` holds for the values that it carries."""
        results, tested, inner = ([self.fresh(value.type) for value in carried] for _ in range(3))
        starts = ", ".join(f"{name.name} = {value.name}" for name, value in zip(tested, carried, strict=True))
        with self.region(
            f"{names(results)} = scf.while ({starts}) : ({types(carried)}) -> ({types(carried)})"
        ):
            self.line(f"scf.condition({goes_on(tested).name}) {names(tested)} : {types(carried)}")
            self.line("} do {")
            self.line(f"^bb0({formals(inner)}):")
            self.line(f"scf.yield {names(body(inner))} : {types(carried)}")
        return results

    def choose(
        self,
        condition: Register,
        then: Callable[[], Sequence[Register]],
        otherwise: Callable[[], Sequence[Register]],
    ) -> list[Register]:
        """The values of the one branch that runs."""
        header = len(self._lines)
        with self.region(""):
            self.line(f"scf.yield {names(values := then())} : {types(values)}")
            self.line("} else {")
            self.line(f"scf.yield {names(otherwise())} : {types(values)}")
        results = [self.fresh(value.type) for value in values]
        self._lines[header] = (
            "  " * self._depth + f"{names(results)} = scf.if {condition.name} -> ({types(values)}) {{"
        )
        return results

    def sum(self, count: Size, term: Callable[[Register], Register]) -> Register:
        return self.loop(0, count, 1, lambda at, total: [total[0] + term(at)], [self.constant(0, "f32")])[0]

    @contextmanager
    def each(self, start: Size, stop: Size, step: int = 1) -> Iterator[Register]:
        turn, header = self._loop_header(start, stop, step)
        with self.region(header):
            yield turn

    def _loop_header(self, *bounds: Size) -> tuple[Register, str]:
        turn, (start, stop, step) = self.fresh("index"), map(self.index, bounds)
        return turn, f"scf.for {turn.name} = {start.name} to {stop.name} step {step.name}"

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        with self.region(f"scf.if {condition.name}"):
            yield

    def empty(self, shape: Sequence[Size], element: str) -> Tensor:
        return self.tensor(shape, element, lambda t: f"tensor.empty({names(t.dynamic_sizes)}) : {t.type}")

    def reshape(self, source: Tensor, shape: Sequence[Size]) -> Tensor:
        """The same bytes under another shape."""
        if tuple(shape) == source.shape:
            return source
        return self.tensor(
            shape,
            source.element,
            lambda t: f"flow.tensor.reshape {source.name} : {source.sized_type} -> {t.sized_type}",
            source.origin,
        )

    def sized(self, source: Tensor, origin: Origin) -> Tensor:
        """Tell IREE the dynamic sizes of an argument, or of a call's result."""
        if not source.dynamic_sizes:
            return replace(source, origin=origin)
        tie = f"flow.tensor.tie_shape {source.name} : {source.sized_type}"
        return self.tensor(source.shape, source.element, lambda _: tie, origin)

    def copy(self, source: Tensor, purpose: Literal["argument", "result"]) -> Tensor:
        """The tensor in new memory. Copies for different purposes are never merged.

        IREE types memory by who owns it, and fails if one function's calls disagree on that.
        """
        # Any plainer copy is folded away.
        always = self.opaque_zero.compare("ne", 1 if purpose == "argument" else 2)
        flat = self.reshape(source, [self.product(source.shape)])
        copy = self.map([flat], source.element, lambda value: value.where(always, 0))
        return self.reshape(copy, source.shape)

    def einsum(
        self,
        formula: str,
        operands: Sequence[Tensor],
        shape: Sequence[Size],
        element: str,
        body: Callable[..., Register],
        initial: float = 0,
    ) -> Tensor:
        """A `linalg.generic` over the letters of a formula such as `mk,nk->mn`.

        `body` takes a function that gives a letter's index, the operands' elements and, if a letter is
        reduced, the running result, which starts at `initial`.
        """
        *inputs, output = formula.replace("->", ",").removeprefix("," if not operands else "").split(",")
        letters = list(dict.fromkeys(output + "".join(inputs)))
        reduces = len(letters) > len(output)
        target = self.empty(shape, element)
        if reduces:
            start, blank = self.constant(initial, element), target
            fill = (
                f"linalg.fill ins({start.name} : {element}) outs({blank.name} : {blank.type}) -> {blank.type}"
            )
            target = self.tensor(shape, element, lambda _: fill)
        maps = ", ".join(f"affine_map<({', '.join(letters)}) -> ({', '.join(t)})>" for t in [*inputs, output])
        kinds = ", ".join('"parallel"' if letter in output else '"reduction"' for letter in letters)
        ins = f"ins({names(operands)} : {types(operands)}) " if operands else ""
        result = self.fresh_tensor(shape, element)
        elements = [self.fresh(tensor.element) for tensor in [*operands, target]]
        with self.region(
            f"{result.name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"{ins}outs({target.name} : {target.type})",
            f"}} -> {target.type}",
        ):
            self.line(f"^bb0({', '.join(f'{value.name}: {value.type}' for value in elements)}):")

            def index_of(letter: str) -> Register:
                return self.value(f"linalg.index {letters.index(letter)} : index", "index")

            value = body(index_of, *(elements if reduces else elements[:-1]))
            self.line(f"linalg.yield {value.name} : {element}")
        return result

    def generate(self, shape: Sequence[Size], element: str, body: Callable[..., Register]) -> Tensor:
        """A tensor whose elements `body` computes from their indices."""
        letters = _axes(len(shape))
        return self.einsum(f"->{letters}", [], shape, element, lambda index: body(*map(index, letters)))

    def map(self, operands: Sequence[Tensor], element: str, body: Callable[..., Register]) -> Tensor:
        """`body` applied to the elements of tensors of one shape."""
        letters = _axes(len(operands[0].shape))
        formula = f"{','.join([letters] * len(operands))}->{letters}"
        return self.einsum(formula, operands, operands[0].shape, element, lambda _, *values: body(*values))

    def convert(self, source: Tensor, element: str) -> Tensor:
        """A float tensor in another float type; any tensor in its own."""
        if source.element == element:
            return source
        return self.map([source], element, lambda value: value.to_f32().from_f32(element))


def _axes(rank: int) -> str:
    return "abcdefgh"[:rank]
