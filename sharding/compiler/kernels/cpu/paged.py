"""What one row's attention reads: its queries, and one KV head's pages."""

from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Attending
from sharding.compiler.kernels.rows import Row
from sharding.compiler.mlir import Register, Size, static
from sharding.ir.paging import PAGE_SIZE

KEYS = 0  # their plane


@dataclass(frozen=True)
class Paged:
    """Tokens count from the row's first in this step, and turns are the row's pages."""

    kernel: Kernel
    unit: VectorUnit
    how: Attending
    queries: Buffer
    cache: Buffer
    page_table: Buffer
    row: Row
    kv_head: Register

    @property
    def head_dim(self) -> int:
        return static(self.queries.shape[3])

    def at(self, token: Register, head: Register, dim: Size) -> tuple[Size, ...]:
        """In the queries, or in the result."""
        return 0, self.row.offset + token, head, dim

    def page(self, turn: Register) -> Register:
        return self.page_table[self.row.number, turn].to_index()

    def last(self, token: Register) -> Register:
        return self.how.last(self.kernel, self.row, token)

    def pages(self, first: Register, last: Register) -> tuple[Register, Register]:
        """The turns that the tokens from `first` to before `last` can see."""
        return self.how.oldest(self.row.start + first) // PAGE_SIZE, self.last(last - 1) // PAGE_SIZE + 1

    def filled(self, turn: Register, token: Register, slots: int = PAGE_SIZE) -> Register:
        """How many values from this turn on the token sees. The others may be a former sequence's NaN."""
        return (self.last(token) + 1 - turn * PAGE_SIZE).min(slots)
