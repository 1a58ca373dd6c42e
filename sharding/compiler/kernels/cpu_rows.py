"""Chains of cheap operators as one CPU kernel, which goes along the rows of its result in vectors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sharding.compiler.kernels.executable import Executables, Kernel, blocks
from sharding.compiler.mlir import Size, Tensor, Value

ELEMENTS_PER_WORKGROUP = 16384
TYPICAL_ROW = 256  # of a dynamic length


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
    compute: Callable[[Reader, Place], Value]  # may give a scalar where all lanes are equal
    sections: frozenset[int] = frozenset()  # the columns at which `compute` changes its source
    cost: int = 0  # in operators
    sums_rows: bool = False

    @staticmethod
    def of(tensor: Tensor) -> Formula:
        return Formula(
            tensor.shape,
            tensor.element,
            lambda reader, at: reader.kernel.buffer(tensor).vector(at.indices, at.lanes),
        )


@dataclass
class Reader:
    kernel: Kernel
    lanes: int
    _known: dict[tuple[Formula, Place], Value] = field(default_factory=dict)
    _of_row: dict[tuple[Formula, tuple[Size, ...]], Value] = field(default_factory=dict)

    def read(self, formula: Formula, place: Place) -> Value:
        if formula.shape[-1:] in ((), (1,)):
            place = Place((*place.indices[:-1], 0)[: len(formula.shape)])
        if (formula, place) not in self._known:
            self._known[formula, place] = formula.compute(self, place)
        return self._known[formula, place]

    def once_per_row(self, formula: Formula, row: tuple[Size, ...], compute: Callable[[], Value]) -> Value:
        """Computed before the loop along the row in which it is asked for."""
        if (formula, row) not in self._of_row:
            with self.kernel.code.brought_forward():
                self._of_row[formula, row] = compute()
        return self._of_row[formula, row]

    def along(
        self,
        formula: Formula,
        row: tuple[Size, ...],
        step: Callable[[Place, Value, Value], Value],
        carried: Sequence[Value],
    ) -> list[Value]:
        """Call `step(place, values, running)` over a row. `carried` starts it for vectors and for scalars."""
        code, running = self.kernel.code, list(carried)
        edges = [0, *sorted(formula.sections), self.kernel.size(formula.shape[-1])]
        for start, stop in itertools.pairwise(edges):
            assert isinstance(start, int)
            whole = (stop - start) // self.lanes * self.lanes + start
            for kind, (first, last, lanes) in enumerate([(start, whole, self.lanes), (whole, stop, 0)]):

                def body(
                    column: Value, so_far: list[Value], lanes: int = lanes, start: int = start
                ) -> list[Value]:
                    place = Place((*row, column), lanes, start)
                    value = replace(self, _known={}).read(formula, place)
                    return [step(place, spread(value, lanes), so_far[0])]

                if first != last:
                    with code.postponed():
                        (running[kind],) = code.loop(first, last, lanes or 1, body, [running[kind]])
        return running


def spread(value: Value, lanes: int) -> Value:
    return value.broadcast(lanes) if lanes and not value.lanes else value


def evaluate(formula: Formula, result: Tensor, executables: Executables, lanes: int) -> Tensor:
    """Launch a kernel that fills `result`, which has the formula's shape."""
    kernel, (*leading, columns) = Kernel(), formula.shape
    code, target = kernel.code, kernel.buffer(result)
    share = max(1, ELEMENTS_PER_WORKGROUP // (columns if isinstance(columns, int) else TYPICAL_ROW))
    first = kernel.workgroup(0) * share

    def store(place: Place, value: Value, nothing: Value) -> Value:
        target[place.indices] = value
        return nothing

    with code.each(first, (first + share).min(code.product(target.shape[:-1]))) as number:
        Reader(kernel, lanes).along(formula, number.unravel(target.shape[:-1]), store, [code.index(0)] * 2)
    return executables.launch("rows", kernel, [blocks(result.code.product(leading), share)], result)
