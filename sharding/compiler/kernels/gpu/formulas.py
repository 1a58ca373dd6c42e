"""Formulas on a GPU. One launch may compute several, and a thread takes a run of 16 bytes where it can."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.formula import Formula, Place, Reader, spread
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.workgroup import THREADS, Workgroup, power_of_two_from
from sharding.compiler.mlir import Code, Register, Size

Step = Callable[[Place, Register, Register], Register]
Store = Callable[[Workgroup, tuple[Size, ...], Register], None]  # from these indices on, these values

MOST_THREADS = 256
_RUN = 8  # elements, which of a 16-bit type are one access


def write_kernel(card: Card, caller: Code, jobs: Sequence[tuple[Formula, Store]]) -> tuple[Workgroup, Size]:
    """The kernel, and the number of its workgroups. Each formula has a run of those."""
    threads = max([THREADS, *(_threads_per_row(card, it) for it, _ in jobs if it.sums_rows)])
    kernel = Workgroup(card, threads, caller)

    def workgroups(formula: Formula, code: Code, shape: Sequence[Size]) -> Register:
        each = (
            _threads_per_row(card, formula)
            if formula.sums_rows
            else shape[-1] // (_lanes(card, formula) or 1)
        )
        return code.index(blocks(code.product([*shape[:-1], each]), threads))

    number = kernel.number()
    for formula, store in jobs:
        count = workgroups(formula, kernel.code, list(map(kernel.size, formula.shape)))
        with kernel.code.when(number.compare("ult", count)):
            fill = _fill_by_rows if formula.sums_rows else _fill_by_runs
            fill(kernel, number * threads + kernel.thread, formula, store)
        number -= count
    return kernel, reduce(add, (workgroups(it, caller, it.shape) for it, _ in jobs))


def _lanes(card: Card, formula: Formula) -> int:
    """The longest run that is aligned in all that the formula reads; 0 is a scalar."""
    if card.is_spirv or isinstance(formula.shape[-1], Register):
        return 0
    lanes = math.gcd(_RUN, formula.shape[-1], formula.shifts, *formula.sections)
    return lanes if lanes > 1 else 0


def _threads_per_row(card: Card, formula: Formula) -> int:
    width = formula.shape[-1]
    if isinstance(width, Register) or width == 1:  # the width of what is summed is not known
        return 32
    return min(MOST_THREADS, power_of_two_from(width // max(4, _lanes(card, formula))))


def _fill_by_runs(kernel: Workgroup, number: Register, formula: Formula, store: Store) -> None:
    code, lanes = kernel.code, _lanes(kernel.card, formula)
    *rows, width = map(kernel.size, formula.shape)
    sizes = [*rows, width // (lanes or 1)]
    with code.when(number.compare("ult", code.product(sizes))):
        *row, run = number.unravel(sizes)
        indices = (*row, run * (lanes or 1))
        for start, stop in Reader(kernel, 0).sections_of(formula):
            with (
                code.when(indices[-1].compare("uge", start) & indices[-1].compare("ult", stop)),
                code.postponed(),
            ):
                values = Reader(kernel, 0).read(formula, Place(indices, lanes, start))
                store(kernel, indices, spread(values, lanes))


def _fill_by_rows(kernel: Workgroup, number: Register, formula: Formula, store: Store) -> None:
    """For formulas that sum along their rows, such as norms: neighbouring threads share a row."""
    code, threads = kernel.code, _threads_per_row(kernel.card, formula)
    rows = list(map(kernel.size, formula.shape[:-1]))
    own, count = number // threads, code.product(rows)

    def put(place: Place, values: Register, nothing: Register) -> Register:
        with code.when(own.compare("ult", count)):  # spare threads only keep the others company
            store(kernel, place.indices, values)
        return nothing

    RowReader(kernel, 0, threads=threads).own_columns(
        formula, own.min(count - 1).unravel(rows), put, code.index(0)
    )


@dataclass
class RowReader(Reader):
    kernel: Workgroup
    threads: int = 1

    def along(
        self, formula: Formula, row: tuple[Size, ...], step: Step, carried: Sequence[Register]
    ) -> list[Register]:
        def combine(left: Register, right: Register) -> Register:
            return step(Place(row), right, left)

        own = self.own_columns(formula, row, step, spread(carried[1], _lanes(self.kernel.card, formula)))
        return [carried[0], *self.kernel.across([reduce(combine, own.elements())], combine, self.threads)]

    def own_columns(self, formula: Formula, row: tuple[Size, ...], step: Step, running: Register) -> Register:
        code, lanes = self.kernel.code, _lanes(self.kernel.card, formula)
        for start, stop in self.sections_of(formula):

            def body(column: Register, so_far: list[Register], start: int = start) -> list[Register]:
                place = Place((*row, column), lanes, start)
                return [step(place, spread(self.nested().read(formula, place), lanes), so_far[0])]

            first = self.kernel.thread % self.threads * (lanes or 1) + start
            with code.postponed():
                (running,) = code.loop(first, stop, self.threads * (lanes or 1), body, [running])
        return running
