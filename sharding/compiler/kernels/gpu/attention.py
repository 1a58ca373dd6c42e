"""Attention over pages without tensor cores, with a running softmax. No score leaves its workgroup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import ClassVar

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.gpu.indexed_attention import ChosenKeys
from sharding.compiler.kernels.gpu.matmul import Store, store_sums
from sharding.compiler.kernels.gpu.matrices import Matrix
from sharding.compiler.kernels.gpu.tiles import BLOCK, LANES_OF_A_ROW, WARP, Share, Sums, Tile
from sharding.compiler.kernels.gpu.whole_attention import AllKeys
from sharding.compiler.kernels.gpu.workgroup import Workgroup, power_of_two_from
from sharding.compiler.kernels.interface import LOWEST, Attending
from sharding.compiler.kernels.rows import Row
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import Rows

KEYS = 32  # of a tile
NOTES = 2  # after a part's values: its maximum score, and the sum of its probabilities


@dataclass(frozen=True)
class Operands:
    queries: Tensor
    cache: Tensor
    kv_head_of: Tensor
    rows: Rows[Tensor]
    how: Attending


class Head:
    """One head of one row."""

    def __init__(self, kernel: Workgroup, given: Operands, row: Row, head: Register) -> None:
        self.kernel, self.how, self.number = kernel, given.how, head
        self._given, self._row = given, row
        self.start, self.count = row.start, row.count
        self._kv_head = kernel.buffer(given.kv_head_of)[head,].to_index()
        self.width, self.value_width = static(given.queries.shape[-1]), given.how.value_width
        self.run = kernel.run_of(
            8, self.width, given.cache.shape[-1], self.how.value_start, self.how.value_width
        )

    def queries(self) -> Matrix:
        asked = self.kernel.buffer(self._given.queries)

        def read(token: Register, at: Register, lanes: int) -> Register:
            return asked.run((0, self._row.offset + token, self.number, at), lanes)

        return Matrix(self.kernel, self._row.length, self.width, read, run=self.run)

    def keys(self, end: Register) -> Matrix:
        return Matrix(self.kernel, end, self.width, lambda *place: self._held(0, *place), run=self.run)

    def value(self, key: Register, at: Register, lanes: int) -> Register:
        return self._held(static(self._given.cache.shape[1]) - 1, key, at + self.how.value_start, lanes)

    def _held(self, plane: int, key: Register, at: Register, lanes: int) -> Register:
        each = self.how.held.count
        page = self.kernel.buffer(self._given.rows.table)[self._row.number, key // each].to_index()
        place = (page, plane, self._kv_head, key % each, at)
        return self.kernel.buffer(self._given.cache).run(place, lanes)

    def last(self, token: Register) -> Register:
        """The last key that it sees. Padding stands for the row's last token."""
        return self.how.last(self.kernel, self._row, token.min(self.count - 1).max(0))

    def seen(self, first: Register, last: Register) -> tuple[Register, Register]:
        """Where the keys of these tokens begin and end."""
        return self.how.seen(self.kernel, self._row, first, last.min(self.count - 1).max(0))

    def before_any_key(self) -> list[Register]:
        return self.how.before_any_key(self.kernel, self.number)

    def score(self, product: Register, token: Register, key: Register, end: Register) -> Register:
        """Keys from `end` on are hidden."""
        query = self.start + token
        position = self.how.held.position(self.kernel, key)
        own, other, last = (it.cast("index_cast", "i32") for it in (query, position, self.last(token)))
        biases = self.how.biases(self.kernel, self.number, query, key.min(end - 1))
        return self.how.score(product, own, other, last, biases).where(key.compare("ult", end), LOWEST)


