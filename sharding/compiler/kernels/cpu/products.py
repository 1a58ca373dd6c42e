"""Matrix products on a CPU, from weights as they are stored.

A few rows of x are bound by memory, and meet the weight as it streams by. Many rows are bound by arithmetic:
for them, a panel of the weight at a time is expanded and packed for the vector unit, on the stack.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.vectors import VectorUnit, add_products, sum_each, transposed
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.weight_parts import Run, WeightParts
from sharding.compiler.mlir import Register, static

CACHE_LINE = 64
STREAMS = 4  # sums that one row of x keeps going; enough to hide the latency of an addition
ROWS_AHEAD = 16  # of a transposed weight
MANY_ROWS = 16  # from here on, packing pays
PANEL_ELEMENTS = 4096  # half of a small L1 cache

RowOf = Callable[[Register], tuple[Register, Register]]  # a turn's row in x, and in the result


def panel_width(unit: VectorUnit) -> int:
    return 2 * unit.lanes


def block_size(weight: WeightParts, unit: VectorUnit) -> int:
    """How many outputs a workgroup computes: a multiple of every tile's width."""
    return 2 * STREAMS * unit.lanes if weight.lies_by_outputs else math.lcm(12, panel_width(unit))


@dataclass(frozen=True)
class Product:
    """Writes the code of one workgroup: outputs `first` to `last`, for some rows of x.

    The last tile steps back to fit, and so computes some of the workgroup's outputs a second time.
    """

    kernel: Kernel
    unit: VectorUnit
    weight: WeightParts
    parts: dict[str, Buffer]
    expert: tuple[Register, ...]
    x: Buffer
    result: Buffer
    first: Register
    last: Register

    @property
    def _inputs(self) -> int:
        return static(self.x.shape[1])

    @property
    def _outputs(self) -> int:
        return static(self.weight.outputs)

    def multiply(self, count: Register, row_of: RowOf) -> None:
        code = self.kernel.code
        if self._outputs >= panel_width(self.unit):
            is_few = count.compare("ult", MANY_ROWS)
            with code.when(count.compare("uge", MANY_ROWS)):
                self._by_panels(count, row_of)
            count = count.where(is_few, 0)
        # The sums of a tile, a vector for each of its columns and one of x fill the registers.
        height, width = 4, 4 if self.unit.registers >= 32 else 2 if self.weight.lies_by_outputs else 3
        tall = count // height * height
        for start, stop, rows, columns in ((0, tall, height, width), (tall, count, 1, STREAMS)):
            with code.each(start, stop, rows) as turn:
                sources, targets = zip(*(row_of(turn + step) for step in range(rows)), strict=True)
                (self._by_columns if self.weight.lies_by_outputs else self._by_rows)(
                    sources, targets, columns
                )

    def _by_rows(self, sources: Sequence[Register], targets: Sequence[Register], width: int) -> None:
        """Dot products along the weight's rows, with the lanes summed at the end."""
        code, lanes, width = self.kernel.code, self.unit.lanes, min(width, self._outputs)
        whole = self._inputs // lanes * lanes
        with code.each(self.first, self.last, width) as nominal:
            output = nominal.min(self.last - width)
            outputs = [output + step for step in range(width)]

            def add_vectors(at: Register, sums: list[Register]) -> list[Register]:
                self._prefetch_next_tile(output, width, at)
                weights = [self._vector(row, at) for row in outputs]
                return add_products((self.x.vector((row, at), lanes) for row in sources), weights, sums)

            def add_scalars(at: Register, sums: list[Register]) -> list[Register]:
                return add_products((self.x[row, at] for row in sources), [self._column(outputs, at)], sums)

            zero = code.constant(0, f"vector<{lanes}xf32>")
            sums = code.loop(0, whole, lanes, add_vectors, [zero] * (width * len(sources)))
            totals = [sum_each(sums[at : at + width]) for at in range(0, len(sums), width)]
            if whole < self._inputs:
                totals = code.loop(whole, self._inputs, 1, add_scalars, totals)
            for row, total in zip(targets, totals, strict=True):
                self.result[row, output] = total

    def _by_columns(self, sources: Sequence[Register], targets: Sequence[Register], width: int) -> None:
        """For a weight stored [inputs, outputs]: each element of x scales a run of one of its rows."""
        code, columns = self.kernel.code, min(width * self.unit.lanes, self._outputs)
        with code.each(self.first, self.last, columns) as nominal:
            output = nominal.min(self.last - columns)

            def add_row(at: Register, sums: list[Register]) -> list[Register]:
                return add_products(
                    (self.x[row, at] for row in sources), [self._run(at, output, columns)], sums
                )

            sums = code.loop(
                0, self._inputs, 1, add_row, [code.constant(0, f"vector<{columns}xf32>")] * len(sources)
            )
            for row, total in zip(targets, sums, strict=True):
                self.result[row, output] = total

    def _by_panels(self, count: Register, row_of: RowOf) -> None:
        code, width = self.kernel.code, panel_width(self.unit)
        height, depth = 3 * self.unit.registers // 8, PANEL_ELEMENTS // width
        panel = self.kernel.scratch([depth, width], "f32")
        with code.each(self.first, self.last, width) as nominal, code.each(0, self._inputs, depth) as begin:
            output, end = nominal.min(self.last - width), (begin + depth).min(self._inputs)
            self._pack(panel, output, begin, end)
            with code.each(0, count, height) as turn:
                sources, targets = zip(
                    *(row_of((turn + step).min(count - 1)) for step in range(height)), strict=True
                )

                def add_input(at: Register, sums: list[Register]) -> list[Register]:
                    return add_products(
                        (self.x[row, at] for row in sources), [panel.vector((at - begin, 0), width)], sums
                    )

                so_far = [
                    self.result.vector((row, output), width).where(begin.compare("ne", 0), 0)
                    for row in targets
                ]
                for row, total in zip(targets, code.loop(begin, end, 1, add_input, so_far), strict=True):
                    self.result[row, output] = total

    def _pack(self, panel: Buffer, output: Register, begin: Register, end: Register) -> None:
        """Row i of the panel gets the weights of input `begin + i`."""
        code, lanes, width = self.kernel.code, self.unit.lanes, panel_width(self.unit)
        if self.weight.lies_by_outputs:
            with code.each(begin, end) as at:
                panel[at - begin, 0] = self._run(at, output, width)
            return
        whole = end // lanes * lanes
        with code.each(begin, whole, lanes) as at:
            self._prefetch_next_tile(output, width, at)
            with code.each(0, width, lanes) as half:
                square = [self._vector(output + half + step, at) for step in range(lanes)]
                for lane, column in enumerate(transposed(square)):
                    panel[at - begin + lane, half] = column
        if self._inputs % lanes:
            with code.each(whole, end) as at, code.each(0, width) as step:
                panel[at - begin, step] = self._read(output + step, at)

    def _prefetch_next_tile(self, output: Register, width: int, at: Register) -> None:
        """The next tile's rows are one run of memory, which is asked for as fast as this one's is used."""
        if self.weight.window is None:
            per_word = self.weight.part("values").per_word
            values = self.parts["values"]
            line = CACHE_LINE * 8 // int(values.element.lstrip("bfi"))
            for ahead in range(0, math.ceil(width * self.unit.lanes / per_word), line):
                values.prefetch((*self.expert, output + width, at * width // per_word + ahead))

    def _read(self, output: Register, at: Register, lanes: int = 0, aligned: int = 1) -> Register:
        indices = (*self.expert, *((at, output) if self.weight.transposed else (output, at)))
        return self.weight.read(Run(indices, lanes, aligned), self.parts)

    def _run(self, at: Register, output: Register, count: int) -> Register:
        return self._read(output, at, count, math.gcd(count, self._outputs))

    def _column(self, rows: Sequence[Register], at: Register) -> Register:
        return self.kernel.code.vector([self._read(row, at) for row in rows])

    def _vector(self, row: Register, column: Register) -> Register:
        return self._read(row, column, self.unit.lanes, self.unit.lanes)
