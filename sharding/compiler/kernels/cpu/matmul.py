"""Matmuls on a CPU, from weights as they are stored.

A few rows of x are bound by memory, and meet the weight as it streams by. Many rows are bound by arithmetic:
for them, a panel of the weight at a time is taken apart and packed for the vector unit, on the stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.packing import PackedWeight, Packing
from sharding.compiler.kernels.cpu.panels import Panels, RowOf, panel_width
from sharding.compiler.kernels.cpu.vectors import sum_each
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.mlir import Register, Size

AHEAD_BYTES = 1024


def many_rows(packing: Packing) -> int:
    """From so many on, packing pays."""
    if not packing.group:
        return 21
    return 7 if packing.dot.is_two_instructions else 12


@dataclass(frozen=True)
class Matmul:
    """Writes the code of one workgroup: outputs `first` to `last`, for some rows of x."""

    kernel: Kernel
    words: PackedWeight
    x: Activations
    result: Buffer
    partial: Buffer  # the sums so far, in rows that are a little longer than the result's
    outputs: int  # there are at least so many
    first: Register
    last: Register

    def multiply(self, count: Register, row_of: RowOf) -> None:
        by_panels = self._multiply_blocks(count, row_of)
        if self.words.packing.group:
            self._add_outliers(count, row_of, by_panels)

    def _add_outliers(self, count: Register, row_of: RowOf, by_panels: Register) -> None:
        """To the outputs that this workgroup has written: its range, or else its share of every stream."""
        code, outliers, streams = self.kernel.code, self.x.outliers, self.words.packing.unit.streams
        total = code.index(self.result.shape[1])
        last = self.last.where(by_panels, blocks(self.last, streams) * streams)
        with code.each(0, count) as turn:
            source, target = row_of(turn)
            with code.each(0, outliers.count(source)) as number, code.each(self.first, last) as place:
                at, value = outliers.at(source, number)
                output = place.where(by_panels, place // streams + place % streams * blocks(total, streams))
                with code.when(output.compare("ult", total)):
                    weight = self.words.element(output, at)
                    self.result[target, output] = weight.times_plus(value, self.result[target, output])

    def _multiply_blocks(self, count: Register, row_of: RowOf) -> Register:
        """Gives whether it went by panels."""
        code, packing = self.kernel.code, self.words.packing
        panels = Panels(self.kernel, self.words, self.x, self.partial, self.outputs, self.first, self.last)
        if self.words.weight.lies_by_outputs:
            with code.when(count.compare("ne", 0)):
                panels.multiply(count, row_of, self.result)
            return code.constant(1, "i1")
        by_panels = code.constant(0, "i1")
        if self.outputs >= panel_width(packing.unit) and packing.lanes == packing.unit.lanes:
            with code.when(by_panels := count.compare("uge", many_rows(packing))):
                panels.multiply(count, row_of, self.result)
            count = count.like(0).where(by_panels, count)
        # The sums of a tile, a vector for each of its columns and one of x fill the registers.
        height, width = 4, (4 if packing.unit.registers >= 32 else 2) // (2 if packing.group else 1)
        # A tile that repeats a row is faster than three single rows.
        tall, total = (count + 1) // height * height, code.index(self.result.shape[1])
        streams = packing.unit.streams
        apart = code.index(blocks(total, streams))

        def outputs(first: Register, stream: Size, columns: int) -> list[Register]:
            """Past the end it repeats `first`, which no other workgroup writes."""
            places = (first + apart * stream + apart * it for it in range(columns))
            return [place.where(place.compare("ult", total), first) for place in places]

        # The weight is cut into a stream for each column, and a workgroup takes its share of every stream.
        with (
            code.when(count.compare("ne", 0)),
            code.each(self.first // streams, blocks(self.last, streams)) as first,
        ):
            with code.each(0, tall, height) as turn, code.each(0, streams, width) as stream:
                rows = [row_of((turn + it).min(count - 1)) for it in range(height)]
                self._tile(rows, outputs(first, stream, width))
            with code.each(tall, count) as turn:
                self._tile([row_of(turn)], outputs(first, 0, streams))
        return by_panels

    def _tile(self, rows: Sequence[tuple[Register, Register]], outputs: Sequence[Register]) -> None:
        """Dot products along the weight's rows, with the lanes summed at the end."""
        code, packing, height = self.kernel.code, self.words.packing, len(rows)

        def add_block(block: Register, sums: list[Register]) -> list[Register]:
            sources, totals = [source for source, _ in rows], []
            for at, output in enumerate(outputs):
                totals += self._add_block(sources, output, block, sums[at * height :][:height])
            return totals

        zero = code.constant(0, f"vector<{packing.lanes}xf32>")
        sums = code.loop(0, packing.blocks, 1, add_block, [zero] * (len(outputs) * height))
        for at, (_, target) in enumerate(rows):
            for output, total in zip(outputs, sum_each(sums[at::height]).elements(), strict=True):
                self.result[target, output] = total

    def _add_block(
        self, rows: Sequence[Register], output: Register, block: Register, sums: Sequence[Register]
    ) -> list[Register]:
        packing, x, start = self.words.packing, self.x, self.words.packing.start_of(block)
        self.words.prefetch(output, start, AHEAD_BYTES)
        words = self.words.at(output, start, packing.lanes)
        if packing.inputs % packing.block and not self.words.weight.quantization:  # 0 times infinity is NaN
            lanes = self.kernel.code.constant(range(packing.lanes), words.type)
            words = words.where(
                lanes.compare("sge", packing.repeated_words(block).cast("index_cast", "i32")), 0
            )
        steps = self.words.steps(words)

        def add_plane(total: Register, row: Register, plane: int) -> Register:
            for number, step in enumerate(steps):
                total = packing.dot.add(total, x.vector(row, block, plane, number), step)
            return total

        if not packing.group:
            return [add_plane(total, row, 0) for row, total in zip(rows, sums, strict=True)]
        scale, zero = self.words.scale_and_zero(output, start, packing.lanes)
        results = []
        for row, total in zip(rows, sums, strict=True):
            whole = x.negated_sums(row, block) * zero
            if packing.dot.planes == 2:
                whole += add_plane(words.like(0), row, 0) << 8
            whole = add_plane(whole, row, packing.dot.planes - 1)
            results.append(whole.cast("sitofp", "f32").times_plus(scale * x.scale(row, block), total))
        return results
