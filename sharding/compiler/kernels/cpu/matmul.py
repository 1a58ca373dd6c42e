"""Matmuls on a CPU, from weights as they are stored.

A few rows of x are bound by memory, and meet the weight as it streams by. Many rows are bound by arithmetic:
for them, a panel of the weight at a time is taken apart and packed for a tile, on the stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.packing import CHUNK_STEPS, PackedWeight, Packing
from sharding.compiler.kernels.cpu.panel import Panel, panel_width
from sharding.compiler.kernels.cpu.panels import multiply_by_panels
from sharding.compiler.kernels.cpu.tiles import AmxTile, Turns, vector_tile
from sharding.compiler.kernels.cpu.vectors import computed_here, sum_each
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.mlir import Register, Size, static

AHEAD_BYTES = 1024
LOWEST_TILE = 3  # fewer rows are as fast one by one
STRETCH_CHUNKS = 6  # of x, which for five rows take half of the first cache


Row = tuple[Activations, Register]


def many_rows(packing: Packing, has_amx: bool) -> int:
    """From so many on, packing pays."""
    if has_amx:
        return 12 if packing.group else 5
    return 12 if packing.group else 21


@dataclass(frozen=True)
class Matmul:
    """Writes the code of one workgroup: outputs `first` to `last`, for some rows of x."""

    kernel: Kernel
    words: PackedWeight
    x: Activations
    paired: Activations | None  # for AMX
    result: Buffer
    partial: Buffer  # the sums so far, in rows that are a little longer than the result's
    outputs: int  # there are at least so many
    first: Register
    last: Register
    heights: range  # of the tiles for few rows, such as a token and its drafts

    @cached_property
    def _memory(self) -> Buffer:
        """Of a panel."""
        lanes = min(self.x.packing.unit.lanes, self.outputs)
        return self.kernel.scratch([CHUNK_STEPS, self.outputs // lanes * lanes], "i32")

    def _panel(self, packing: Packing) -> Panel:
        words, lanes = replace(self.words, packing=packing), min(packing.unit.lanes, self.outputs)
        return Panel(self.kernel, words, self._memory, lanes, static(self._memory.shape[1]))

    def multiply(self, turns: Turns, rows: Register) -> None:
        """The number of `rows` picks the kernel: those of the whole product, or an expert's."""
        code, packing = self.kernel.code, self.x.packing
        is_many = rows.compare("uge", many_rows(packing, bool(self.paired)))
        if self.paired:
            with code.when(is_many):
                tile = AmxTile(self._panel(self.paired.packing), self.paired, self.partial)
                multiply_by_panels(tile, turns, self.first, self.last, self.result)
            turns = replace(turns, count=turns.count.like(0).where(is_many, turns.count))
        has_streams = not self.words.weight.lies_by_outputs
        is_wide = self.outputs == panel_width(packing.unit) and packing.lanes == packing.unit.lanes
        by_panels = code.constant(0, "i1")
        if not has_streams or (is_wide and not self.paired):
            with code.when(by_panels := is_many if has_streams else turns.count.compare("ne", 0)):
                on_vectors = vector_tile(self._panel(packing), self.x, self.partial)
                multiply_by_panels(on_vectors, turns, self.first, self.last, self.result)
        if has_streams:
            self._by_streams(replace(turns, count=turns.count.like(0).where(by_panels, turns.count)))
        if packing.group:
            self._add_outliers(turns, by_panels)

    def _add_outliers(self, turns: Turns, by_panels: Register) -> None:
        """To the outputs that this workgroup has written: its range, or else its share of every stream."""
        code, outliers, streams = self.kernel.code, self.x.outliers, self.words.packing.unit.streams
        total = code.index(self.result.shape[1])
        last = self.last.where(by_panels, blocks(self.last, streams) * streams)
        with code.each(0, turns.count) as turn:
            source, target = turns.row_of(turn)
            count = outliers.count(source)
            with code.when(count.compare("ne", 0)), code.each(self.first, last) as place:
                output = place.where(by_panels, place // streams + place % streams * blocks(total, streams))

                def product(number: Register) -> Register:
                    at, value = outliers.at(source, number)
                    return self.words.element(output, at) * value

                with code.when(output.compare("ult", total)):
                    self.result[target, output] += code.sum(count, product)

    def _by_streams(self, turns: Turns) -> None:
        """The rows go in the tallest tiles, and the rest in one more or one by one."""
        code, count, streams = self.kernel.code, turns.count, self.words.packing.unit.streams
        tallest = self.heights[-1]
        tiled = count.where((count % tallest).compare("uge", LOWEST_TILE), count // tallest * tallest)
        # The weight is cut into a stream for each column, and a workgroup takes its share of every stream.
        with (
            code.when(count.compare("ne", 0)),
            code.each(self.first // streams, blocks(self.last, streams)) as first,
        ):
            with code.each(0, tiled, tallest) as top:
                self._several_rows(turns, top, first)
            with code.each(tiled, count) as turn:
                (source, target), outputs = turns.row_of(turn), self._outputs(first, 0, streams)
                sums = self._add([(self.x, source)], outputs, 0, self.x.blocks, [self._zero()] * streams)
                self._write(target, outputs, sums)

    def _outputs(self, first: Register, stream: Size, columns: int) -> list[Register]:
        """Of so many streams. Past the end it repeats `first`, which no other workgroup writes."""
        total = self.kernel.code.index(self.result.shape[1])
        apart = self.kernel.code.index(blocks(total, self.words.packing.unit.streams))
        places = (first + apart * stream + apart * it for it in range(columns))
        return [place.where(place.compare("ult", total), first) for place in places]

    def _zero(self) -> Register:
        return self.kernel.code.constant(0, f"vector<{self.words.packing.lanes}xf32>")

    def _write(self, target: Register, outputs: Sequence[Register], sums: Sequence[Register]) -> None:
        for output, total in zip(outputs, sum_each(sums).elements(), strict=True):
            self.result[target, output] = total

    def _several_rows(self, turns: Turns, top: Register, first: Register) -> None:
        """A stretch of the inputs at a time meets every stream, so that x stays in the first cache."""
        code, packing, count = self.kernel.code, self.words.packing, turns.count
        # The sums of a tile, a vector for each of its columns and one of x fill the registers.
        width = (4 if packing.unit.registers >= 32 else 2) // (2 if packing.group else 1)
        streams, stretch = packing.unit.streams, STRETCH_CHUNKS * packing.blocks_per_chunk
        held = self.kernel.scratch([self.heights[-1], streams, packing.lanes], "f32")
        own = (count - top).min(self.heights[-1])
        with code.each(0, self.heights[-1]) as row, code.each(0, streams) as stream:
            held[row, stream, 0] = self._zero()
        for height in self.heights:
            with code.when(own.max(self.heights[0]).compare("eq", height)):
                rows = self._rows(turns, top, height)
                with code.each(0, self.x.blocks, stretch) as begin, code.each(0, streams, width) as stream:
                    places = [(row, stream + it, 0) for it in range(width) for row in range(height)]
                    sums = [held.vector(place, packing.lanes) for place in places]
                    end = (begin + stretch).min(self.x.blocks)
                    sums = self._add(rows, self._outputs(first, stream, width), begin, end, sums)
                    for place, total in zip(places, sums, strict=True):
                        held[place] = total
        with code.each(0, own) as row:
            sums = [held.vector((row, stream, 0), packing.lanes) for stream in range(streams)]
            self._write(turns.row_of(top + row)[1], self._outputs(first, 0, streams), sums)

    def _rows(self, turns: Turns, top: Register, height: int) -> list[Row]:
        if turns.are_neighbours and self.heights[0] == LOWEST_TILE:  # no tile then has rows to spare
            first = turns.row_of(top)[0]
            return [(replace(self.x, rows_ahead=it), first) for it in range(height)]
        return [(self.x, turns.row_of((top + it).min(turns.count - 1))[0]) for it in range(height)]

    def _add(
        self,
        rows: Sequence[Row],
        outputs: Sequence[Register],
        begin: Size,
        end: Size,
        sums: list[Register],
    ) -> list[Register]:
        """Dot products along some blocks of the weight's rows. `sums` go by output and then by row."""
        height = len(rows)

        def add_block(block: Register, sums: list[Register]) -> list[Register]:
            if not self.words.packing.group and height > 1:
                return self._add_floats(rows, outputs, block, sums)
            totals = []
            for at, output in enumerate(outputs):
                totals += self._add_block(rows, output, block, sums[at * height :][:height])
            return totals

        return self.kernel.code.loop(begin, end, 1, add_block, sums)

    def _words(self, output: Register, block: Register) -> Register:
        packing, start = self.words.packing, self.words.packing.start_of(block)
        self.words.prefetch(output, start, AHEAD_BYTES)
        words = self.words.at(output, start, packing.lanes)
        if packing.inputs % packing.block and not self.words.weight.quantization:  # 0 times infinity is NaN
            lanes = self.kernel.code.constant(range(packing.lanes), words.type)
            words = words.where(
                lanes.compare("sge", packing.repeated_words(block).cast("index_cast", "i32")), 0
            )
        return words

    def _add_floats(
        self, rows: Sequence[Row], outputs: Sequence[Register], block: Register, sums: list[Register]
    ) -> list[Register]:
        """Step by step and row by row, so that a vector of x needs its register only briefly."""
        packing, words = self.words.packing, [self._words(it, block) for it in outputs]
        for number in range(packing.steps):
            steps = [self.words.steps(it)[number] for it in words]
            for at, (x, row) in enumerate(rows):
                own = x.vector(row, block, 0, number)
                totals = map(packing.dot.add, sums[at :: len(rows)], repeat(own), steps)
                sums[at :: len(rows)] = [computed_here(packing.unit, it) for it in totals]
        return sums

    def _add_block(
        self, rows: Sequence[Row], output: Register, block: Register, sums: Sequence[Register]
    ) -> list[Register]:
        packing, start = self.words.packing, self.words.packing.start_of(block)
        steps = self.words.steps(words := self._words(output, block))

        def add_plane(total: Register, x: Activations, row: Register, plane: int) -> Register:
            for number, step in enumerate(steps):
                total = packing.dot.add(total, x.vector(row, block, plane, number), step)
            return total

        if not packing.group:
            return [add_plane(total, *row, 0) for row, total in zip(rows, sums, strict=True)]
        scale, zero = self.words.scale_and_zero(output, start, packing.lanes)
        if rows[1:]:  # the zero point then costs less in the weight than in each row's sums
            steps = [self.words.centred(it, zero) for it in steps]
        results = []
        for (x, row), total in zip(rows, sums, strict=True):
            whole = words.like(0) if rows[1:] else x.negated_sums(row, block) * zero
            if packing.dot.planes == 2:
                whole += add_plane(words.like(0), x, row, 0) << 8
            whole = add_plane(whole, x, row, packing.dot.planes - 1)
            result = whole.cast("sitofp", "f32").times_plus(scale * x.scale(row, block), total)
            results.append(computed_here(packing.unit, result) if rows[1:] else result)
        return results
