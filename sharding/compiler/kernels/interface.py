"""The operations that each kind of target implements in its own way."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Protocol

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import Formula, Operand
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.kernels.rows import Row, entry_place, row_of_token
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.paging import LOG_COLUMNS

# The score of a hidden key. It is finite, so that a page of hidden keys gives no NaN; the first real score
# then rescales what such a page added to nothing.
LOWEST = -1e30


@dataclass(frozen=True)
class Attending:
    """The settings of `paged_attention`, and its optional tensors."""

    scale: float
    window: int
    chunk: int
    soft_cap: float
    value_start: int
    value_width: int
    sinks: Tensor | None
    key_bias: Tensor | None
    distance_bias: Tensor | None = None
    last_seen: Tensor | None = None
    held: HeldSlots = WHOLE_PAGES
    group: int = 0  # the most query heads of one KV head; 0 unless those are known to be neighbours

    def result(self, queries: Tensor) -> Tensor:
        """Over a part of the keys it is float32, and its next column is the logarithm of the denominator."""
        if self.held.is_split:
            return queries.code.fresh_tensor((*queries.shape[:3], self.value_width + LOG_COLUMNS), "f32")
        return queries.code.fresh_tensor((*queries.shape[:3], self.value_width), queries.element)

    def seen(self, kernel: Kernel, row: Row, first: Register, last: Register) -> tuple[Register, Register]:
        """Where the keys begin and end that the row's tokens from `first` to `last` can see."""
        oldest, end = self.oldest(row.start + first), self.last(kernel, row, last) + 1
        return self.held.keys_before(kernel, oldest), self.held.keys_before(kernel, end)

    def score(
        self, product: Register, query: Register, key: Register, last: Register, biases: Iterable[Register]
    ) -> Register:
        """`query`, `key` and the `last` key that it sees are int32 positions; one side is a vector."""
        score = product * self.scale
        if self.soft_cap:
            score = (score / self.soft_cap).tanh() * self.soft_cap
        distance = key.like(query) - key if key.lanes else query - key
        if self.last_seen:
            is_seen = key.compare("sle", last) if key.lanes else last.compare("sge", key)
            is_seen &= distance.compare("slt", self.window or 2**31 - 1)
        else:  # a negative distance is a huge one to an unsigned comparison
            is_seen = distance.compare("ult", self.window or 2**31 - 1)
        if self.chunk:
            is_seen &= distance.compare("ule", query % self.chunk)
        return reduce(add, biases, score).where(is_seen, LOWEST)

    def biases(
        self, kernel: Kernel, head: Register, query: Register, key: Register, queries: int = 0, keys: int = 0
    ) -> Iterator[Register]:
        """For a vector of so many `queries` or `keys`, from these on. `key` counts the held ones."""
        if self.key_bias and self.held.is_split:
            biases, last = kernel.buffer(self.key_bias), kernel.size(self.key_bias.shape[1]) - 1
            each = [biases[head, self.held.position(kernel, key + it).min(last)] for it in range(keys or 1)]
            yield kernel.code.vector(each) if keys else each[0]
        elif self.key_bias:
            yield kernel.buffer(self.key_bias).vector((head, key), keys)
        if self.distance_bias:
            size, lanes = static(self.distance_bias.shape[1]), queries or keys
            first = (key + size // 2 - query - max(queries - 1, 0)).max(0).min(size - max(lanes, 1))
            found = kernel.buffer(self.distance_bias).vector((head, first), lanes)
            yield found.shuffle(found, range(queries)[::-1]) if queries else found

    def last(self, kernel: Kernel, row: Row, token: Register) -> Register:
        """The last position that a token of the row sees."""
        if not self.last_seen:
            return row.start + token
        at = (row.number,) if len(self.last_seen.shape) == 1 else (0, row.offset + token)
        return kernel.buffer(self.last_seen)[at].to_index()

    def oldest(self, query: Register) -> Register:
        """The first position that a query sees."""
        first = query // self.chunk * self.chunk if self.chunk else query.like(0)
        return (query + 1 - self.window).max(first) if self.window else first

    def before_any_key(self, kernel: Kernel, head: Register) -> list[Register]:
        """The running maximum of a softmax, and the sum of its probabilities."""
        if self.sinks:
            return [kernel.buffer(self.sinks)[head,], kernel.code.constant(1, "f32")]
        return [kernel.code.constant(LOWEST, "f32"), kernel.code.constant(0, "f32")]


@dataclass(frozen=True)
class Indexed:
    """The arguments of `indexed_attention`."""

    queries: Tensor
    cache: Tensor
    rows: Rows[Tensor]
    kv_head_of: Tensor
    chosen: Tensor | None
    group: int
    scale: float
    value_start: int
    value_width: int
    most_heads: int  # that share a KV head
    held: HeldSlots = WHOLE_PAGES

    def results(self) -> list[Tensor]:
        code, shape = self.queries.code, self.queries.shape[:3]
        return [
            code.fresh_tensor((*shape, self.value_width), self.queries.element),
            code.fresh_tensor((*shape, 1), "f32"),
        ]

    def keys_of(self, kernel: Kernel, index: Register) -> tuple[Row, Register]:
        """A token's row, and how many keys it has to go through."""
        row, token = row_of_token(kernel, self.rows, self.queries.shape[1], index)
        count = self.held.keys_before(kernel, (row.start + token + 1) // self.group)
        if self.chosen:
            count = kernel.code.index(self.chosen.shape[3])
        return row, count.where(token.compare("ult", row.count), 0)

    def heads_of(self, kernel: Kernel, kv_head: Register) -> list[Register]:
        """The first of its query heads, and their number."""

        def tally(head: Register, found: list[Register]) -> list[Register]:
            own = kernel.buffer(self.kv_head_of)[head,].to_index()
            return [
                (it + 1).where(own.compare(how, kv_head), it)
                for it, how in zip(found, ("ult", "eq"), strict=True)
            ]

        return kernel.code.loop(0, self.queries.shape[2], 1, tally, [kernel.code.index(0)] * 2)

    def entry(
        self, kernel: Kernel, index: Register, kv_head: Register, at: Register
    ) -> tuple[Register, Register]:
        """One of a token's keys, and whether there is one. If not, it is still within the table."""
        if not self.chosen:
            return self.held.position(kernel, at), kernel.code.constant(1, "i1")
        entry = kernel.buffer(self.chosen)[0, index, kv_head if self.chosen.shape[2] != 1 else 0, at]
        return entry.max(0).to_index(), entry.compare("sge", 0) & self.held.holds(kernel, entry)

    def place(self, kernel: Kernel, row: Row, entry: Register) -> tuple[Register, Register]:
        return entry_place(kernel, self.rows, row, entry, self.group, self.held)


@dataclass(frozen=True)
class Whole:
    """The arguments of `whole_attention`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    scale: float

    # A softmax's maximum and sum, with which a query that sees nothing gets zeros.
    BEFORE_ANY_KEY = (-3.4028234663852886e38, 1e-30)

    def result(self) -> Tensor:
        return self.queries.code.fresh_tensor(
            (*self.queries.shape[:3], self.values.shape[3]), self.queries.element
        )

    def mask_place(self, *indices: Register) -> tuple[Size, ...]:
        assert self.mask
        return tuple(0 if size == 1 else it for size, it in zip(self.mask.shape, indices, strict=True))

    def score(self, product: Register, masked: Register | None, is_key: Register) -> Register:
        score = product * self.scale
        if masked:
            score = score + masked if masked.is_float else score.where(masked, -math.inf)
        return score.where(is_key, -math.inf)


class Team:
    """The threads that work on one index of a task together. Here that is only one."""

    size = 1
    member: Size = 0

    def total(self, value: Register) -> Register:
        """Of all members' floats."""
        return value

    def total_before(self, value: Register) -> Register:
        """Of those of the members before this one."""
        return value.like(0)


@dataclass(frozen=True)
class Task:
    """The same work on every target: `body(kernel, *indices)` for each index of `shape`, in any order."""

    label: str
    shape: tuple[Size, ...]
    body: Callable[..., None]
    results: Sequence[Tensor]
    updated: Tensor | None = None  # the one of `results` that is changed in place
    cost: int = 1  # of one index, in elements


def lanes_along(kernels: "Kernels", size: int) -> int:
    """The widest vector that divides `size`, as `Buffer.vector` takes it: 0 is a scalar."""
    lanes = math.gcd(kernels.lanes, size)
    return lanes if lanes > 1 else 0


class Kernels(Protocol):
    """See `sharding.trace.ops` for what they mean. Matmuls take and give any float type up to float32."""

    lanes: int  # how many float32 values a thread takes at once
    threads_per_row: int  # among how many to share a pass over one long row, of which there may be few
    takes_formulas: bool  # as operands of matmuls; else those must be tensors

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        """Fill `result`, which has the formula's shape of one or more dimensions."""

    def for_each(self, task: Task) -> list[Tensor]: ...

    def for_each_team(self, task: Task) -> list[Tensor]:
        """Its body takes a `Team` after the kernel."""

    def attend_to_chosen(self, given: Indexed) -> list[Tensor]: ...

    def attend_to_all(self, given: Whole) -> Tensor: ...

    def definitions(self, has_collectives: bool = False) -> str:
        """What the module must hold for the operations written so far."""

    def linear(self, x: Operand, weight: WeightParts, element: str = "f32") -> Tensor:
        """x [rows, inputs] by a weight [outputs, inputs]. A result of another `element` gets converted."""

    def batch_matmul(self, left: Tensor, right: Tensor) -> Tensor: ...

    def linear_by_expert(
        self, x: Operand, chosen: Tensor, weight: WeightParts, shared_by: int, element: str = "f32"
    ) -> Tensor:
        """Row p is x[p // shared_by] by expert chosen[p]. It is undefined where that is negative."""

    def write_cache(
        self, cache: Tensor, planes: Sequence[Operand], rows: Rows[Tensor], held: HeldSlots = WHOLE_PAGES
    ) -> Tensor: ...

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows[Tensor], how: Attending
    ) -> Tensor: ...


def multiply_with_linalg(left: Tensor, right: Tensor) -> Tensor:
    """[batch, m, k] by [batch, k, n], as IREE schedules it. Floats give float32."""

    def add_product(_: object, a: Register, b: Register, total: Register) -> Register:
        return total + (a.to_f32() * b.to_f32() if total.is_float else a * b)

    element = left.element if left.element.startswith("i") else "f32"
    return left.code.einsum(
        "bmk,bkn->bmn", [left, right], (*left.shape[:2], right.shape[2]), element, add_product
    )
