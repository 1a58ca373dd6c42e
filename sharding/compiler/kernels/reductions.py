"""Sums and maxima as formulas."""

import math
from dataclasses import dataclass, replace

from sharding.compiler.kernels.formula import COSTLY, Formula, Place, Reader, spread
from sharding.compiler.mlir import Register, Size


@dataclass(frozen=True)
class Reduction:
    operation: str
    across_lanes: str
    start: float

    def along_rows(self, source: Formula) -> Formula:
        def over_a_row(reader: Reader, row: tuple[Size, ...]) -> Register:
            start = reader.kernel.code.constant(self.start, "f32")
            vector, scalar = reader.along(
                source,
                row,
                lambda _, values, so_far: so_far.apply(self.operation, values),
                [spread(start, reader.lanes), start],
            )
            return scalar.apply(self.operation, vector.reduce(self.across_lanes)) if reader.lanes else scalar

        def compute(reader: Reader, place: Place) -> Register:
            return reader.once_per_row(
                formula, place.indices[:-1], lambda: over_a_row(reader, place.indices[:-1])
            )

        formula = Formula((*source.shape[:-1], 1), "f32", compute, cost=1, sums_rows=True)
        return formula

    def across_rows(self, source: Formula, dim: int, keep: bool) -> Formula:
        def compute(reader: Reader, place: Place) -> Register:
            return self._loop(
                reader,
                source,
                replace(place, indices=(*place.indices[:dim], 0, *place.indices[dim + keep :])),
                dim,
            )

        shape = (*source.shape[:dim], *[1] * keep, *source.shape[dim + 1 :])
        return Formula(shape, "f32", compute, source.sections, source.cost + COSTLY, shifts=source.shifts)

    def _loop(self, reader: Reader, source: Formula, first: Place, dim: int) -> Register:
        def step(index: Register, so_far: list[Register]) -> list[Register]:
            place = replace(first, indices=(*first.indices[:dim], index, *first.indices[dim + 1 :]))
            return [so_far[0].apply(self.operation, reader.nested().read(source, place))]

        kernel = reader.kernel
        start = spread(kernel.code.constant(self.start, "f32"), first.lanes)
        return kernel.code.loop(first.indices[dim], kernel.size(source.shape[dim]), 1, step, [start])[0]


SUM = Reduction("arith.addf", "add", 0)
LARGEST = Reduction("arith.maximumf", "maximumf", -math.inf)
