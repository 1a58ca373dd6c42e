"""Chains of cheap operators, kept as formulas until one kernel computes them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.mlir import Register, Size, Tensor

COSTLY = 8  # the cost of a loop or of a transcendental function


@dataclass(frozen=True)
class Place:
    """A run of elements in a tensor's last dimension."""

    indices: tuple[Size, ...]  # of the first
    lanes: int = 0  # 0 is one scalar
    section: int = 0  # a column of the section that the run is in


@dataclass(frozen=True, eq=False)
class Formula:
    """A tensor that is not computed yet. Floats of any width are read as float32."""

    shape: tuple[Size, ...]
    element: str
    compute: Callable[[Reader, Place], Register]  # may give a scalar where all lanes are equal
    sections: frozenset[int] = frozenset()  # the columns at which `compute` changes its source
    cost: int = 0  # in operators
    sums_rows: bool = False
    shifts: int = 0  # its columns and those that it reads differ by multiples of this

    @staticmethod
    def of(tensor: Tensor) -> Formula:
        return Formula(
            tensor.shape,
            tensor.element,
            lambda reader, at: reader.kernel.buffer(tensor).vector(at.indices, at.lanes),
        )


Operand = Tensor | Formula


@dataclass
class Reader:
    """Writes the code that computes formulas' elements within one kernel, each only once."""

    kernel: Kernel
    lanes: int  # 0 on a GPU
    _known: dict[tuple[Formula, Place], Register] = field(default_factory=dict)
    _of_row: dict[tuple[Formula, tuple[Size, ...]], Register] = field(default_factory=dict)

    def read(self, formula: Formula, place: Place) -> Register:
        if formula.shape[-1:] in ((), (1,)):
            place = Place((*place.indices[:-1], 0)[: len(formula.shape)])
        if (formula, place) not in self._known:
            self._known[formula, place] = formula.compute(self, place)
        return self._known[formula, place]

    def nested(self) -> Reader:
        """For the inside of a loop or a branch, whose values are gone after it."""
        return replace(self, _known={})

    def sections_of(self, formula: Formula) -> list[tuple[int, Size]]:
        starts = [0, *sorted(formula.sections)]
        return list(zip(starts, [*starts[1:], self.kernel.size(formula.shape[-1])], strict=True))

    def once_per_row(
        self, formula: Formula, row: tuple[Size, ...], compute: Callable[[], Register]
    ) -> Register:
        """Computed before the loop along the row in which it is asked for."""
        if (formula, row) not in self._of_row:
            with self.kernel.code.brought_forward():
                self._of_row[formula, row] = compute()
        return self._of_row[formula, row]

    def along(
        self,
        formula: Formula,
        row: tuple[Size, ...],
        step: Callable[[Place, Register, Register], Register],
        carried: Sequence[Register],
    ) -> list[Register]:
        """Call `step(place, values, running)` over a row. `carried` starts it for vectors and for scalars."""
        code, running = self.kernel.code, list(carried)
        for start, stop in self.sections_of(formula):
            whole = (stop - start) // self.lanes * self.lanes + start if self.lanes else start
            for kind, (first, last, lanes) in enumerate([(start, whole, self.lanes), (whole, stop, 0)]):

                def body(
                    column: Register, so_far: list[Register], lanes: int = lanes, start: int = start
                ) -> list[Register]:
                    place = Place((*row, column), lanes, start)
                    value = self.nested().read(formula, place)
                    return [step(place, spread(value, lanes), so_far[0])]

                if first != last:
                    with code.postponed():
                        (running[kind],) = code.loop(first, last, lanes or 1, body, [running[kind]])
        return running

    def store(
        self,
        formula: Formula,
        row: tuple[Size, ...],
        target: Callable[[tuple[Size, ...]], tuple[Buffer, tuple[Size, ...]]],
    ) -> None:
        """One row. `target` says where an element belongs."""

        def put(place: Place, value: Register, nothing: Register) -> Register:
            buffer, at = target(place.indices)
            buffer[at] = value
            return nothing

        self.along(formula, row, put, [self.kernel.code.index(0)] * 2)


def spread(value: Register, lanes: int) -> Register:
    return value.broadcast(lanes) if lanes and not value.lanes else value
