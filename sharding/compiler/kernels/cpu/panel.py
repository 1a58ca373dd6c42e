"""A panel: some outputs of a weight, for one chunk of its inputs, taken apart and packed on the stack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.packing import PackedWeight
from sharding.compiler.kernels.cpu.vectors import VectorUnit, transposed
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import spread
from sharding.compiler.mlir import Register, Size

Corner = tuple[Register, Register]  # a panel's first output and first input
Arrange = Callable[[list[Register]], list[Register]]  # a word's steps, as a tile wants them


def panel_width(unit: VectorUnit) -> int:
    return unit.registers // 8 * unit.lanes


@dataclass(frozen=True)
class Panel:
    """It has a row for each step of each word, and a column for each output."""

    kernel: Kernel
    words: PackedWeight
    memory: Buffer
    lanes: int
    width: int

    @property
    def columns(self) -> range:
        """Where its vectors start."""
        return range(0, self.width, self.lanes)

    @cached_property
    def scales(self) -> Buffer:
        """Of each group of inputs."""
        packing = self.words.packing
        return self.kernel.scratch(
            [packing.blocks_per_chunk, packing.block // packing.group, self.width], "f32"
        )

    def row(self, block: Register, lane: Size, step: int) -> Register:
        """`block` counts from the chunk's first."""
        packing = self.words.packing
        return (block * packing.lanes + lane) * packing.steps + step

    def prefetch(self, corner: Corner, start: Register, stop: Register) -> None:
        """Some of the outputs of another panel, which in the first cache would evict this one."""
        packing = self.words.packing
        with self.kernel.code.each(start, stop) as row:
            for ahead in self.words.lines(packing.blocks_per_chunk * packing.block):
                self.words.prefetch(corner[0] + row, corner[1], ahead, cache=2)

    def _put(
        self, words: Register, place: tuple[Register, Register, Size], zero: Register | None, arrange: Arrange
    ) -> None:
        block, lane, column = place
        steps = [self.words.centred(it, zero) if zero else it for it in self.words.steps(words)]
        for number, step in enumerate(arrange(steps)):
            self.memory[self.row(block, lane, number), column] = step

    def pack_as_it_lies(
        self, output: Register, block: Register, begin: Register, following: Corner, arrange: Arrange
    ) -> None:
        code, packing, weight = self.kernel.code, self.words.packing, self.words.weight
        start, together = packing.start_of(block), packing.group // packing.per_word or packing.lanes
        with code.each(0, packing.lanes, together) as first, code.each(0, self.width, self.lanes) as column:
            zero = None
            if packing.group:
                scale, zero = self.words.scale_and_zero(
                    output + column, start + first * packing.per_word, self.lanes
                )
                self.scales[block - begin, first // together, column] = spread(scale, self.lanes)
            with code.each(first, first + together) as lane:
                ahead = following[1] + (block - begin) * packing.block + lane * packing.per_word
                packed = weight.part("values").per_word if weight.part("values").along != weight.axis else 1
                for step in range(0, packing.per_word, packed):
                    self.words.prefetch(following[0] + column, ahead + step)
                words = self.words.at(output + column, start + lane * packing.per_word, self.lanes)
                self._put(words, (block - begin, lane, column), zero, arrange)

    def pack_transposed(self, output: Register, block: Register, begin: Register, arrange: Arrange) -> None:
        code, packing, lanes = self.kernel.code, self.words.packing, self.lanes
        start, together = packing.start_of(block), packing.group // packing.per_word
        square, zeros = self.kernel.scratch([lanes, lanes], "i32"), self.kernel.scratch([lanes, lanes], "i32")
        with code.each(0, self.width, lanes) as column:
            with code.each(0, lanes) as row:
                square[row, 0] = self.words.at(output + column + row, start, lanes)
                if packing.group:
                    with code.each(0, lanes, together) as first:
                        own = self.words.scale_and_zero(
                            output + column + row, start + first * packing.per_word, 0
                        )
                        self.scales[block - begin, first // together, column + row], zeros[first, row] = own
            for number, words in enumerate(
                transposed([square.vector((row, 0), lanes) for row in range(lanes)])
            ):
                square[number, 0] = words
            with code.each(0, lanes) as lane:
                zero = zeros.vector((lane // together * together, 0), lanes) if packing.group else None
                self._put(square.vector((lane, 0), lanes), (block - begin, lane, column), zero, arrange)
