"""Tiles of a plain matmul's operands in shared memory, and a warp's share of their product.

A warp sums blocks of 16 x 16, in each of which a lane has two rows and four columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.gpu.matrices import Matrix
from sharding.compiler.kernels.gpu.workgroup import Workgroup
from sharding.compiler.mlir import Register, Size, static

BLOCK, WARP = 16, 32
LANES_OF_A_ROW = 4  # so many share a row of a block's sums
_WIDTH = 8  # of what a thread fetches along the depth

Sums = list[Register]
Fetched = list[tuple[Register, Register, list[Register]]]  # values, with their row and depth in the tile


class Tile:
    """With several `copies`, one can be filled while another is read."""

    def __init__(self, kernel: Workgroup, rows: int, depth: int, copies: int = 1) -> None:
        self._kernel, self._rows, self.depth = kernel, rows, depth
        self.memory = kernel.shared((copies, rows, depth + 1), "f32")  # so that rows start in different banks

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
        for row, at, values in fetched:
            for further, value in enumerate(values):
                self.memory[copy, row, at + further] = value


@dataclass(frozen=True)
class Share:
    """The sums of a matmul that one lane keeps, row by row."""

    own_rows: list[Register]
    own_columns: list[Register]

    @staticmethod
    def of(kernel: Workgroup, rows: int, columns: int, warps_across: int) -> Share:
        warp, lane = kernel.thread // WARP, kernel.thread % WARP
        height, width = rows // (kernel.threads // WARP // warps_across), columns // warps_across
        row = warp // warps_across * height + lane // LANES_OF_A_ROW
        column = warp % warps_across * width + lane % LANES_OF_A_ROW
        return Share(
            [row + it for it in range(0, height, WARP // LANES_OF_A_ROW)],
            [column + it for it in range(0, width, LANES_OF_A_ROW)],
        )

    def zeros(self) -> Sums:
        return [self.own_rows[0].code.constant(0, "f32")] * (len(self.own_rows) * len(self.own_columns))

    def accumulate(self, left: Tile, right: Tile, sums: Sums, copy: Size = 0) -> Sums:
        def step(at: Register, so_far: Sums) -> Sums:
            lefts = [left.memory[copy, row, at] for row in self.own_rows]
            rights = [right.memory[copy, column, at] for column in self.own_columns]
            pairs = zip(product(lefts, rights), so_far, strict=True)
            return [a.times_plus(b, total) for (a, b), total in pairs]

        return self.own_rows[0].code.loop(0, left.depth, 1, step, sums)

    def rows(self) -> Iterator[tuple[Register, list[tuple[int, Register]]]]:
        """Each of its rows, with the place among the sums and the column of each sum in that row."""
        for number, row in enumerate(self.own_rows):
            yield row, list(enumerate(self.own_columns, start=number * len(self.own_columns)))
