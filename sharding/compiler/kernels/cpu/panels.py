"""The product of many rows: for each chunk of the inputs, each panel of the weight meets all rows of x.

So the panel stays in the first cache, and x's chunk and the workgroup's sums in the second.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.dots import add_matrices
from sharding.compiler.kernels.cpu.packing import PackedWeight, Packing
from sharding.compiler.kernels.cpu.vectors import VectorUnit, transposed
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import spread
from sharding.compiler.mlir import Register

_FEW_ROWS = 3  # up to so many are not worth a tile

RowOf = Callable[[Register], tuple[Register, Register]]  # a turn's row in x, and in the result


def panel_width(unit: VectorUnit) -> int:
    return unit.registers // 8 * unit.lanes


def _tile_height(packing: Packing) -> int:
    """Its sums take three quarters of the registers, or half if the dot needs some of its own."""
    sums = packing.unit.registers * (2 if packing.dot.is_two_instructions else 3) // 4
    return sums // (panel_width(packing.unit) // packing.unit.lanes * (1 + packing.by_matrices))


@dataclass(frozen=True)
class Panels:
    kernel: Kernel
    words: PackedWeight
    x: Activations
    partial: Buffer
    outputs: int
    first: Register
    last: Register

    @cached_property
    def _lanes(self) -> int:
        return min(self.words.packing.unit.lanes, self.outputs)

    @cached_property
    def _columns(self) -> range:
        """Where the panel's vectors start."""
        return range(
            0,
            min(panel_width(self.words.packing.unit), self.outputs) // self._lanes * self._lanes,
            self._lanes,
        )

    @cached_property
    def _panel(self) -> Buffer:
        packing = self.words.packing
        return self.kernel.scratch(
            [packing.blocks_per_chunk, packing.lanes, packing.steps, self._columns.stop], "i32"
        )

    @cached_property
    def _scales(self) -> Buffer:
        """Of each word of the panel."""
        packing = self.words.packing
        return self.kernel.scratch([packing.blocks_per_chunk, packing.lanes, self._columns.stop], "f32")

    def multiply(self, count: Register, row_of: RowOf, result: Buffer) -> None:
        code, packing, width = self.kernel.code, self.words.packing, self._columns.stop
        height, tiled = _tile_height(packing), count
        if self.words.weight.lies_by_outputs:
            tiled = count.where((count % height).compare("ugt", _FEW_ROWS), count // height * height)
        with code.each(0, count) as turn, code.each(self.first, self.last, width) as nominal:
            self.partial[row_of(turn)[1], nominal] = code.constant(0, f"vector<{width}xf32>")
        with (
            code.each(0, packing.blocks, packing.blocks_per_chunk) as begin,
            code.each(self.first, self.last, width) as nominal,
        ):
            output, end = (
                nominal.min(self.last - width),
                (begin + packing.blocks_per_chunk).min(packing.blocks),
            )
            is_last = (nominal + width).compare("uge", self.last)
            following = self.first.where(is_last, nominal + width), end.where(is_last, begin) * packing.block
            with code.each(begin, end) as block:
                if self.words.weight.lies_by_outputs:
                    self._pack_as_it_lies(output, block, begin, following)
                else:
                    self._pack_transposed(output, block, begin)
            with code.each(0, tiled, height) as turn:
                if not self.words.weight.lies_by_outputs:
                    self._prefetch(
                        *following, turn * width // count, ((turn + height) * width // count).min(width)
                    )
                self._tile([row_of((turn + it).min(count - 1)) for it in range(height)], nominal, begin, end)
            if self.words.weight.lies_by_outputs:
                with code.each(tiled, count) as turn:
                    self._tile([row_of(turn)], nominal, begin, end)
        with code.each(0, count) as turn, code.each(self.first, self.last, width) as nominal:
            target = row_of(turn)[1]
            result[target, nominal.min(self.last - width)] = self.partial.vector((target, nominal), width)

    def _prefetch(self, output: Register, at: Register, start: Register, stop: Register) -> None:
        """Each tile asks for its share of the next panel's rows."""
        packing = self.words.packing
        with self.kernel.code.each(start, stop) as row:
            for ahead in self.words.lines(packing.blocks_per_chunk * packing.block):
                self.words.prefetch(output + row, at, ahead)

    def _put(
        self, words: Register, place: tuple[Register, Register], column: Register | int, zero: Register | None
    ) -> None:
        steps = [self.words.centred(it, zero) if zero else it for it in self.words.steps(words)]
        if self.words.packing.by_matrices:  # two outputs' eight inputs in each vector
            steps = [steps[0].shuffle(steps[1], [it, it + 4, it + 1, it + 5]) for it in (0, 2)]
        for number, step in enumerate(steps):
            self._panel[*place, number, column] = step

    def _pack_as_it_lies(
        self, output: Register, block: Register, begin: Register, following: tuple[Register, Register]
    ) -> None:
        code, packing, weight = self.kernel.code, self.words.packing, self.words.weight
        start, together = packing.start_of(block), packing.group // packing.per_word or packing.lanes
        with (
            code.each(0, packing.lanes, together) as first,
            code.each(0, self._columns.stop, self._lanes) as column,
        ):
            zero = None
            if packing.group:
                scale, zero = self.words.scale_and_zero(
                    output + column, start + first * packing.per_word, self._lanes
                )
                self._scales[block - begin, first, column] = spread(scale, self._lanes)
            with code.each(first, first + together) as lane:
                ahead = following[1] + (block - begin) * packing.block + lane * packing.per_word
                packed = weight.part("values").per_word if weight.part("values").along != weight.axis else 1
                for step in range(0, packing.per_word, packed):
                    self.words.prefetch(following[0] + column, ahead + step)
                words = self.words.at(output + column, start + lane * packing.per_word, self._lanes)
                self._put(words, (block - begin, lane), column, zero)

    def _pack_transposed(self, output: Register, block: Register, begin: Register) -> None:
        code, packing, lanes = self.kernel.code, self.words.packing, self._lanes
        start, together = packing.start_of(block), packing.group // packing.per_word
        square, zeros = self.kernel.scratch([lanes, lanes], "i32"), self.kernel.scratch([lanes, lanes], "i32")
        with code.each(0, self._columns.stop, lanes) as column:
            with code.each(0, lanes) as row:
                square[row, 0] = self.words.at(output + column + row, start, lanes)
                if packing.group:
                    with code.each(0, lanes, together) as first:
                        own = self.words.scale_and_zero(
                            output + column + row, start + first * packing.per_word, 0
                        )
                        self._scales[block - begin, first, column + row], zeros[first, row] = own
            for number, words in enumerate(
                transposed([square.vector((row, 0), lanes) for row in range(lanes)])
            ):
                square[number, 0] = words
            with code.each(0, lanes) as lane:
                zero = zeros.vector((lane // together * together, 0), lanes) if packing.group else None
                self._put(square.vector((lane, 0), lanes), (block - begin, lane), column, zero)

    def _tile(
        self, rows: Sequence[tuple[Register, Register]], nominal: Register, begin: Register, end: Register
    ) -> None:
        """Rows may repeat, so all sums are read before any is written."""
        code, packing, sources = self.kernel.code, self.words.packing, [source for source, _ in rows]
        places = [(target, nominal + column) for _, target in rows for column in self._columns]

        def over_words(
            block: Register, start: Register, stop: Register | int, sums: list[Register], plane: int = 0
        ) -> list[Register]:
            return code.loop(
                start, stop, 1, lambda lane, it: self._add_word(sources, block, begin, lane, plane, it), sums
            )

        def so_far() -> list[Register]:
            return [self.partial.vector(place, self._lanes) for place in places]

        def keep(totals: Sequence[Register]) -> None:
            for place, total in zip(places, totals, strict=True):
                self.partial[place] = total

        if not packing.group:
            keep(
                code.loop(
                    begin,
                    end,
                    1,
                    lambda block, it: over_words(block, packing.repeated_words(block), packing.lanes, it),
                    so_far(),
                )
            )
            return
        together = packing.group // packing.per_word
        with (
            code.each(begin, end) as block,
            code.each(packing.repeated_words(block), packing.lanes, together) as first,
        ):
            zero = code.constant(0, f"vector<{self._lanes}xi32>")
            sums = over_words(
                block, first, first + together, [zero] * (len(places) * (1 + packing.by_matrices))
            )
            if packing.by_matrices:
                pairs = zip(sums[::2], sums[1::2], strict=True)
                sums = [(a.shuffle(b, [0, 1, 4, 5]) << 8) + a.shuffle(b, [2, 3, 6, 7]) for a, b in pairs]
            elif packing.dot.planes == 2:
                sums = over_words(block, first, first + together, [it << 8 for it in sums], plane=1)
            scales = [self._scales.vector((block - begin, first, it), self._lanes) for it in self._columns]
            factors = (scale * self.x.scale(row, block) for row in sources for scale in scales)
            keep(
                [
                    a.cast("sitofp", "f32").times_plus(b, c)
                    for a, b, c in zip(sums, factors, so_far(), strict=True)
                ]
            )

    def _add_word(
        self,
        rows: Sequence[Register],
        block: Register,
        begin: Register,
        lane: Register,
        plane: int,
        sums: list[Register],
    ) -> list[Register]:
        packing = self.words.packing

        def vector(step: int, column: int) -> Register:
            return self._panel.vector((block - begin, lane, step, column), self._lanes)

        if packing.by_matrices:
            halves, running = (
                [vector(half, column) for column in self._columns for half in (0, 1)],
                iter(sums),
            )
            matrices = (self.x.matrix(row, block, lane) for row in rows)
            return [add_matrices(next(running), matrix, half) for matrix in matrices for half in halves]
        for step in range(packing.steps):
            vectors, running = [vector(step, column) for column in self._columns], iter(sums)
            factors = (self.x.word(row, block, plane, step, lane).broadcast(self._lanes) for row in rows)
            sums = [packing.dot.add(next(running), factor, it) for factor in factors for it in vectors]
        return sums
