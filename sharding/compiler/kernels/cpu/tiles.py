"""Tiles: how some rows of x meet a panel, on each kind of unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu import amx
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.dots import add_matrices
from sharding.compiler.kernels.cpu.panel import Panel, panel_width
from sharding.compiler.mlir import Register, Size


@dataclass(frozen=True)
class Turns:
    """The rows of x that a workgroup multiplies."""

    count: Register
    row_of: Callable[[Register], tuple[Register, Register]]  # a turn's row in x, and in the result
    are_neighbours: bool = False


@dataclass(frozen=True)
class Chunk:
    """What the panel holds: the blocks from `begin` to `end`, for the sums from the column `nominal` on."""

    nominal: Register
    begin: Register
    end: Register
    before_block: Callable[[Register], None] = lambda block: None  # what a tile does besides its products

    @contextmanager
    def each_block(self) -> Iterator[Register]:
        with self.begin.code.each(self.begin, self.end) as block:
            self.before_block(block)
            yield block


@dataclass(frozen=True)
class Tile(ABC):
    panel: Panel
    x: Activations
    partial: Buffer  # the sums so far

    @property
    @abstractmethod
    def height(self) -> int: ...

    @abstractmethod
    def add(self, turns: Turns, first: Register, height: int, chunk: Chunk) -> None:
        """The products of so many turns from `first` on, as far as there are any."""

    def arrange(self, steps: list[Register]) -> list[Register]:
        return steps

    def set_up(self) -> AbstractContextManager[None]:
        return nullcontext()


class FloatTile(Tile):
    """The sums are in vector registers. Rows may repeat, so all sums are read before any is written."""

    registers_per_sum = 1

    @property
    def height(self) -> int:
        """Its sums take three quarters of the registers, or half if the dot needs some of its own."""
        packing = self.x.packing
        sums = packing.unit.registers * (2 if packing.dot.is_two_instructions else 3) // 4
        return sums // (panel_width(packing.unit) // packing.unit.lanes * self.registers_per_sum)

    def add(self, turns: Turns, first: Register, height: int, chunk: Chunk) -> None:
        rows = [turns.row_of((first + it).min(turns.count - 1)) for it in range(height)]
        places = [(target, chunk.nominal + column) for _, target in rows for column in self.panel.columns]
        self._add_chunk([source for source, _ in rows], places, chunk)

    def _add_chunk(self, rows: list[Register], places: Sequence[tuple[Size, ...]], chunk: Chunk) -> None:
        packing = self.x.packing

        def add_block(block: Register, sums: list[Register]) -> list[Register]:
            chunk.before_block(block)
            return self._add_words(rows, block, chunk, packing.repeated_words(block), packing.lanes, sums)

        sums = [self.partial.vector(place, self.panel.lanes) for place in places]
        for place, total in zip(
            places, self.panel.kernel.code.loop(chunk.begin, chunk.end, 1, add_block, sums), strict=True
        ):
            self.partial[place] = total

    def _add_words(
        self,
        rows: list[Register],
        block: Register,
        chunk: Chunk,
        start: Register,
        stop: Size,
        sums: list[Register],
        plane: int = 0,
    ) -> list[Register]:
        packing, panel = self.x.packing, self.panel

        def add_word(lane: Register, sums: list[Register]) -> list[Register]:
            for step in range(packing.steps):
                row, running = panel.row(block - chunk.begin, lane, step), iter(sums)
                vectors = [panel.memory.vector((row, column), panel.lanes) for column in panel.columns]
                factors = (self.x.word(it, block, plane, step, lane).broadcast(panel.lanes) for it in rows)
                sums = [packing.dot.add(next(running), factor, it) for factor in factors for it in vectors]
            return sums

        return panel.kernel.code.loop(start, stop, 1, add_word, sums)


class IntegerTile(FloatTile):
    """It sums whole numbers over each group of inputs that share their scales."""

    def _add_chunk(self, rows: list[Register], places: Sequence[tuple[Size, ...]], chunk: Chunk) -> None:
        panel, packing = self.panel, self.x.packing
        code, together = panel.kernel.code, packing.group // packing.per_word
        with (
            chunk.each_block() as block,
            code.each(packing.repeated_words(block), packing.lanes, together) as first,
        ):
            zeros = [code.constant(0, f"vector<{panel.lanes}xi32>")] * (len(places) * self.registers_per_sum)
            sums = self._sum_group(rows, block, chunk, first, first + together, zeros)
            scales = [
                panel.scales.vector((block - chunk.begin, first // together, it), panel.lanes)
                for it in panel.columns
            ]
            factors = (scale * self.x.scale(row, block) for row in rows for scale in scales)
            so_far = [self.partial.vector(place, panel.lanes) for place in places]
            totals = [
                a.cast("sitofp", "f32").times_plus(b, c)
                for a, b, c in zip(sums, factors, so_far, strict=True)
            ]
            for place, total in zip(places, totals, strict=True):
                self.partial[place] = total

    def _sum_group(
        self,
        rows: list[Register],
        block: Register,
        chunk: Chunk,
        start: Register,
        stop: Register,
        sums: list[Register],
    ) -> list[Register]:
        for plane in range(self.x.packing.dot.planes):
            sums = self._add_words(rows, block, chunk, start, stop, [it << 8 for it in sums], plane)
        return sums


class I8mmTile(IntegerTile):
    """One instruction takes both planes of x by two outputs' eight inputs."""

    registers_per_sum = 2

    def arrange(self, steps: list[Register]) -> list[Register]:
        return [steps[0].shuffle(steps[1], [it, it + 4, it + 1, it + 5]) for it in (0, 2)]

    def _sum_group(
        self,
        rows: list[Register],
        block: Register,
        chunk: Chunk,
        start: Register,
        stop: Register,
        sums: list[Register],
    ) -> list[Register]:
        panel = self.panel

        def add_word(lane: Register, sums: list[Register]) -> list[Register]:
            halves = [
                panel.memory.vector((panel.row(block - chunk.begin, lane, half), column), panel.lanes)
                for column in panel.columns
                for half in (0, 1)
            ]
            matrices, running = (self.x.matrix(row, block, lane) for row in rows), iter(sums)
            return [add_matrices(next(running), matrix, half) for matrix in matrices for half in halves]

        sums = panel.kernel.code.loop(start, stop, 1, add_word, sums)
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return [(a.shuffle(b, [0, 1, 4, 5]) << 8) + a.shuffle(b, [2, 3, 6, 7]) for a, b in pairs]


