"""Tiles of a matmul's operands in shared memory, and a warp's share of their product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from sharding.compiler.kernels.buffer import narrowed
from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.gpu.matrices import Matrix
from sharding.compiler.kernels.gpu.matrix_units import BLOCK, MatrixUnit, Slab, Sums
from sharding.compiler.kernels.gpu.workgroup import Workgroup, joined
from sharding.compiler.mlir import Register, Size, static

_WIDTH = 8  # of what a thread takes along the depth

Fetched = list[tuple[Register, Register, list[Register]]]  # values, with their row and depth in the tile


class Tile:
    """With several `copies`, one can be filled while another is read."""

    def __init__(self, kernel: Workgroup, unit: MatrixUnit, rows: int, depth: int, copies: int = 1) -> None:
        self._kernel, self._unit, self._rows, self.depth = kernel, unit, rows, depth
        self._memory = kernel.shared((copies, depth // unit.depth, rows, unit.pitch), unit.stored)

    def fetch(self, matrix: Matrix, first_row: Size, first: Size) -> Fetched:
        """This thread's part. Neighbouring threads read neighbours in memory."""
        kernel, across = self._kernel, self.depth // _WIDTH
        each = static(blocks(self._rows * across, kernel.threads))
        height = min(each & -each, _WIDTH) if matrix.lies_by_rows else 1
        down, fetched = self._rows // height, []
        for turn in range(0, down * across, kernel.threads):
            number = (kernel.thread + turn) % (down * across)  # spare threads repeat others' work
            row, at = (
                number.unravel((across, down))[::-1]
                if matrix.lies_by_rows
                else number.unravel((down, across))
            )
            row, at = row * height, at * _WIDTH
            patch = matrix.patch(row + first_row, at + first, height, _WIDTH, self.depth)
            fetched += [(row + below, at, values) for below, values in enumerate(patch)]
        return fetched

    def put(self, fetched: Fetched, copy: Size = 0) -> None:
        unit = self._unit
        for row, at, values in fetched:
            lanes = self._kernel.run_of(len(values), unit.pitch)
            for start in range(0, len(values), lanes):
                run = joined(values[start : start + lanes])
                run = narrowed(run, unit.element).cast("bitcast", unit.stored) if run.is_float else run
                self._memory.put_bits((copy, at // unit.depth, row, at % unit.depth + start), run)

    def slab(self, copy: Size, step: int, first_row: Register) -> Slab:
        return lambda row, at, lanes: self._memory.bits((copy, step, first_row + row, at), lanes)


@dataclass(frozen=True)
class Share:
    """The blocks of a matmul that one warp sums up."""

    unit: MatrixUnit
    lane: Register
    row: Register  # of its first block
    column: Register
    down: int  # how many blocks
    across: int

    @staticmethod
    def of(kernel: Workgroup, unit: MatrixUnit, rows: int, columns: int, warps_across: int) -> Share:
        warp, warps_down = kernel.thread // unit.lanes, kernel.threads // unit.lanes // warps_across
        height, width = rows // warps_down, columns // warps_across
        row, column = warp // warps_across * height, warp % warps_across * width
        return Share(unit, kernel.thread % unit.lanes, row, column, height // BLOCK, width // BLOCK)

    def zeros(self) -> Sums:
        zero = spread(self.lane.code.constant(0, "f32"), self.unit.run if self.unit.run > 1 else 0)
        return [zero] * (self.down * self.across * BLOCK * BLOCK // self.unit.lanes // self.unit.run)

    def accumulate(self, left: Tile, right: Tile, sums: Sums, copy: Size = 0) -> Sums:
        for step in range(left.depth // self.unit.depth):
            lefts = [left.slab(copy, step, self.row + BLOCK * it) for it in range(self.down)]
            rights = [right.slab(copy, step, self.column + BLOCK * it) for it in range(self.across)]
            sums = self.unit.accumulate(self.lane, lefts, rights, sums)
        return sums

    def rows(self) -> Iterator[tuple[Register, list[tuple[int, Register]]]]:
        """Each row that this lane has sums of, with the place among the sums and the column of each run."""
        rows, columns = self.unit.rows(self.lane), self.unit.columns(self.lane)
        for down, (number, row) in product(range(self.down), enumerate(rows)):
            runs = [
                (
                    ((down * self.across + across) * len(rows) + number) * len(columns) + at,
                    self.column + column + BLOCK * across,
                )
                for across, (at, column) in product(range(self.across), enumerate(columns))
            ]
            yield self.row + row + BLOCK * down, runs
