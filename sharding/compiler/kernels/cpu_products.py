"""Matrix products on a CPU, straight from row-major weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.vectors import VectorUnit, add_products, sum_each
from sharding.compiler.mlir import Code, Value, static
from sharding.compiler.stored import Stored

CACHE_LINE = 64
STREAMS = 4  # weight rows that one row of x meets at a time; enough to hide the latency of an addition
BLOCK_BYTES = 96 * 1024  # a workgroup's weights, which stay in its L2 cache for all rows of x
ROWS_AHEAD = 16  # of a transposed weight

RowOf = Callable[[Value], tuple[Value, Value]]  # a turn's row in x, and in the result


def block_size(weight: Stored, unit: VectorUnit) -> int:
    """How many outputs a workgroup computes: a multiple of every tile's width."""
    if weight.transposed:
        return 2 * STREAMS * unit.lanes
    row_bytes = _bytes(weight.parts["values"].element) * static(weight.parts["values"].shape[-1])
    return 12 * max(1, min(4, BLOCK_BYTES // row_bytes // 12))


def _bytes(element: str) -> int:
    return int(element.lstrip("bfi")) // 8


@dataclass(frozen=True)
class Product:
    """Writes the code of one workgroup: outputs `first` to `last`, for some rows of x."""

    code: Code
    unit: VectorUnit
    weight: Stored
    parts: dict[str, Buffer]
    expert: tuple[Value, ...]
    x: Buffer
    result: Buffer
    first: Value
    last: Value

    def multiply(self, count: Value, row_of: RowOf) -> None:
        # The sums of a tile, a vector for each of its columns and one of x fill the registers.
        height, width = (6, 4) if self.unit.registers >= 32 else (6, 2) if self.weight.transposed else (4, 3)
        tall = count // height * height
        for start, stop, rows, columns in ((0, tall, height, width), (tall, count, 1, STREAMS)):
            with self.code.each(start, stop, rows) as turn:
                sources, targets = zip(*(row_of(turn + step) for step in range(rows)), strict=True)
                (self._by_columns if self.weight.transposed else self._by_rows)(sources, targets, columns)

    def _by_rows(self, sources: Sequence[Value], targets: Sequence[Value], width: int) -> None:
        """Dot products along the weight's rows, with the lanes summed at the end."""
        code, inputs = self.code, static(self.weight.shape[-1])
        width = min(width, static(self.weight.shape[-2]))
        group = self.weight.quantization.block[1] if self.weight.quantization else 0
        lanes = math.gcd(self.unit.lanes, group)
        whole = inputs // lanes * lanes
        with code.each(self.first, self.last, width) as nominal:
            # The last tile steps back to fit, and writes some results a second time.
            output = nominal.min(code.index(self.result.shape[1]) - width)
            outputs = [output + step for step in range(width)]

            def add_vectors(at: Value, sums: list[Value]) -> list[Value]:
                self._prefetch_next_tile(output, width, at, lanes)
                weights = [self._vector(row, at, lanes) for row in outputs]
                return add_products((self.x.vector((row, at), lanes) for row in sources), weights, sums)

            def add_scalars(at: Value, sums: list[Value]) -> list[Value]:
                weights = code.vector(
                    [self.weight.at((*self.expert, row, at), self.parts) for row in outputs]
                )
                return [
                    weights.times_plus(self.x[row, at], it) for row, it in zip(sources, sums, strict=True)
                ]

            zero = code.constant(0, f"vector<{lanes}xf32>")
            sums = code.loop(0, whole, lanes, add_vectors, [zero] * (width * len(sources)))
            totals = [sum_each(sums[at : at + width]) for at in range(0, len(sums), width)]
            if whole < inputs:
                totals = code.loop(whole, inputs, 1, add_scalars, totals)
            for row, total in zip(targets, totals, strict=True):
                self.result[row, output] = total

    def _prefetch_next_tile(self, output: Value, width: int, at: Value, lanes: int) -> None:
        """The next tile's rows are one run of memory, which is asked for as fast as this one's is used."""
        values = self.parts["values"]
        per_word = self.weight.quantization.per_word if self.weight.quantization else 1
        for ahead in range(0, math.ceil(width * lanes / per_word), CACHE_LINE // _bytes(values.element)):
            values.prefetch((*self.expert, output + width, at * width // per_word + ahead))

    def _vector(self, row: Value, column: Value, lanes: int) -> Value:
        values = self.parts["values"]
        if self.weight.quantization is None:
            return values.vector((*self.expert, row, column), lanes)
        per_word = self.weight.quantization.per_word
        words = values.vector((*self.expert, row, column // per_word), max(1, lanes // per_word))
        field = self.code.constant([lane % per_word for lane in range(lanes)], f"vector<{lanes}xi32>")
        if lanes < per_word:
            field += (column % per_word).cast("index_cast", "i32")
        spread = words.shuffle(words, [lane // per_word for lane in range(lanes)])
        return self.weight.expand(spread, field, (*self.expert, row, column), self.parts)

    def _by_columns(self, sources: Sequence[Value], targets: Sequence[Value], width: int) -> None:
        """For a weight stored [inputs, outputs]: each element of x scales a run of one of its rows."""
        code, values, (inputs, outputs) = self.code, self.parts["values"], map(static, self.weight.shape)
        lanes = min(self.unit.lanes, outputs)
        width = min(width, outputs // lanes)
        with code.each(self.first, self.last, width * lanes) as nominal:
            output = nominal.min(outputs - width * lanes)
            columns = [output + step * lanes for step in range(width)]

            def add_row(at: Value, sums: list[Value]) -> list[Value]:
                for ahead in range(0, width * lanes, CACHE_LINE // _bytes(values.element)):
                    values.prefetch((at + ROWS_AHEAD, output + ahead))
                weights = [values.vector((at, column), lanes) for column in columns]
                return add_products((self.x[row, at] for row in sources), weights, sums)

            zero = code.constant(0, f"vector<{lanes}xf32>")
            sums = iter(code.loop(0, inputs, 1, add_row, [zero] * (width * len(sources))))
            for row in targets:
                for column in columns:
                    self.result[row, column] = next(sums)
