"""x times a weight's transpose, without tensor cores: by tiles for many rows, and along the depth for few."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from operator import add

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.gpu.matrices import Matrix
from sharding.compiler.kernels.gpu.tiles import BLOCK, Share, Sums, Tile
from sharding.compiler.kernels.gpu.workgroup import Workgroup, power_of_two_from
from sharding.compiler.mlir import Register, Size, static

Store = Callable[[Register, Register, Register], None]  # from a row and an output on, these values

_WIDE = 512  # with fewer outputs, large tiles would leave most of a card idle


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int


def tilings(outputs: Size) -> list[Tiling]:
    """From the smallest on. Each fits into 32 KiB of shared memory."""
    known = [Tiling(32, 32), Tiling(64, 64)]
    return known if isinstance(outputs, int) and outputs >= _WIDE else known[:1]


def multiply_tile(
    tiling: Tiling, x: Matrix, weight: Matrix, first: tuple[Register, Register], store: Store
) -> None:
    """While the warps multiply one pair of tiles, the next is on its way from memory."""
    kernel, code, sides = x.kernel, x.kernel.code, (x, weight)
    tiles = [Tile(kernel, rows, BLOCK, copies=2) for rows in (tiling.rows, tiling.outputs)]
    share = Share.of(kernel, tiling.rows, tiling.outputs, warps_across=2)
    steps = code.index(blocks(x.depth, BLOCK))

    def fill(step: Register, copy: Size, meanwhile: Callable[[], Sums]) -> Sums:
        fetched = [
            tile.fetch(side, row, step * BLOCK) for tile, side, row in zip(tiles, sides, first, strict=True)
        ]
        sums = meanwhile()
        for tile, part in zip(tiles, fetched, strict=True):
            tile.put(part, copy)
        kernel.barrier()
        return sums

    def advance(step: Register, sums: Sums) -> Sums:
        following = (step + 1).min(steps - 1)
        return fill(following, (step + 1) % 2, lambda: share.accumulate(tiles[0], tiles[1], sums, step % 2))

    sums = code.loop(0, steps, 1, advance, fill(code.index(0), 0, share.zeros))
    store_sums(kernel, share, sums, first, (x.rows, weight.rows), tiling.outputs, store)


def store_sums(
    kernel: Workgroup,
    share: Share,
    sums: Sums,
    first: tuple[Register, Register],
    shape: tuple[Size, Size],
    width: int,
    store: Store,
) -> None:
    """Those within `shape`, of a tile of this `width` that starts at `first`."""
    code, (rows, columns) = kernel.code, shape
    is_ragged = isinstance(columns, Register) or columns % width
    for row, own in share.rows():
        with code.when((row + first[0]).compare("ult", rows)):
            for at, column in own:
                with code.when((column + first[1]).compare("ult", columns)) if is_ragged else nullcontext():
                    store(row + first[0], column + first[1], sums[at])


class ThinMatmul:
    """One row of x. The threads split the depth so that neighbours read neighbours, and add up at the end."""

    def __init__(self, weights: Sequence[Matrix]) -> None:
        """Several weights, which are stored alike, share the reading of x."""
        self._weights, weight = weights, weights[0]
        threads = weight.kernel.threads
        run = weight.kernel.run_of(weight.run)
        if weight.lies_by_rows:
            self._height, self._width = min(run, 8), max(weight.packed, 4)
            self._splits = threads // (4 if run == self._height > 1 else 8 if run > 1 else 32)
        else:
            self._width = min(max(run, weight.packed, 4), 32)
            self._height = (4 if self._width <= 16 else 2) // len(weights)
            slots = static(blocks(weight.depth, self._width))
            even = math.gcd(slots, threads // 2)
            self._splits = even if even >= 32 else min(64, power_of_two_from(slots))
        self.outputs = threads // self._splits * self._height  # of a workgroup

    def multiply(
        self, x: Matrix, row: Register, first: Register, store: Callable[[Register, Sums], None]
    ) -> None:
        """`store` takes an output, and each weight's sum for it."""
        kernel, weight, height, width = x.kernel, self._weights[0], self._height, self._width
        code, beside, stride = kernel.code, kernel.threads // self._splits, self._splits * width
        if weight.lies_by_rows:
            split, own = kernel.thread.unravel((self._splits, beside))
        else:
            own, split = kernel.thread.unravel((beside, self._splits))
        output = first + own * height

        def step(start: Register, sums: Sums) -> Sums:
            at, sums = start + split * width, list(sums)
            (inputs,) = x.patch(row, at, 1, width, stride)
            patches = [line for it in self._weights for line in it.patch(output, at, height, width, stride)]
            for below, weights in enumerate(patches):
                for a, b in zip(inputs, weights, strict=True):
                    sums[below] = a.times_plus(b, sums[below])
            return sums

        sums = code.loop(
            0, weight.depth, stride, step, [code.constant(0, "f32")] * (height * len(self._weights))
        )
        sums = kernel.across(sums, add, self._splits, beside if weight.lies_by_rows else 1)
        for below in range(height):
            with code.when(split.compare("eq", 0) & (output + below).compare("ult", weight.rows)):
                store(output + below, sums[below::height])


def list_members(
    kernel: Workgroup,
    is_member: Callable[[Register], Register],
    count: Size,
    note: Callable[[Size, Register], None],
) -> None:
    """Notes the members among `count` numbers from place 0 on, and at place `count` how many they are."""
    code, found = kernel.code, kernel.shared((kernel.threads,), "i32")

    def scan(first: Register, noting: bool) -> Register:
        def step(number: Register, so_far: list[Register]) -> list[Register]:
            is_one = is_member(number)
            if noting:
                with code.when(is_one):
                    note(so_far[0].to_index(), number.cast("index_cast", "i32"))
            return [(so_far[0] + 1).where(is_one, so_far[0])]

        return code.loop(kernel.thread, count, kernel.threads, step, [first])[0]

    none = code.constant(0, "i32")
    found[kernel.thread,] = scan(none, noting=False)
    kernel.barrier()
    (before,) = code.loop(0, kernel.thread, 1, lambda other, total: [total[0] + found[other,]], [none])
    total = scan(before, noting=True)
    with code.when(kernel.thread.compare("eq", kernel.threads - 1)):
        note(count, total)
