"""Matrix products on a CPU, from weights as they are stored.

A few rows of x are bound by memory, and meet the weight as it streams by. Many rows are bound by arithmetic:
for them, a panel of the weight at a time is taken apart and packed for the vector unit, on the stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.codings import Coding, Words
from sharding.compiler.kernels.cpu.panels import Panels, RowOf, panel_width
from sharding.compiler.kernels.cpu.vectors import sum_each
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.mlir import Register

STREAMS = 4  # sums that one row of x keeps going; enough to hide the latency of an addition


def many_rows(coding: Coding) -> int:
    """From so many on, packing pays."""
    return 12 if coding.group else 21


@dataclass(frozen=True)
class Product:
    """Writes the code of one workgroup: outputs `first` to `last`, for some rows of x.

    The last tile steps back to fit, and so computes some of the workgroup's outputs a second time.
    """

    kernel: Kernel
    words: Words
    x: Activations
    result: Buffer
    partial: Buffer  # the sums so far, in rows that are a little longer than the result's
    outputs: int  # there are at least so many
    first: Register
    last: Register

    def multiply(self, count: Register, row_of: RowOf) -> None:
        code, coding = self.kernel.code, self.words.coding
        panels = Panels(self.kernel, self.words, self.x, self.partial, self.outputs, self.first, self.last)
        if self.words.weight.lies_by_outputs:
            with code.when(count.compare("ne", 0)):
                panels.multiply(count, row_of, self.result)
            return
        if self.outputs >= panel_width(coding.unit) and coding.lanes == coding.unit.lanes:
            with code.when(count.compare("uge", many_rows(coding))):
                panels.multiply(count, row_of, self.result)
            count = count.where(count.compare("ult", many_rows(coding)), 0)
        # The sums of a tile, a vector for each of its columns and one of x fill the registers.
        height = 4
        width = min(self.outputs, (4 if coding.unit.registers >= 32 else 2) // (2 if coding.group else 1))
        tall, streams = count // height * height, min(STREAMS, self.outputs)
        # All rows take a few outputs before the next, so that only the first ones wait for memory.
        with code.each(self.first, self.last, STREAMS) as nominal:
            output = nominal.min(self.last - streams)
            with code.each(0, tall, height) as turn, code.each(0, streams, width) as step:
                self._tile(
                    [row_of(turn + it) for it in range(height)], output + step.min(streams - width), width
                )
            with code.each(tall, count) as turn:
                self._tile([row_of(turn)], output, streams)

    def _tile(self, rows: Sequence[tuple[Register, Register]], output: Register, width: int) -> None:
        """Dot products along the weight's rows, with the lanes summed at the end."""
        code, coding = self.kernel.code, self.words.coding

        def add_block(block: Register, sums: list[Register]) -> list[Register]:
            self._prefetch_next_tile(output, width, block)
            sources, height = [source for source, _ in rows], len(rows)
            by_column = (sums[at : at + height] for at in range(0, len(sums), height))
            return [
                it
                for at, own in enumerate(by_column)
                for it in self._add_block(sources, output + at, block, own)
            ]

        zero = code.constant(0, f"vector<{coding.lanes}xf32>")
        sums = code.loop(0, coding.blocks, 1, add_block, [zero] * (width * len(rows)))
        for at, (_, target) in enumerate(rows):
            self.result[target, output] = sum_each(sums[at :: len(rows)])

    def _add_block(
        self, rows: Sequence[Register], output: Register, block: Register, sums: Sequence[Register]
    ) -> list[Register]:
        coding, x, start = self.words.coding, self.x, self.words.coding.start_of(block)
        words = self.words.at(output, start, coding.lanes)
        if coding.inputs % coding.block and not self.words.weight.quantization:  # 0 times infinity is NaN
            lanes = self.kernel.code.constant(range(coding.lanes), words.type)
            words = words.where(
                lanes.compare("sge", coding.repeated_words(block).cast("index_cast", "i32")), 0
            )
        steps = self.words.steps(words)

        def add_plane(total: Register, row: Register, plane: int) -> Register:
            for number, step in enumerate(steps):
                total = coding.dot.add(total, x.vector(row, block, plane, number), step)
            return total

        if not coding.group:
            return [add_plane(total, row, 0) for row, total in zip(rows, sums, strict=True)]
        scale, zero = self.words.scale_and_zero(output, start, coding.lanes)
        results = []
        for row, total in zip(rows, sums, strict=True):
            whole = x.negated_sums(row, block) * zero
            if coding.dot.planes == 2:
                whole += add_plane(words.like(0), row, 0) << 8
            whole = add_plane(whole, row, coding.dot.planes - 1)
            results.append(whole.cast("sitofp", "f32").times_plus(scale * x.scale(row, block), total))
        return results

    def _prefetch_next_tile(self, output: Register, width: int, block: Register) -> None:
        """The next tile's rows are one run of memory, which is asked for as fast as this one's is used."""
        coding = self.words.coding
        for ahead in self.words.lines(width * coding.block):
            self.words.prefetch(output + STREAMS, block * (coding.block * width), ahead)
