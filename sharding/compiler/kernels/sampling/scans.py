"""The passes over a rank's logits, each in many pieces side by side."""

import math

from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.kernels.sampling.share import (
    BLOCK,
    BLOCK_MAXIMUM,
    BLOCK_SUM,
    BLOCK_TIME,
    FLOOR,
    FRONTIER_AT,
    LOWEST,
    MAXIMUM,
    NEVER,
    Given,
    Notes,
    Row,
    as_float,
    best_of,
    larger,
    smaller,
)
from sharding.compiler.mlir import Register, Tensor, static
from sharding.ir.race import FRONTIER, PARTS, WEIGHTS

_AT_ONCE = 8  # contenders that one pass weighs
_NEGLIGIBLE = -40  # the logarithm of a probability that a float32 sum over any vocabulary loses


def summarize(kernels: Kernels, given: Given) -> Tensor:
    """For each block of each row: its maximum, the sum of exp(logit - maximum), and its least time."""
    shape = (given.logits.shape[0], blocks(given.logits.shape[1], BLOCK))
    summaries = given.logits.code.fresh_tensor((*shape, 3), "f32")

    def run(kernel: Kernel, number: Register, block: Register) -> None:
        row, result = Row(kernel, given, number, kernels.lanes), kernel.buffer(summaries)
        bounds = row.bounds(block)
        maximum = row.fold(bounds, LOWEST, lambda at, it: larger(it, row.logits(at)), "maxnumf")

        def add(at: Register, total: Register) -> Register:
            lower = row.logits(at) - maximum
            return total + lower.exp().where(lower.compare("oeq", lower), lower)  # NaN must reach the sum

        result[number, block, BLOCK_MAXIMUM] = maximum
        result[number, block, BLOCK_SUM] = row.fold(bounds, 0, add, "add")
        with kernel.code.when(row.samples):
            least = row.fold(bounds, NEVER, lambda at, it: smaller(it, row.time(row.tokens(at))), "minnumf")
            result[number, block, BLOCK_TIME] = least

    return kernels.for_each(Task("summarize_logits", shape, run, [summaries], cost=BLOCK))[0]


def find_frontiers(kernels: Kernels, given: Given, summaries: Tensor) -> Tensor:
    """The frontier of each piece of each row, by rising logits. A logit of infinity ends it."""
    count = static(summaries.shape[1])
    each = static(blocks(count, kernels.threads_per_row))
    shape = (summaries.shape[0], blocks(count, each))
    result = summaries.code.fresh_tensor((*shape, 2 * FRONTIER + 2), "f32")

    def run(kernel: Kernel, number: Register, piece: Register) -> None:
        code, row, summary = kernel.code, Row(kernel, given, number, kernels.lanes), kernel.buffer(summaries)
        frontier, first = Notes(kernel.buffer(result), (number, piece)), piece * each

        def best_above(bar: Register) -> list[Register]:
            def hurry(at: Register, least: Register) -> Register:
                return smaller(
                    least, row.time(row.tokens(at)).where(row.logits(at).compare("ogt", bar), NEVER)
                )

            def visit(block: Register, best: list[Register]) -> list[Register]:
                may_win = summary[number, block, BLOCK_MAXIMUM].compare("ogt", bar)
                may_win &= summary[number, block, BLOCK_TIME].compare("olt", best[0])

                def scan() -> list[Register]:
                    least = row.fold(row.bounds(block), NEVER, hurry, "minnumf")
                    wins = least.compare("olt", best[0])
                    return [least.where(wins, best[0]), block.where(wins, best[1])]

                return code.choose(may_win, scan, lambda: best)

            def entry(column: Register) -> list[Register]:
                logit, token = row.logit(column), row.token(column)
                return [
                    (row.time(token) * -1).where(logit.compare("ogt", bar), -NEVER),
                    logit,
                    as_float(token),
                ]

            _, block = code.loop(first, (first + each).min(count), 1, visit, [row.constant(NEVER), first])
            return best_of(code, *row.bounds(block), entry, [row.constant(-NEVER), bar, bar])[1:]

        with code.when(row.samples):
            frontier.set_pair(
                0, frontier.fill_frontier(0, best_above), row.constant(math.inf), row.constant(0)
            )

    return kernels.for_each(Task("find_frontiers", shape, run, [result], cost=each * BLOCK))[0]


def weigh(kernels: Kernels, given: Given, summaries: Tensor, merged: Tensor) -> Tensor:
    """For each part of each row: the probability that top-k allows, and then that above each contender."""
    shape, count = (summaries.shape[0], PARTS), static(summaries.shape[1])
    result, each = summaries.code.fresh_tensor((*shape, WEIGHTS), "f32"), static(blocks(count, PARTS))

    def run(kernel: Kernel, number: Register, part: Register) -> None:
        code, row, summary = kernel.code, Row(kernel, given, number, kernels.lanes), kernel.buffer(summaries)
        notes = Notes(kernel.buffer(merged), (number,))
        peak, coldness, last = notes[MAXIMUM], row.coldness, row.to_weigh(notes)
        with code.each(0, (last + 1).where(last.compare("ne", 0), 0), _AT_ONCE) as first:
            numbers = [(first + it).min(last) for it in range(_AT_ONCE)]
            bars = [notes.pair(FRONTIER_AT, (it - 1).max(0))[0] for it in numbers]
            bars[0] = bars[0].where(first.compare("ne", 0), -math.inf)
            least = bars[0].max(notes[FLOOR]).max(peak + row.constant(_NEGLIGIBLE) / coldness)

            def add(at: Register, sums: list[Register]) -> list[Register]:
                values = row.logits(at)
                own = ((values - peak) * coldness).exp().where(values.compare("oge", least), 0)
                return [
                    it + own.where(values.compare("ogt", bar), 0) for it, bar in zip(sums, bars, strict=True)
                ]

            def add_block(block: Register, sums: list[Register]) -> list[Register]:
                begin, end = row.bounds(block)
                counts = summary[number, block, BLOCK_MAXIMUM].compare("oge", least)
                return code.loop(begin, end.where(counts, begin), row.lanes or 1, add, sums)

            nothing = [spread(row.constant(0), row.lanes)] * _AT_ONCE
            sums = code.loop(part * each, (part * each + each).min(count), 1, add_block, nothing)
            for at, total in zip(numbers, sums, strict=True):
                kernel.buffer(result)[number, part, at] = total.reduce("add") if row.lanes else total

    return kernels.for_each(Task("weigh_contenders", shape, run, [result], cost=each * BLOCK))[0]
