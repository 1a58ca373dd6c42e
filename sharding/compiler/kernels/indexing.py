"""The kernels of an indexer, and of caches with an entry for each group of tokens. All targets share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.kernels.interface import Kernels, Task, Team, lanes_along
from sharding.compiler.kernels.rows import Row, entry_place, row_numbered, row_of_tile, row_of_token
from sharding.compiler.kernels.selection import in_order
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE
from sharding.trace.ops.indexed import NO_KEY

_KEYS = 4  # that a thread multiplies at once
_TYPICAL_CONTEXT = 4096


def _ending(
    kernel: Kernel, rows: Rows[Tensor], step: Size, group: int, index: Register
) -> tuple[Row, Register, Register]:
    """Of one of a step's groups: its row, the position of its last token, and whether the step has that."""
    row, first = row_of_tile(kernel, rows, step, group, index)
    last = row.start // group * group + first + (group - 1)
    return row, last, last.compare("ult", row.start + row.count)


def complete_groups(
    kernels: Kernels, x: Tensor, tail: Tensor, rows: Rows[Tensor], group: int, count: Size
) -> list[Tensor]:
    code, (_, step, width), kept = x.code, x.shape, static(tail.shape[1])
    lanes = lanes_along(kernels, static(width))
    groups, positions = (
        code.fresh_tensor((1, count, kept + 1, width), x.element),
        code.fresh_tensor((1, count), "i32"),
    )
    next_tail, vectors = code.fresh_tensor(tail.shape, tail.element), static(width) // (lanes or 1)

    def read(kernel: Kernel, row: Row, at: Register, column: Register) -> Register:
        """From the row's tail and its tokens, as if they were joined."""
        token = (at - kept).max(0).min(row.length - 1)
        before = kernel.buffer(tail).vector((row.number, at.min(kept - 1), column), lanes)
        return before.where(
            at.compare("ult", kept), kernel.buffer(x).vector((0, row.offset + token, column), lanes)
        )

    def gather(kernel: Kernel, index: Register, at: Register, vector: Register) -> None:
        (row, last, is_complete), column = _ending(kernel, rows, step, group, index), vector * (lanes or 1)
        kernel.buffer(groups)[0, index, at, column] = read(kernel, row, last - row.start + at, column).where(
            is_complete, 0
        )
        with kernel.code.when((at + vector).compare("eq", 0)):
            kernel.buffer(positions)[0, index] = (
                (last + 1 - group).where(is_complete, 0).cast("index_cast", "i32")
            )

    def shift(kernel: Kernel, number: Register, at: Register, vector: Register) -> None:
        row, column = row_numbered(kernel, rows, step, number), vector * (lanes or 1)
        kernel.buffer(next_tail)[number, at, column] = read(kernel, row, row.count + at, column)

    return [
        *kernels.for_each(
            Task("complete_groups", (count, kept + 1, vectors), gather, [groups, positions], cost=8)
        ),
        *kernels.for_each(Task("next_tail", (tail.shape[0], kept, vectors), shift, [next_tail], cost=8)),
    ]


