"""x as a matmul wants it: in the order of its packing's steps, a chunk of all rows after another.

Rows of a plain matrix lie a power of two apart, and would evict one another from every cache. For an integer
dot, each block of x is also rounded to 16 bits, under a scale of its own and without its outliers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu import amx
from sharding.compiler.kernels.cpu.outliers import (
    WORDS_PER_ROW,
    Outliers,
    magnitudes,
    outlier_threshold,
    reduced,
)
from sharding.compiler.kernels.cpu.packing import Packing
from sharding.compiler.kernels.cpu.vectors import FOLD, folded, transposed
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import Formula, Reader
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.mlir import Code, Register, Size, Tensor, static

_LARGEST = 127 * 256 + 127  # so that both of its planes are signed bytes
_MOST_ROW_BITS = 60 * 2**13  # of a formula, which is computed onto the stack
_TINY = 1e-30
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's low bits
_SUMS, _SCALES, _FIRST_STEP = range(3)  # the vectors of one row of a fold


def _words_per_block(packing: Packing) -> int:
    return packing.lanes * packing.steps * packing.dot.planes * (1 + packing.by_matrices)


@dataclass(frozen=True)
class Activations:
    packing: Packing
    # The words. For an integer dot also the scales, the lanes' sums, the outliers and perhaps the folds.
    buffers: Sequence[Buffer]
    blocks: Size
    rows_ahead: int = 0  # it reads so many rows past the one that is named, which takes no further register

    @property
    def words(self) -> Buffer:
        return self.buffers[0]

    @property
    def outliers(self) -> Outliers:
        return Outliers(self.buffers[3])

    def place(self, row: Register, block: Register, plane: int, step: int, lane: Size) -> tuple[Size, ...]:
        packing = self.packing
        first = block % packing.blocks_per_chunk * _words_per_block(packing)
        first += self.rows_ahead * static(self.words.shape[-1])
        return (
            block // packing.blocks_per_chunk,
            row,
            first + lane + (plane * packing.steps + step) * packing.lanes,
        )

    def vector(self, row: Register, block: Register, plane: int, step: int) -> Register:
        return self.words.vector(self.place(row, block, plane, step, 0), self.packing.lanes)

    def word(self, row: Register, block: Register, plane: int, step: int, lane: Register) -> Register:
        return self.words[self.place(row, block, plane, step, lane)]

    def matrix(self, row: Register, block: Register, lane: Register) -> Register:
        """Both steps of one word's high plane, and of its low one."""
        return self.words.vector(self.place(row, block, 2, 0, lane * 4), 4)

    def scale(self, row: Register, block: Register) -> Register:
        return self.buffers[1][block, row + self.rows_ahead]

    def negated_sums(self, row: Register, block: Register) -> Register:
        """Of each word's inputs. Times a zero point, they take it out of a dot product."""
        return self.buffers[2].vector((block, row + self.rows_ahead, 0), self.packing.lanes)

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
                self.words[self.place(row, block, number, step, 0)] = words[-1]
        for lane, column in enumerate(transposed(words) if packing.by_matrices else ()):
            self.words[self.place(row, block, 2, 0, lane * 4)] = column

    def _rounded(self, row: Register, block: Register, values: Register) -> Register:
        size = reduced("maxsi", magnitudes(values)).cast("bitcast", "f32").apply("arith.maximumf", _TINY)
        self.buffers[1][block, row] = size * (1 / _LARGEST)
        shifted = values * (size.like(_LARGEST) / size) + _ROUNDING
        sums = whole = shifted.cast("bitcast", "i32") - values.like(_ROUNDING).cast("bitcast", "i32")
        while sums.lanes > self.packing.lanes:
            sums = sums.shuffle(sums, range(0, sums.lanes, 2)) + sums.shuffle(sums, range(1, sums.lanes, 2))
        self.buffers[2][block, row, 0] = sums * -1
        return whole


