"""Finding a step's rows within a kernel. `sharding.ir.batch.Rows` says how they lie among its tokens."""

from dataclasses import dataclass

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.mlir import Register, Size, Tensor
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE


@dataclass(frozen=True)
class Row:
    """One row of a step. A kernel counts a row's tokens from 0, and adds `offset` to reach their values."""

    number: Register
    offset: Register
    length: Register  # with its padding
    start: Register
    count: Register


def extent(kernel: Kernel, offsets: Tensor, step: Size, row: Register) -> tuple[Register, Register]:
    """The index of a row's first token, and how many it owns."""
    held, last = kernel.buffer(offsets), kernel.code.index(kernel.size(offsets.shape[0])) - 1
    first, following = (held[it,].to_index() for it in (row, (row + 1).min(last)))
    return first, following.where(row.compare("ult", last), kernel.size(step)) - first


def row_numbered(kernel: Kernel, rows: Rows[Tensor], step: Size, number: Register) -> Row:
    start, count = (kernel.buffer(it)[number,].to_index() for it in (rows.start, rows.count))
    return Row(number, *extent(kernel, rows.offsets, step, number), start, count)


def tile_count(rows: Rows[Tensor], step: Size, tile: int) -> Register:
    """So many numbers give every row enough tiles of `tile` tokens. At most one of a row's is empty."""
    return rows.offsets.code.index(step) // tile + rows.offsets.shape[0]


def row_of_tile(
    kernel: Kernel, rows: Rows[Tensor], step: Size, tile: int, number: Register
) -> tuple[Row, Register]:
    """The row that has the tile of this number, and the first of the row's tokens in that tile."""
    row = row_numbered(kernel, rows, step, _search(kernel, rows.offsets, tile, 1, number))
    return row, (number - row.offset // tile - row.number) * tile


def row_of_token(kernel: Kernel, rows: Rows[Tensor], step: Size, index: Register) -> tuple[Row, Register]:
    """The row that owns a token of the step, and which of that row's it is."""
    row = row_numbered(kernel, rows, step, _search(kernel, rows.offsets, 1, 0, index))
    return row, index - row.offset


def _search(kernel: Kernel, offsets: Tensor, tile: int, spare: int, number: Register) -> Register:
    """The last row r whose first number, `offsets[r] // tile + spare * r`, is at most `number`."""
    code, held = kernel.code, kernel.buffer(offsets)

    def halve(bounds: list[Register]) -> list[Register]:
        low, high = bounds
        middle = (low + high) // 2
        is_before = (held[middle,].to_index() // tile + middle * spare).compare("ule", number)
        return [middle.where(is_before, low), high.where(is_before, middle)]

    bounds = [code.index(0), code.index(held.shape[0])]
    return code.repeat(lambda it: (it[1] - it[0]).compare("ugt", 1), halve, bounds)[0]


def entry_place(
    kernel: Kernel, rows: Rows[Tensor], row: Row, entry: Register, group: int, held: HeldSlots = WHOLE_PAGES
) -> tuple[Register, Register]:
    """The page and the slot of an entry, in a cache that has one for each `group` of tokens."""
    last = (entry * group + (group - 1)).min(row.start + row.count - 1)  # never past the table
    return kernel.buffer(rows.table)[row.number, last // PAGE_SIZE].to_index(), held.slot(
        kernel, last
    ) // group