@dataclass(frozen=True)
class Blocked:
    """Many tokens. A workgroup takes a tile of queries and a piece of the values' width through the keys."""

    value_width: int

    queries: ClassVar[int] = 2 * BLOCK
    threads: ClassVar[int] = 2 * WARP

    @property
    def piece(self) -> int:
        return min(2 * self.queries, static(blocks(self.value_width, BLOCK)) * BLOCK)

    def attend(
        self,
        head: Head | ChosenKeys | AllKeys,
        first: Register,
        piece: Register,
        store: Store,
        store_log: Store | None = None,
    ) -> None:
        """`store_log` takes the logarithm of each softmax's denominator."""
        kernel, code = head.kernel, head.kernel.code
        depth = min(32, static(blocks(head.width, BLOCK)) * BLOCK)
        asked, keys = Tile(kernel, self.queries, depth), Tile(kernel, KEYS, depth)
        probabilities, values = Tile(kernel, self.queries, KEYS), Tile(kernel, self.piece, KEYS)
        scoring, mixing = (Share.of(kernel, self.queries, it, 1) for it in (KEYS, self.piece))
        score_rows, mixed_rows = list(scoring.rows()), list(mixing.rows())
        height, (oldest, end) = len(score_rows), head.seen(first, first + (self.queries - 1))
        held = Matrix(
            kernel, self.value_width, end, lambda at, key, lanes: head.value(key, at, lanes), True, head.run
        )
        if head.width <= depth:
            asked.put(asked.fetch(head.queries(), first, 0))

        def visit(key: Register, running: Sums) -> Sums:
            maximum, totals, mixed = running[:height], running[height : 2 * height], running[2 * height :]

            def multiply(at: Register, products: Sums) -> Sums:
                fetched = keys.fetch(head.keys(end), key, at)
                kernel.barrier()  # nobody reads the tiles any more
                keys.put(fetched)
                if head.width > depth:
                    asked.put(asked.fetch(head.queries(), first, at))
                kernel.barrier()
                return scoring.accumulate(asked, keys, products)

            coming = values.fetch(held, piece, key)
            products = code.loop(0, head.width, depth, multiply, scoring.zeros())
            scores = [
                [head.score(products[at], first + row, key + column, end) for at, column in sums]
                for row, sums in score_rows
            ]
            peaks = [reduce(Register.max, row, old) for row, old in zip(scores, maximum, strict=True)]
            peaks = kernel.across(peaks, Register.max, LANES_OF_A_ROW)
            for number, (row, sums) in enumerate(score_rows):
                rescale = (maximum[number] - peaks[number]).exp()
                own = [(score - peaks[number]).exp() for score in scores[number]]
                probabilities.put([(row, column, [it]) for (_, column), it in zip(sums, own, strict=True)])
                totals[number] = reduce(add, own, totals[number] * rescale)
                for at, _ in mixed_rows[number][1]:
                    mixed[at] *= rescale
            values.put(coming)
            kernel.barrier()
            return [*peaks, *totals, *mixing.accumulate(probabilities, values, mixed)]

        maximum, total = head.before_any_key()
        before = [*[maximum] * height, *[total / LANES_OF_A_ROW] * height, *mixing.zeros()]
        after = code.loop(
            oldest // KEYS * KEYS, end.where(first.compare("ult", head.count), 0), KEYS, visit, before
        )
        totals = kernel.across(after[height : 2 * height], add, LANES_OF_A_ROW)
        mixed = after[2 * height :]
        for (row, runs), peak, total in zip(mixed_rows, after, totals, strict=False):
            if store_log:
                total = total.max(1)  # where it saw no key
                with code.when(
                    (first + row).compare("ult", head.count) & (piece + runs[0][1]).compare("eq", 0)
                ):
                    store_log(first + row, code.index(0), peak + total.apply("math.log"))
            for at, _ in runs:
                mixed[at] = (mixed[at] / total).where((first + row).compare("ult", head.count), 0)
        store_sums(
            kernel, mixing, mixed, (first, piece), (head.queries().rows, self.value_width), self.piece, store
        )


