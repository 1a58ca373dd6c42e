"""What one row's attention reads: its queries, and one KV head's pages."""

from collections.abc import Callable
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Attending
from sharding.compiler.kernels.rows import Row
from sharding.compiler.mlir import Register, Size, static
from sharding.ir.paging import PAGE_SIZE

KEYS = 0  # their plane

Places = Callable[[Register], tuple[Register, Register]]  # from a key of a turn to its page and its slot


@dataclass(frozen=True)
class Paged:
    """Tokens count from the row's first in this step, and a turn is a page's worth of keys."""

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

    def places(self, turn: Register) -> Places:
        """Where the cache is split, a turn's keys lie in several pages."""
        if not self.how.held.is_split:
            page = self.page(turn)
            return lambda slot: (page, slot)

        def place(slot: Register) -> tuple[Register, Register]:
            key, each = turn * PAGE_SIZE + slot, self.how.held.count
            return self.page(
                (key // each).min((self.row.start + self.row.count - 1) // PAGE_SIZE)
            ), key % each

        return place

    def last(self, token: Register) -> Register:
        return self.how.last(self.kernel, self.row, token)

    def pages(self, first: Register, last: Register) -> tuple[Register, Register]:
        """The turns that the tokens from `first` to before `last` can see."""
        oldest, end = self.how.seen(self.kernel, self.row, first, last - 1)
        return oldest // PAGE_SIZE, (end + (PAGE_SIZE - 1)) // PAGE_SIZE

    def filled(self, turn: Register, token: Register, slots: int = PAGE_SIZE) -> Register:
        """How many values from this turn on the token sees. The others may be a former sequence's NaN."""
        return (self.how.held.keys_before(self.kernel, self.last(token) + 1) - turn * PAGE_SIZE).min(slots)
