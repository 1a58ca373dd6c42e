"""A rank's notes on each row: its largest logits, its frontier, and what the softmax needs."""

import math
from collections.abc import Callable

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.kernels.sampling.share import (
    BLOCK_MAXIMUM,
    BLOCK_SUM,
    FRONTIER_AT,
    FRONTIER_LENGTH,
    LOWEST,
    MAXIMUM,
    NEVER,
    SUM,
    TARGET,
    TOP,
    TOP_LENGTH,
    Given,
    Notes,
    Row,
    as_float,
    as_int,
    best_of,
    larger,
    smaller,
)
from sharding.compiler.mlir import Code, Register, Size, Tensor, static
from sharding.ir.race import NOTES

_GROUP = 64  # blocks


def propose(kernels: Kernels, given: Given, summaries: Tensor, frontiers: Tensor) -> Tensor:
    rows, count, pieces = summaries.shape[0], static(summaries.shape[1]), static(frontiers.shape[1])
    working = count + static(blocks(count, _GROUP)) + pieces
    result, scratch = (summaries.code.fresh_tensor((rows, size), "f32") for size in (NOTES, working))

    def run(kernel: Kernel, number: Register) -> None:
        code, row, summary = kernel.code, Row(kernel, given, number), kernel.buffer(summaries)
        notes, work = (Notes(kernel.buffer(it), (number,)) for it in (result, scratch))
        _list_top(row, summary, notes, work)
        notes[MAXIMUM] = peak = notes.pair(TOP, 0)[0].max(LOWEST)
        notes[SUM] = code.sum(
            count,
            lambda it: summary[number, it, BLOCK_SUM] * (summary[number, it, BLOCK_MAXIMUM] - peak).exp(),
        )
        column = row.setting(given.targets) - row.token(code.index(0))
        is_own = column.compare("ult", row.width)
        notes[TARGET] = row.logit(column.where(is_own, 0).to_index()).where(is_own, -math.inf)
        notes[FRONTIER_LENGTH] = row.constant(0)
        with code.when(row.samples):
            notes[FRONTIER_LENGTH] = as_float(_join_frontiers(row, kernel.buffer(frontiers), notes, work))

    return kernels.for_each(Task("propose_tokens", (rows,), run, [result, scratch], cost=8 * count))[0]


def _best_two(
    code: Code, start: Size, stop: Size, value_at: Callable[[Register], Register]
) -> list[Register]:
    """The largest value, the first index that has it, and the largest of the others."""

    def compare(at: Register, found: list[Register]) -> list[Register]:
        (best, index, second), value = found, value_at(at)
        wins = value.compare("ogt", best)
        return [value.where(wins, best), at.where(wins, index), larger(second, smaller(value, best))]

    nothing = code.constant(-math.inf, "f32")
    return code.loop(start, stop, 1, compare, [nothing, code.index(start), nothing])


def _list_top(row: Row, summary: Buffer, notes: Notes, work: Notes) -> None:
    """A tournament. `work` holds the largest logit not yet listed of each block, and then of each group."""
    code, count = row.kernel.code, static(summary.shape[1])
    groups = static(blocks(count, _GROUP))

    def bounds(group: Register) -> tuple[Register, Register]:
        return group * _GROUP, (group * _GROUP + _GROUP).min(count)

    def enter(block: Register, maximum: list[Register]) -> list[Register]:
        work[block] = own = summary[row.number, block, BLOCK_MAXIMUM]
        return [larger(maximum[0], own)]

    def list_next(at: Register, last: list[Register]) -> list[Register]:
        def unlisted(column: Register) -> Register:
            logit = row.logit(column)
            is_later = logit.compare("ole", last[0]).where(
                column.compare("sgt", last[1]), logit.compare("olt", last[0])
            )
            return logit.where(is_later, -math.inf)

        _, group, _ = _best_two(code, 0, groups, lambda it: work[it + count])
        _, block, of_other_blocks = _best_two(code, *bounds(group), work.__getitem__)
        logit, column, rest = _best_two(code, *row.bounds(block), unlisted)
        work[block], work[group + count] = rest, larger(rest, of_other_blocks)
        notes.set_pair(TOP, at, logit, as_float(row.token(column)))
        return [logit, column]

    with code.each(0, groups) as group:
        (work[group + count],) = code.loop(*bounds(group), 1, enter, [row.constant(-math.inf)])
    length = row.setting(row.given.top_k).max(row.setting(row.given.listed)).max(1)
    notes[TOP_LENGTH] = as_float(length)
    code.loop(0, length.to_index(), 1, list_next, [row.constant(math.inf), code.index(-1)])


def _join_frontiers(row: Row, frontiers: Buffer, notes: Notes, work: Notes) -> Register:
    """The end of `work` holds how far each piece's frontier has been passed."""
    code, pieces = row.kernel.code, static(frontiers.shape[1])
    cursors = static(work.buffer.shape[1]) - pieces

    def best_above(bar: Register) -> list[Register]:
        def entry(piece: Register) -> list[Register]:
            own, passed = Notes(frontiers, (row.number, piece)), as_int(work[piece + cursors]).to_index()

            def is_below(at: list[Register]) -> Register:
                logit = own.pair(0, at[0])[0]
                return logit.compare("ole", bar) & logit.compare("olt", math.inf)

            (at,) = code.repeat(is_below, lambda it: [it[0] + 1], [passed])
            work[piece + cursors] = as_float(at)
            logit, token = own.pair(0, at)
            return [
                (row.time(as_int(token)) * -1).where(logit.compare("olt", math.inf), -NEVER),
                logit,
                token,
            ]

        return best_of(code, 0, pieces, entry, [row.constant(-NEVER), bar, bar])[1:]

    with code.each(0, pieces) as piece:
        work[piece + cursors] = row.constant(0)
    return notes.fill_frontier(FRONTIER_AT, best_above)
