"""How a warp adds the product of two slabs in shared memory to sums in its registers.

A slab is 16 rows of `depth` numbers, and two give a block of 16 x 16 sums. The order along the depth does not
matter as long as both sides have the same. So a lane takes 8 neighbours in one access, and not the scattered
ones that the instructions' manuals would have it take.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from sharding.compiler.mlir import Register, Size, names, types

BLOCK = 16
LANES_OF_A_ROW = 4  # so many share a row of a block's sums

Slab = Callable[[Register, Size, int], Register]  # from a row and a column, so many lanes
Sums = list[Register]


@dataclass(frozen=True)
class MatrixUnit(ABC):
    element: str

    lanes: ClassVar[int] = 32  # of a warp
    depth: ClassVar[int] = 32
    pitch: ClassVar[int] = 32  # of a slab's rows, so that the lanes read from different banks
    stored: ClassVar[str] = "i16"  # in a slab
    run: ClassVar[int] = 2  # a register holds so many neighbouring sums of a row
    row_stride: ClassVar[int] = 1  # how far apart the lanes of a row are

    def rows(self, lane: Register) -> list[Register]:
        """The rows of a block in which a lane has sums."""
        return [lane // 4, lane // 4 + 8]

    def columns(self, lane: Register) -> list[Register]:
        """Where its runs start in each of them. A block's sums are listed row by row."""
        return [lane % 4 * 2, lane % 4 * 2 + 8]

    @abstractmethod
    def accumulate(self, lane: Register, left: Sequence[Slab], right: Sequence[Slab], sums: Sums) -> Sums:
        """`sums` has a block for each left slab with each right one, in that order."""


class Plain(MatrixUnit):
    """Without tensor cores."""

    depth, pitch, stored, run = 16, 17, "f32", 1

    def columns(self, lane: Register) -> list[Register]:
        return [lane % 4 + 4 * at for at in range(4)]

    def accumulate(self, lane: Register, left: Sequence[Slab], right: Sequence[Slab], sums: Sums) -> Sums:
        rows, columns = self.rows(lane), self.columns(lane)

        def step(at: Register, so_far: Sums) -> Sums:
            lefts = [[slab(row, at, 1) for row in rows] for slab in left]
            rights = [[slab(column, at, 1) for column in columns] for slab in right]
            pairs = (pair for block in product(lefts, rights) for pair in product(*block))
            return [a.times_plus(b, total) for (a, b), total in zip(pairs, so_far, strict=True)]

        return lane.code.loop(0, self.depth, 1, step, sums)


@dataclass(frozen=True)
class Mma(MatrixUnit):
    """NVIDIA's `mma.sync`: m16n8k16, or with one half of that depth m16n8k8."""

    halves: int

    def accumulate(self, lane: Register, left: Sequence[Slab], right: Sequence[Slab], sums: Sums) -> Sums:
        rows, first = self.rows(lane), lane % 4 * 8
        lefts, rights = (
            [[self._pairs(slab(row, first, 8)) for row in rows] for slab in side] for side in (left, right)
        )
        sums = list(sums)
        for start in range(0, 4, self.halves):
            taken = slice(start, start + self.halves)
            for block, ((upper, lower), columns) in enumerate(product(lefts, rights)):
                a = [pair for both in zip(upper[taken], lower[taken], strict=True) for pair in both]
                for at, b in enumerate(columns, start=4 * block):
                    sums[at], sums[at + 2] = self._multiply([*a, *b[taken]], [sums[at], sums[at + 2]])
        return sums

    def _pairs(self, run: Register) -> list[Register]:
        words = _bitcast(run, "vector<4xi32>").elements()
        return words if self.element == "bf16" else [_bitcast(it, "vector<2xf16>") for it in words]

    def _multiply(self, operands: list[Register], sums: Sums) -> Sums:
        code, kind = sums[0].code, "bf16" if self.element == "bf16" else "f32.f32"
        given = [*operands, *sums[0].elements(), *sums[1].elements()]
        name = f"nvvm.mma.m16n8k{8 * self.halves}.row.col.{kind}"
        four = _intrinsic(name, given, "!llvm.struct<(f32, f32, f32, f32)>")
        taken = [code.value(f"llvm.extractvalue {four.name}[{at}] : {four.type}", "f32") for at in range(4)]
        return [code.vector(taken[:2]), code.vector(taken[2:])]


class Mfma(MatrixUnit):
    """AMD's 16x16x16. The right side goes first, so that a lane's four sums lie along a row."""

    lanes, pitch, run, row_stride = 64, 40, 4, 16

    def rows(self, lane: Register) -> list[Register]:
        return [lane % 16]

    def columns(self, lane: Register) -> list[Register]:
        return [lane // 16 * 4]

    def accumulate(self, lane: Register, left: Sequence[Slab], right: Sequence[Slab], sums: Sums) -> Sums:
        name = f"amdgcn.mfma.f32.16x16x16{'bf16.1k' if self.element == 'bf16' else 'f16'}"
        lefts, rights = ([slab(lane % 16, lane // 16 * 8, 8) for slab in side] for side in (left, right))
        no_options = [lane.code.constant(0, "i32")] * 3
        for half in (range(4), range(4, 8)):
            blocks = product(*([self._picked(run, half) for run in side] for side in (lefts, rights)))
            sums = [
                _intrinsic(name, [b, a, total, *no_options], total.type)
                for (a, b), total in zip(blocks, sums, strict=True)
            ]
        return sums

    def _picked(self, run: Register, lanes: range) -> Register:
        return run.shuffle(run, lanes).cast("bitcast", "i16" if self.element == "bf16" else "f16")


def _bitcast(value: Register, type: str) -> Register:
    return value.code.value(f"llvm.bitcast {value.name} : {value.type} to {type}", type)


def _intrinsic(name: str, operands: Sequence[Register], type: str) -> Register:
    call = f'llvm.call_intrinsic "llvm.{name}"({names(operands)}) : ({types(operands)}) -> {type}'
    return operands[0].code.value(call, type)
