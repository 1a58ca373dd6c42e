"""x as a matmul wants it: in the order of its packing's steps, a chunk of all rows after another.

Rows of a plain matrix lie a power of two apart, and would evict one another from every cache. For an integer
dot, each block of x is also rounded to 16 bits, under a scale of its own and without its outliers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.outliers import (
    WORDS_PER_ROW,
    Outliers,
    magnitudes,
    outlier_threshold,
    reduced,
)
from sharding.compiler.kernels.cpu.packing import Packing
from sharding.compiler.kernels.cpu.vectors import transposed
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.mlir import Register, Size, Tensor

_LARGEST = 127 * 256 + 127  # so that both of its planes are signed bytes
_TINY = 1e-30
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's low bits


def _words_per_block(packing: Packing) -> int:
    return packing.lanes * packing.steps * packing.dot.planes * (1 + packing.by_matrices)


@dataclass(frozen=True)
class Activations:
    packing: Packing
    buffers: Sequence[
        Buffer
    ]  # the words; for an integer dot also the scales, the lanes' sums and the outliers

    @property
    def outliers(self) -> Outliers:
        return Outliers(self.buffers[3])

    def _place(self, row: Register, block: Register, plane: int, step: int, lane: Size) -> tuple[Size, ...]:
        packing = self.packing
        first = block % packing.blocks_per_chunk * _words_per_block(packing)
        return (
            block // packing.blocks_per_chunk,
            row,
            first + lane + (plane * packing.steps + step) * packing.lanes,
        )

    def vector(self, row: Register, block: Register, plane: int, step: int) -> Register:
        return self.buffers[0].vector(self._place(row, block, plane, step, 0), self.packing.lanes)

    def word(self, row: Register, block: Register, plane: int, step: int, lane: Register) -> Register:
        return self.buffers[0][self._place(row, block, plane, step, lane)]

    def matrix(self, row: Register, block: Register, lane: Register) -> Register:
        """Both steps of one word's high plane, and of its low one."""
        return self.buffers[0].vector(self._place(row, block, 2, 0, lane * 4), 4)

    def scale(self, row: Register, block: Register) -> Register:
        return self.buffers[1][row, block]

    def negated_sums(self, row: Register, block: Register) -> Register:
        """Of each word's inputs. Times a zero point, they take it out of a dot product."""
        return self.buffers[2].vector((row, block, 0), self.packing.lanes)

    def write(self, row: Register, block: Register, values: Register) -> None:
        packing, dot = self.packing, self.packing.dot
        if packing.group:
            values = self._rounded(row, block, values)
        high = (values + 128).apply("arith.shrsi", 8) if dot.planes == 2 else values
        words = []
        for number, plane in enumerate([high, values][: dot.planes]):
            if dot.inputs > 1:
                bits = plane if packing.group else plane.cast("bitcast", "i32") >> 16
                plane = bits.cast("trunci", f"i{32 // dot.inputs}")
            for step in range(packing.steps):
                words.append(plane.shuffle(plane, range(step, packing.block, packing.steps)).viewed("i32"))
                self.buffers[0][self._place(row, block, number, step, 0)] = words[-1]
        for lane, column in enumerate(transposed(words) if packing.by_matrices else ()):
            self.buffers[0][self._place(row, block, 2, 0, lane * 4)] = column

    def _rounded(self, row: Register, block: Register, values: Register) -> Register:
        size = reduced("maxsi", magnitudes(values)).cast("bitcast", "f32").apply("arith.maximumf", _TINY)
        self.buffers[1][row, block] = size * (1 / _LARGEST)
        shifted = values * (size.like(_LARGEST) / size) + _ROUNDING
        sums = whole = shifted.cast("bitcast", "i32") - values.like(_ROUNDING).cast("bitcast", "i32")
        while sums.lanes > self.packing.lanes:
            sums = sums.shuffle(sums, range(0, sums.lanes, 2)) + sums.shuffle(sums, range(1, sums.lanes, 2))
        self.buffers[2][row, block, 0] = sums * -1
        return whole


def lay_out(kernels: Kernels, packing: Packing, x: Tensor) -> list[Tensor]:
    """The tensors behind `Activations.buffers`."""
    caller, rows, per_chunk = x.code, x.shape[0], packing.blocks_per_chunk
    shape = (math.ceil(packing.blocks / per_chunk), rows, per_chunk * _words_per_block(packing))
    results = [caller.fresh_tensor(shape, "i32")]
    if packing.group:
        results.append(caller.fresh_tensor((rows, packing.blocks), "f32"))
        results.append(caller.fresh_tensor((rows, packing.blocks, packing.lanes), "i32"))
        results.append(caller.fresh_tensor((rows, WORDS_PER_ROW), "i32"))

    def run(kernel: Kernel, row: Register) -> None:
        code, laid_out = kernel.code, Activations(packing, list(map(kernel.buffer, results)))

        def load(block: Register) -> Register:
            values = kernel.buffer(x).vector((row, packing.start_of(block)), packing.block)
            if not packing.inputs % packing.block:
                return values
            words = [lane // packing.per_word for lane in range(packing.block)]
            repeated = packing.repeated_words(block).cast("index_cast", "i32")
            return values.where(code.constant(words, values.typed("i32")).compare("sge", repeated), 0)

        if not packing.group:
            with code.each(0, packing.blocks) as block:
                laid_out.write(row, block, load(block))
            return
        threshold, held = outlier_threshold(packing.blocks, load, row), kernel.scratch([packing.block], "f32")
        laid_out.outliers.clear(row)
        with code.each(0, packing.blocks) as block:
            held[0,] = values = load(block)
            with code.when(reduced("maxsi", magnitudes(values)).compare("sgt", threshold)):
                laid_out.outliers.take(row, packing.start_of(block), held, threshold)
            laid_out.write(row, block, held.vector((0,), packing.block))

    return kernels.for_each(Task("lay_out", (rows,), run, results, cost=packing.inputs))