@dataclass(frozen=True)
class FoldedActivations:
    """A copy of x to match `folded` words. A fold is named by its first block, and has the steps of all."""

    x: Activations

    def _place(self, row: Register, block: Register, vector: int) -> tuple[Size, ...]:
        ahead = self.x.rows_ahead * static(self.x.buffers[4].shape[-1])
        return block // FOLD, row, ahead + vector * self.x.packing.lanes

    def _read(self, row: Register, block: Register, vector: int) -> Register:
        return self.x.buffers[4].vector(self._place(row, block, vector), self.x.packing.lanes)

    def _vector_of(self, plane: int, step: int) -> int:
        return _FIRST_STEP + plane * FOLD * self.x.packing.steps + step

    def vector(self, row: Register, block: Register, plane: int, step: int) -> Register:
        return self._read(row, block, self._vector_of(plane, step))

    def scale(self, row: Register, block: Register) -> Register:
        return self._read(row, block, _SCALES).viewed("f32")

    def negated_sums(self, row: Register, block: Register) -> Register:
        return self._read(row, block, _SUMS)

    def write(self, row: Register, block: Register) -> None:
        """From the blocks as they are laid out."""
        x, packing, blocks = self.x, self.x.packing, [block + it for it in range(FOLD)]
        first, *others = folded([x.negated_sums(row, it) for it in blocks])
        scales = folded([x.scale(row, it).broadcast(packing.lanes).viewed("i32") for it in blocks])
        vectors = {_SUMS: sum(others, first), _SCALES: scales[0]}
        for plane, step in product(range(packing.dot.planes), range(packing.steps)):
            for word, own in enumerate(folded([x.vector(row, it, plane, step) for it in blocks])):
                vectors[self._vector_of(plane, word * packing.steps + step)] = own
        for number, own in vectors.items():
            x.buffers[4][self._place(row, block, number)] = own


def _tensors_for(packing: Packing, caller: Code, rows: Size) -> list[Tensor]:
    """Those behind `Activations.buffers`. A tile of AMX reads past the last row."""
    per_chunk, padded = packing.blocks_per_chunk, rows + amx.SIDE if packing.unit.has_amx else rows
    shape = (math.ceil(packing.blocks / per_chunk), padded, per_chunk * _words_per_block(packing))
    results = [caller.fresh_tensor(shape, "i32")]
    if packing.group:
        results.append(caller.fresh_tensor((packing.blocks, rows), "f32"))
        results.append(caller.fresh_tensor((packing.blocks, rows, packing.lanes), "i32"))
        results.append(caller.fresh_tensor((rows, WORDS_PER_ROW), "i32"))
    if packing.fold > 1:
        words = (_FIRST_STEP + FOLD * packing.steps * packing.dot.planes) * packing.lanes
        results.append(caller.fresh_tensor((packing.blocks // FOLD, rows, words), "i32"))
    return results


def lay_out(
    kernels: Kernels, caller: Code, x: Tensor | Formula, packings: Mapping[Packing, Register | None]
) -> list[list[Tensor]]:
    """x for each packing, unless its condition is 0. A formula is computed here, and needs no kernel."""
    if isinstance(x, Formula) and static(x.shape[-1]) * int(x.element.lstrip("bf")) > _MOST_ROW_BITS:
        x = kernels.evaluate(x, caller.fresh_tensor(x.shape, x.element))
    rows, inputs = caller.product(x.shape[:-1]), static(x.shape[-1])
    results = [_tensors_for(packing, caller, rows) for packing in packings]

    def run(kernel: Kernel, row: Register) -> None:
        code, indices = kernel.code, row.unravel(list(map(kernel.size, x.shape[:-1])))
        if isinstance(x, Formula):
            source = kernel.scratch([inputs], x.element)
            Reader(kernel, kernels.lanes).store(x, indices, lambda at: (source, at[-1:]))
            indices = ()
        else:
            source = kernel.buffer(x)
        for (packing, condition), own in zip(packings.items(), results, strict=True):
            laid_out = Activations(packing, list(map(kernel.buffer, own)), packing.blocks)
            with code.when(code.index(kernel.size(condition or 1)).compare("ne", 0)):
                _lay_out_row(kernel, laid_out, row, lambda at, lanes: source.vector((*indices, at), lanes))

    made = iter(kernels.for_each(Task("lay_out", (rows,), run, list(chain(*results)), cost=inputs)))
    return [[next(made) for _ in own] for own in results]


def _lay_out_row(
    kernel: Kernel, laid_out: Activations, row: Register, read: Callable[[Register, int], Register]
) -> None:
    code, packing = kernel.code, laid_out.packing

    def load(block: Register) -> Register:
        values = read(packing.start_of(block), packing.block)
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
    if packing.fold > 1:
        with code.each(0, packing.blocks, FOLD) as block:
            FoldedActivations(laid_out).write(row, block)