def write_groups(kernels: Kernels, cache: Tensor, entries: Tensor, rows: Rows[Tensor], group: int) -> Tensor:
    _, count, width = entries.shape

    def write(kernel: Kernel, index: Register, column: Register) -> None:
        row, last, is_complete = _ending(kernel, rows, 0, group, index)  # a row's length is not read
        with kernel.code.when(is_complete):
            page, slot = entry_place(kernel, rows, row, last // group, group)
            kernel.buffer(cache)[page, 0, 0, slot, column] = kernel.buffer(entries)[0, index, column]

    return kernels.for_each(Task("write_groups", (count, width), write, [cache], cache, cost=8))[0]


@dataclass(frozen=True)
class Indexer:
    """The arguments of `choose_keys`."""

    queries: Tensor
    weights: Tensor | None
    cache: Tensor
    rows: Rows[Tensor]
    group: int
    block: int
    recent: int
    budget: int
    held: HeldSlots = WHOLE_PAGES

    @property
    def units(self) -> Size:
        """The most entries or blocks of a row."""
        tokens = self.queries.code.index(self.rows.table.shape[1]) * PAGE_SIZE
        return blocks(tokens, self.group * self.block)

    def entries(self, kernel: Kernel, index: Register) -> tuple[Row, Register]:
        """A token's row, and how many complete entries it sees."""
        row, token = row_of_token(kernel, self.rows, self.queries.shape[1], index)
        return row, ((row.start + token + 1) // self.group).where(token.compare("ult", row.count), 0)

    def products(
        self,
        kernel: Kernel,
        row: Row,
        index: Register,
        entries: Sequence[Register],
        heads: Sequence[Register],
        lanes: int,
    ) -> list[list[Register]]:
        """For each held entry, a vector from each of these heads on. The lanes run along the heads."""
        whole = (self.held.position(kernel, it) for it in entries)
        places = [entry_place(kernel, self.rows, row, it, self.group, self.held) for it in whole]

        def add(at: Register, sums: list[Register]) -> list[Register]:
            asked = [kernel.buffer(self.queries).vector((0, index, at, head), lanes) for head in heads]
            keys, running = (
                (kernel.buffer(self.cache)[page, 0, 0, slot, at] for page, slot in places),
                iter(sums),
            )
            return [query.times_plus(key, next(running)) for key in keys for query in asked]

        zeros = [spread(kernel.code.constant(0, "f32"), lanes)] * (len(entries) * len(heads))
        sums = kernel.code.loop(0, self.queries.shape[2], 1, add, zeros)
        return [sums[at : at + len(heads)] for at in range(0, len(sums), len(heads))]


def score_keys(kernels: Kernels, indexer: Indexer, most_held: int = PAGE_SIZE) -> Tensor:
    """The scores of a step's tokens, as integers in the same order: of the held entries, or of all blocks."""
    code, (_, step, width, heads), units = indexer.queries.code, indexer.queries.shape, indexer.units
    if indexer.weights and indexer.held.is_split:
        units = units // PAGE_SIZE * most_held
    padded = blocks(units, PAGE_SIZE) * PAGE_SIZE  # so that a vector never passes a row's end
    scores = code.fresh_tensor((step, 1 if indexer.weights else heads, padded), "i32")
    score, each = (_score_entries, _KEYS) if indexer.weights else (_score_blocks, 1)
    cost = each * indexer.block * static(width) * static(heads) // 16

    def run(kernel: Kernel, index: Register, number: Register) -> None:
        (row, count), first = indexer.entries(kernel, index), number * (each * indexer.block)
        if indexer.weights:
            count = indexer.held.keys_before(kernel, count)
        with kernel.code.when(first.compare("ult", count)):
            score(kernels, kernel, indexer, row, index, first, count, kernel.buffer(scores))

    task = Task("index_scores", (step, blocks(units, each)), run, [scores], cost=max(1, cost))
    return kernels.for_each(task)[0]


def join_scores(
    kernels: Kernels, indexer: Indexer, of_ranks: Tensor, slots: Sequence[Sequence[int]]
) -> Tensor:
    """The scores of a whole cache, from those of every rank. `slots` has each one's range within a page."""
    ranks, step, choosers, _ = of_ranks.shape
    scores = of_ranks.code.fresh_tensor((step, choosers, blocks(indexer.units, PAGE_SIZE) * PAGE_SIZE), "i32")

    def run(kernel: Kernel, index: Register, chooser: Register, unit: Register) -> None:
        code, given = kernel.code, kernel.buffer(of_ranks)
        if indexer.weights:
            rank, key = code.index(0), code.index(0)
            for number, (start, stop) in enumerate(slots):
                is_reached = (unit % PAGE_SIZE).compare("uge", start)
                rank = code.index(number).where(is_reached, rank)
                key = (unit // PAGE_SIZE * (stop - start) + unit % PAGE_SIZE - start).where(is_reached, key)
            best = given[rank, index, chooser, key]
        else:
            best = reduce(Register.max, (given[it, index, chooser, unit] for it in range(static(ranks))))
        kernel.buffer(scores)[index, chooser, unit] = best

    return kernels.for_each(Task("join_scores", (step, choosers, indexer.units), run, [scores], cost=4))[0]


def _score_entries(
    kernels: Kernels,
    kernel: Kernel,
    indexer: Indexer,
    row: Row,
    index: Register,
    first: Register,
    count: Register,
    scores: Buffer,
) -> None:
    assert indexer.weights
    code, heads, weights = kernel.code, static(indexer.queries.shape[3]), kernel.buffer(indexer.weights)
    lanes = lanes_along(kernels, heads)
    vectors = max(it for it in range(1, 5 if kernels.lanes == 16 else 3) if heads // (lanes or 1) % it == 0)
    entries = [(first + it).min(count - 1) for it in range(_KEYS)]

    def add_heads(head: Register, totals: list[Register]) -> list[Register]:
        firsts = [head + it * (lanes or 1) for it in range(vectors)]
        for number, products in enumerate(indexer.products(kernel, row, index, entries, firsts, lanes)):
            for at, product in zip(firsts, products, strict=True):
                totals[number] = product.max(0).times_plus(
                    weights.vector((0, index, at), lanes), totals[number]
                )
        return totals

    zeros = [spread(code.constant(0, "f32"), lanes)] * _KEYS
    for number, total in enumerate(code.loop(0, heads, vectors * (lanes or 1), add_heads, zeros)):
        scores[index, 0, first + number] = in_order(total.reduce("add") if lanes else total)


def _score_blocks(
    kernels: Kernels,
    kernel: Kernel,
    indexer: Indexer,
    row: Row,
    index: Register,
    first: Register,
    count: Register,
    scores: Buffer,
) -> None:
    code, heads, end = kernel.code, static(indexer.queries.shape[3]), (first + indexer.block).min(count)
    lanes, number = lanes_along(kernels, heads), first // indexer.block
    start, end = (indexer.held.keys_before(kernel, it) for it in (first, end))
    is_recent = ((count - 1) // indexer.block - number).compare("ult", indexer.recent)
    with code.each(0, heads, lanes or 1) as head:

        def compare(entry: Register, best: list[Register]) -> list[Register]:
            entries = [(entry + it).min(end - 1) for it in range(_KEYS)]
            for (product,) in indexer.products(kernel, row, index, entries, [head], lanes):
                best = [best[0].max(product)]
            return best

        (best,) = code.loop(start, end, _KEYS, compare, [spread(code.constant(-float("inf"), "f32"), lanes)])
        for lane, value in enumerate(best.elements()):
            scores[index, head + lane, number] = code.constant(2**31 - 1, "i32").where(
                is_recent, in_order(value)
            )


def best_keys(kernels: Kernels, indexer: Indexer, scores: Tensor) -> Tensor:
    """The least score that is taken is found bit by bit. Then each thread lists what it has of those."""
    (step, choosers, _), budget = scores.shape, indexer.budget
    chosen = scores.code.fresh_tensor((1, step, choosers, budget), "i32")

    def run(kernel: Kernel, team: Team, index: Register, chooser: Register) -> None:
        code, held, result = kernel.code, kernel.buffer(scores), kernel.buffer(chosen)
        count, zero = (
            code.index(blocks(indexer.entries(kernel, index)[1], indexer.block)),
            code.constant(0, "f32"),
        )
        lanes = kernels.lanes if team.size == 1 else 0

        def tally(
            start: Size, stop: Register, stride: int, holds: Callable[[Register], Register]
        ) -> Register:
            def add(at: Register, total: list[Register]) -> list[Register]:
                counts = holds(held.vector((index, chooser, at), lanes))
                if lanes:
                    counts &= code.constant(range(lanes), f"vector<{lanes}xi32>").compare(
                        "slt", (stop - at).cast("index_cast", "i32")
                    )
                return [total[0] + total[0].like(1).where(counts, 0)]

            (total,) = code.loop(start, stop, stride * (lanes or 1), add, [spread(zero, lanes)])
            return total.reduce("add") if lanes else total

        def try_bit(bit: Register, least: list[Register]) -> list[Register]:
            tried = least[0] + (code.constant(-(2**31), "i32") >> bit.cast("index_cast", "i32"))
            enough = team.total(tally(team.member, count, team.size, lambda it: it.compare("sge", tried)))
            return [tried.where(enough.compare("oge", budget), least[0])]

        bits = code.index(32).where(count.compare("ugt", budget), 0)
        (least,) = code.loop(0, bits, 1, try_bit, [code.constant(-(2**31), "i32")])
        each = code.index(blocks(count, team.size))
        start, stop = (each * team.member).min(count), (each * team.member + each).min(count)
        above = tally(start, stop, 1, lambda it: it.compare("sgt", least))
        equal = tally(start, stop, 1, lambda it: it.compare("eq", least))
        ties = zero.like(budget) - team.total(above)  # that there is room for

        def list_next(at: Register, state: list[Register]) -> list[Register]:
            (place, tied), score = state, held[index, chooser, at]
            is_tie = score.compare("eq", least) & tied.compare("olt", ties)
            is_taken = score.compare("sgt", least).apply("arith.ori", is_tie)
            with code.when(is_taken):
                result[0, index, chooser, place] = at.cast("index_cast", "i32")
            return [(place + 1).where(is_taken, place), (tied + 1).where(is_tie, tied)]

        tied = team.total_before(equal)
        place = (team.total_before(above) + tied.min(ties)).cast("fptosi", "i32").to_index()
        code.loop(start, stop, 1, list_next, [place, tied])
        with code.each(count + team.member, budget, team.size) as rest:
            result[0, index, chooser, rest] = code.constant(NO_KEY, "i32")

    return kernels.for_each_team(Task("best_keys", (step, choosers), run, [chosen], cost=_TYPICAL_CONTEXT))[0]
