"""Outliers of x, kept out of an integer matmul and multiplied in float32, as in LLM.int8().

A block of x is rounded to 16 bits under one scale. A feature that is thousands of times the others would
leave them only a few bits.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.mlir import Register

MAX_OUTLIERS = 32  # of a row. Any more stay in their blocks.
WORDS_PER_ROW = 1 + 2 * MAX_OUTLIERS
_RATIO = 256  # up to so many times the ordinary values, rounding costs about as much as bfloat16 does
_SECTIONS = 4  # of a block


def magnitudes(values: Register) -> Register:
    """By their bits, they compare as integers, and NaN is the largest."""
    return values.cast("bitcast", "i32") & 2**31 - 1


def reduced(kind: str, integers: Register) -> Register:
    text = f"vector.reduction <{kind}>, {integers.name} : {integers.type} into i32"
    return integers.code.value(text, "i32")


def outlier_threshold(blocks: int, load: Callable[[Register], Register], row: Register) -> Register:
    """As a magnitude. A block's ordinary size is the least of its sections' largest values, zeros aside."""

    def ordinary_size(block: Register) -> Register:
        sizes = magnitudes(load(block))
        width = sizes.lanes // _SECTIONS
        sections = (sizes.shuffle(sizes, range(at, at + width)) for at in range(0, sizes.lanes, width))
        least, *others = (reduced("maxsi", it) - 1 for it in sections)  # unsigned, zero becomes the largest
        for other in others:
            least = least.apply("arith.minui", other)
        return (least + 1).cast("bitcast", "f32")

    return magnitudes(row.code.sum(blocks, ordinary_size) * (_RATIO / blocks))


@dataclass(frozen=True)
class Outliers:
    """For each row of x: their count, and then each one's index and the bits of its value."""

    buffer: Buffer

    def count(self, row: Register) -> Register:
        return self.buffer[row, 0].to_index()

    def at(self, row: Register, number: Register) -> tuple[Register, Register]:
        index, bits = (self.buffer[row, number * 2 + word] for word in (1, 2))
        return index.to_index(), bits.cast("bitcast", "f32")

    def clear(self, row: Register) -> None:
        self.buffer[row, 0] = row.code.constant(0, "i32")

    def take(self, row: Register, start: Register, block: Buffer, threshold: Register) -> None:
        """Moves them out of a block of x, whose first input is `start`."""
        code = row.code
        with code.each(0, block.shape[0]) as lane:
            value, count = block[lane,], self.count(row)
            is_outlier = magnitudes(value).compare("sgt", threshold)
            with code.when(is_outlier & count.compare("ult", MAX_OUTLIERS)):
                self.buffer[row, count * 2 + 1] = (start + lane).cast("index_cast", "i32")
                self.buffer[row, count * 2 + 2] = value.cast("bitcast", "i32")
                self.buffer[row, 0] = (count + 1).cast("index_cast", "i32")
                block[lane,] = value.like(0)
