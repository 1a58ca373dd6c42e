"""Formulas that sum along their rows, such as norms: neighbouring threads share a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.formula import Formula, Place, Reader
from sharding.compiler.kernels.gpu.workgroup import Workgroup, power_of_two_from
from sharding.compiler.mlir import Register, Size

Step = Callable[[Place, Register, Register], Register]

MOST_THREADS = 256
_COLUMNS_PER_THREAD = 4


def threads_per_row(width: Size) -> int:
    if isinstance(width, Register) or width == 1:  # the width of what is summed is not known
        return 32
    return min(MOST_THREADS, power_of_two_from(width // _COLUMNS_PER_THREAD))


@dataclass
class RowReader(Reader):
    kernel: Workgroup
    threads: int = 1

    def along(
        self, formula: Formula, row: tuple[Size, ...], step: Step, carried: Sequence[Register]
    ) -> list[Register]:
        own = self.own_columns(formula, row, step, carried[1])
        return [carried[0], *self.kernel.across([own], lambda a, b: step(Place(row), b, a), self.threads)]

    def own_columns(self, formula: Formula, row: tuple[Size, ...], step: Step, running: Register) -> Register:
        code = self.kernel.code
        for start, stop in self.sections_of(formula):

            def body(column: Register, so_far: list[Register], start: int = start) -> list[Register]:
                place = Place((*row, column), 0, start)
                return [step(place, self.nested().read(formula, place), so_far[0])]

            first = self.kernel.thread % self.threads + start
            with code.postponed():
                (running,) = code.loop(first, stop, self.threads, body, [running])
        return running
