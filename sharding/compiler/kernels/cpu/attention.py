"""Attention over the paged cache on a CPU, a page at a time, with a running softmax."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.vectors import CACHE_LINE, VectorUnit, add_products, sum_each
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Attending
from sharding.compiler.kernels.rows import Row
from sharding.compiler.mlir import Register, Size, static
from sharding.ir.paging import PAGE_SIZE

KEYS = 0  # their plane
FEW_QUERIES = 3  # up to this many, filling the lanes with queries would waste more than it saves
TILE_ELEMENTS = 6144  # of the queries, and again of their results: 48 of the 64 KiB that the stack may hold


def queries_per_tile(unit: VectorUnit, head_dim: int) -> int:
    tile = 2 * unit.lanes
    while tile > 1 and tile * head_dim > TILE_ELEMENTS:
        tile //= 2
    return tile


class QueryTile:
    """Some queries with a running softmax. The lanes run along the queries, and are never summed."""

    def __init__(self, kernel: Kernel, size: int, head_dim: int, value_start: int, value_width: int) -> None:
        self._code, self._size, self._value_start = kernel.code, size, value_start
        self._asked, self._mixed, self._scores = (
            kernel.scratch([it, size], "f32") for it in (head_dim, value_width, PAGE_SIZE)
        )
        self.zero = kernel.code.constant(0, f"vector<{size}xf32>")

    def load(self, element: Callable[[Register, Register], Register]) -> None:
        """`element` takes a lane and a dimension."""
        with self._code.each(0, self._size) as lane, self._code.each(0, self._asked.shape[0]) as dim:
            self._asked[dim, lane] = element(lane, dim)
        with self._code.each(0, self._mixed.shape[0]) as dim:
            self._mixed[dim, 0] = self.zero

    def add_keys(
        self,
        cache: Buffer,
        place: Callable[[Register, int, Register], tuple[Size, ...]],
        filled: Register,
        score: Callable[[Register, Register], Register],
        running: list[Register],
    ) -> list[Register]:
        """Sixteen keys, of which the first `filled` have values. `running` is the maximum and the sum.

        `place` takes a slot, a plane and a dimension. `score` takes a slot and the queries' products with it.
        """
        code, size, scores, mixed = self._code, self._size, self._scores, self._mixed
        with code.each(0, PAGE_SIZE, 4) as begin:
            slots = [begin + step for step in range(4)]

            def add_dim(dim: Register, sums: list[Register]) -> list[Register]:
                keys = (cache[place(slot, KEYS, dim)] for slot in slots)
                return add_products(keys, [self._asked.vector((dim, 0), size)], sums)

            for slot, total in zip(
                slots, code.loop(0, self._asked.shape[0], 1, add_dim, [self.zero] * 4), strict=True
            ):
                scores[slot, 0] = total

        def rate(slot: Register, maximum: list[Register]) -> Sequence[Register]:
            scores[slot, 0] = own = score(slot, scores.vector((slot, 0), size))
            return [maximum[0].max(own)]

        (maximum,) = code.loop(0, PAGE_SIZE, 1, rate, running[:1])
        rescale, depth = (running[0] - maximum).exp(), math.gcd(4, static(mixed.shape[0]))

        def exponentiate(slot: Register, total: list[Register]) -> Sequence[Register]:
            scores[slot, 0] = probabilities = (scores.vector((slot, 0), size) - maximum).exp()
            return [total[0] + probabilities]

        (total,) = code.loop(0, PAGE_SIZE, 1, exponentiate, [running[1] * rescale])
        with code.each(0, mixed.shape[0], depth) as begin:
            dims = [begin + step for step in range(depth)]

            def add_slot(slot: Register, sums: list[Register]) -> list[Register]:
                values = (
                    cache[place(slot, static(cache.shape[1]) - 1, dim + self._value_start)] for dim in dims
                )
                return add_products(values, [scores.vector((slot, 0), size)], sums)

            rescaled = [mixed.vector((dim, 0), size) * rescale for dim in dims]
            for dim, mix in zip(dims, code.loop(0, filled, 1, add_slot, rescaled), strict=True):
                mixed[dim, 0] = mix
        return [maximum, total]

    def finish(self, total: Register) -> Buffer:
        """The results, as [dimension, lane]."""
        with self._code.each(0, self._mixed.shape[0]) as dim:
            self._mixed[dim, 0] = self._mixed.vector((dim, 0), self._size) / total
        return self._mixed


@dataclass(frozen=True)
class Attention:
    """Writes the code of one workgroup: one head of one row, for a tile of its tokens."""

    kernel: Kernel
    unit: VectorUnit
    how: Attending
    head_dim: int  # of a query
    tile: int  # how many tokens
    queries: Buffer
    cache: Buffer
    page_table: Buffer
    result: Buffer
    row: Row
    head: Register
    kv_head: Register

    def attend(self, first: Register) -> None:
        code = self.kernel.code
        end = (first + self.tile).min(self.row.length)
        last = end.min(self.row.count).max(first)
        with code.when((last - first).compare("ule", FEW_QUERIES)), code.each(first, last) as token:
            self._one_query(token)
        with code.when((last - first).compare("ugt", FEW_QUERIES)):
            self._many_queries(first, last)
        with code.each(last, end) as token, code.each(0, self.how.value_width) as dim:
            self.result[self._at(token, dim)] = code.constant(0, "f32")

    def _at(self, token: Register, dim: Register) -> tuple[Size, ...]:
        return 0, self.row.offset + token, self.head, dim

    def _filled(self, turn: Register, token: Register) -> Register:
        """How many of a page's values the token sees. The others may be a former sequence's NaN."""
        return (self._last(token) + 1 - turn * PAGE_SIZE).min(PAGE_SIZE)

    def _pages(self, first: Register, last: Register) -> tuple[Register | int, Register]:
        """The row's pages that the tokens from `first` to before `last` can see."""
        return self.how.oldest(self.row.start + first) // PAGE_SIZE, self._last(last - 1) // PAGE_SIZE + 1

    def _last(self, token: Register) -> Register:
        return self.how.last(self.kernel, self.row, token)

    def _value_at(self, page: Register, slot: Register, dim: Register) -> tuple[Size, ...]:
        return page, static(self.cache.shape[1]) - 1, self.kv_head, slot, dim + self.how.value_start

    def _counting_from(self, first: Register, lanes: int) -> Register:
        return self.kernel.code.constant(range(lanes), f"vector<{lanes}xi32>") + first.cast(
            "index_cast", "i32"
        )

    def _one_query(self, token: Register) -> None:
        """The lanes run along the head's dimension."""
        code, width = self.kernel.code, self.how.value_width
        lanes = math.gcd(self.unit.lanes, self.head_dim, width)
        vectors = width // lanes
        span = max(count for count in range(1, 9) if vectors % count == 0) * lanes
        mixed, probabilities_at = (
            self.kernel.scratch([width], "f32"),
            self.kernel.scratch([PAGE_SIZE], "f32"),
        )
        zero = code.constant(0, f"vector<{lanes}xf32>")
        with code.each(0, width, lanes) as dim:
            mixed[dim,] = zero
        oldest, end = self._pages(token, token + 1)
        per_line = CACHE_LINE * 8 // self.cache.stored_bits

        def add_page(turn: Register, running: list[Register]) -> list[Register]:
            page = self.page_table[self.row.number, turn].to_index()
            # A head's pages lie apart, so the CPU cannot guess the next.
            following = self.page_table[self.row.number, (turn + 1).min(end - 1)].to_index()
            with code.each(0, PAGE_SIZE, 8) as slot:

                def add_dims(dim: Register, sums: list[Register]) -> list[Register]:
                    for at in range(0, 8 * lanes, per_line):
                        self.cache.prefetch((following, KEYS, self.kv_head, slot, dim * 8 + at))
                    keys = [
                        self.cache.vector((page, KEYS, self.kv_head, slot + at, dim), lanes)
                        for at in range(8)
                    ]
                    return add_products([self.queries.vector(self._at(token, dim), lanes)], keys, sums)

                probabilities_at[slot,] = sum_each(code.loop(0, self.head_dim, lanes, add_dims, [zero] * 8))
            slots = self._counting_from(turn * PAGE_SIZE, PAGE_SIZE)
            position, last = (
                it.cast("index_cast", "i32") for it in (self.row.start + token, self._last(token))
            )
            biases = self.how.biases(
                self.kernel, self.head, self.row.start + token, turn * PAGE_SIZE, keys=PAGE_SIZE
            )
            scores = self.how.score(probabilities_at.vector([0], PAGE_SIZE), position, slots, last, biases)
            maximum = running[0].max(scores.reduce("maxnumf"))
            probabilities, rescale = (scores - maximum).exp(), (running[0] - maximum).exp()
            probabilities_at[0,] = probabilities
            with code.each(0, width, span) as begin:
                dims = [begin + step for step in range(0, span, lanes)]

                def add_slot(slot: Register, sums: list[Register]) -> list[Register]:
                    for at in range(0, span, per_line):
                        self.cache.prefetch(self._value_at(following, slot, begin + at))
                    values = [self.cache.vector(self._value_at(page, slot, dim), lanes) for dim in dims]
                    return add_products([probabilities_at[slot,]], values, sums)

                rescaled = [mixed.vector([dim], lanes) * rescale for dim in dims]
                totals = code.loop(0, self._filled(turn, token), 1, add_slot, rescaled)
                for dim, total in zip(dims, totals, strict=True):
                    mixed[dim,] = total
            return [maximum, running[1] * rescale + probabilities.reduce("add")]

        nothing = self.how.before_any_key(self.kernel, self.head)
        _, total = code.loop(oldest, end, 1, add_page, nothing)
        with code.each(0, width, lanes) as dim:
            self.result[self._at(token, dim)] = mixed.vector([dim], lanes) / total

    def _many_queries(self, first: Register, last: Register) -> None:
        code, tile, how = self.kernel.code, self.tile, self.how
        queries = QueryTile(self.kernel, tile, self.head_dim, how.value_start, how.value_width)
        queries.load(lambda lane, dim: self.queries[self._at((first + lane).min(last - 1), dim)])
        positions = lasts = self._counting_from(self.row.start + first, tile)
        if how.last_seen:
            each = (self._last((first + lane).min(last - 1)) for lane in range(tile))
            lasts = code.vector([it.cast("index_cast", "i32") for it in each])

        def add_page(turn: Register, running: list[Register]) -> list[Register]:
            page = self.page_table[self.row.number, turn].to_index()

            def place(slot: Register, plane: int, dim: Register) -> tuple[Size, ...]:
                return page, plane, self.kv_head, slot, dim

            def score(slot: Register, products: Register) -> Register:
                key = turn * PAGE_SIZE + slot
                biases = how.biases(self.kernel, self.head, self.row.start + first, key, queries=tile)
                return how.score(products, positions, key.cast("index_cast", "i32"), lasts, biases)

            return queries.add_keys(self.cache, place, self._filled(turn, last - 1), score, running)

        nothing = [queries.zero + it for it in how.before_any_key(self.kernel, self.head)]
        mixed = queries.finish(code.loop(*self._pages(first, last), 1, add_page, nothing)[1])
        with code.each(first, last) as token, code.each(0, how.value_width) as dim:
            self.result[self._at(token, dim)] = mixed[dim, token - first]