def attend_to_part(
    head: Head, token: Register, part: Register, parts: Size, note: Callable[[Size, Register], None]
) -> None:
    """One token, and one of several `parts` of its keys. Groups of threads take the keys in turn."""
    kernel, code, how, run = head.kernel, head.kernel.code, head.how, head.run
    lanes = min(32, power_of_two_from(max(head.width, how.value_width) // run))
    groups, stride = kernel.threads // lanes, lanes * run
    group, lane = kernel.thread.unravel((groups, lanes))
    oldest, end = head.seen(token, token)
    span = (end - 1 - oldest + parts).max(0) // parts
    first = oldest + part * span
    end = (first + span).min(end).where(token.compare("ult", head.count), 0)
    at_once = max(1, min(4, 32 * lanes // max(head.width, how.value_width)))  # keys of a group

    def own(matrix: Matrix, row: Register) -> list[Register]:
        starts = (lane * run + at for at in range(0, static(matrix.depth), stride))
        return [value for at in starts for value in matrix.patch(row, at, 1, run, stride)[0]]

    query, values = own(head.queries(), token), Matrix(kernel, end, how.value_width, head.value, run=run)
    zero = code.constant(0, "f32")

    def visit(start: Register, running: Sums) -> Sums:
        maximum, total, *mixed = running
        keys = [start + group + groups * it for it in range(at_once)]
        # A key past the end reads the last one's value, and gets no probability.
        held, products = (
            [own(values, key) for key in keys],
            [_dot(query, own(head.keys(end), key), zero) for key in keys],
        )
        products = kernel.across(products, add, lanes)
        scores = [head.score(it, token, key, end) for it, key in zip(products, keys, strict=True)]
        peak = reduce(Register.max, scores, maximum)
        rescale, probabilities = (maximum - peak).exp(), [(score - peak).exp() for score in scores]
        mixed = [
            _dot(probabilities, column, so_far * rescale)
            for so_far, *column in zip(mixed, *held, strict=True)
        ]
        return [peak, reduce(add, probabilities, total * rescale), *mixed]

    nothing = [code.constant(LOWEST, "f32"), *[zero] * (1 + static(blocks(how.value_width, stride)) * run)]
    maximum, *sums = code.loop(first, end, groups * at_once, visit, nothing)
    (peak,) = kernel.across([maximum], Register.max, groups, lanes)
    rescale = (maximum - peak).exp()
    total, *mixed = kernel.across([it * rescale for it in sums], add, groups, lanes)
    for number in range(0, len(mixed), run):
        at = lane * run + number * lanes
        with code.when(group.compare("eq", 0) & at.compare("ult", how.value_width)):
            for further, value in enumerate(mixed[number : number + run]):
                note(at + further, value)
    with code.when(kernel.thread.compare("eq", 0)):
        note(how.value_width, peak)
        note(how.value_width + 1, total)


def join_parts(
    kernel: Workgroup,
    how: Attending,
    head: Register,
    at: Register,
    parts: Size,
    noted: Callable[[Register, Size], Register],
) -> tuple[Register, Register]:
    """One of the result's values, and the logarithm of the softmax's denominator."""

    def join(part: Register, running: Sums) -> Sums:
        maximum, total, mixed = running
        its_maximum, its_total = noted(part, how.value_width), noted(part, how.value_width + 1)
        peak = maximum.max(its_maximum)
        rescale, share = (maximum - peak).exp(), (its_maximum - peak).exp()
        return [peak, total * rescale + its_total * share, mixed * rescale + noted(part, at) * share]

    before = [*how.before_any_key(kernel, head), kernel.code.constant(0, "f32")]
    maximum, total, mixed = kernel.code.loop(0, parts, 1, join, before)
    value = (mixed / total).where(total.compare("une", 0), 0)  # padding saw no key
    return value, maximum + total.max(1).apply("math.log")


def _dot(left: Sequence[Register], right: Sequence[Register], total: Register) -> Register:
    for a, b in zip(left, right, strict=True):
        total = a.times_plus(b, total)
    return total