class AmxTile(Tile):
    """Sixteen rows of x by the panel's whole width. A block of the panel is a right operand as it lies."""

    @property
    def height(self) -> int:
        return amx.SIDE

    def set_up(self) -> AbstractContextManager[None]:
        return amx.configured(self.panel.kernel)

    def add(self, turns: Turns, first: Register, height: int, chunk: Chunk) -> None:
        panel, code = self.panel, self.panel.kernel.code
        last, sums = (first + height).min(turns.count), panel.kernel.scratch([amx.SIDE, panel.width], "f32")
        left = self._left(turns, first, last, chunk)
        for number, _ in enumerate(panel.columns):
            amx.zero(code, number)
        with chunk.each_block() as block:
            amx.load(4, *left(block))
            for number, column in enumerate(panel.columns):
                # Registers are not renamed, so a load would wait for the last product that reads its own.
                amx.load(
                    right := 5 + number % 3, panel.memory, (panel.row(block - chunk.begin, 0, 0), column)
                )
                amx.add_product(code, number, 4, right)
        for number, column in enumerate(panel.columns):
            amx.store(number, sums, (0, column))
        with code.each(first, last) as turn:
            place = (turns.row_of(turn)[1], chunk.nominal)
            own = sums.vector((turn - first, 0), panel.width)
            self.partial[place] = self.partial.vector(place, panel.width) + own

    def _left(
        self, turns: Turns, first: Register, last: Register, chunk: Chunk
    ) -> Callable[[Register], tuple[Buffer, tuple[Size, ...]]]:
        """Where a block of the rows lies. Those past the last hold anything, and their sums are dropped."""
        x, kernel = self.x, self.panel.kernel
        if turns.are_neighbours:
            return lambda block: (x.words, x.place(turns.row_of(first)[0], block, 0, 0, 0))
        gathered = kernel.scratch([amx.SIDE, x.packing.blocks_per_chunk * amx.SIDE], "i32")
        with kernel.code.each(first, last) as turn, kernel.code.each(chunk.begin, chunk.end) as block:
            own = x.vector(turns.row_of(turn)[0], block, 0, 0)
            gathered[turn - first, (block - chunk.begin) * amx.SIDE] = own
        return lambda block: (gathered, (0, (block - chunk.begin) * amx.SIDE))


def vector_tile(panel: Panel, x: Activations, partial: Buffer) -> Tile:
    kind = I8mmTile if x.packing.by_matrices else IntegerTile if x.packing.group else FloatTile
    return kind(panel, x, partial)
