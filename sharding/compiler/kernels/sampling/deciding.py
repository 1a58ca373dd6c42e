"""What every rank computes alike from all ranks' notes."""

import math

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.kernels.sampling.share import (
    FLOOR,
    FRONTIER_AT,
    FRONTIER_LENGTH,
    MAXIMUM,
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
)
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import MOST_LISTED, NON_FINITE
from sharding.ir.race import NOTES, PARTS


def _log_of_time(time: Register) -> Register:
    chance = ((time + 0.5) * 2.0**-31).min(1 - 2.0**-24)
    # The winners have small chances, for which 1 - chance would lose the digits that count.
    series = (((chance * 0.25 + 1 / 3) * chance + 0.5) * chance + 1) * chance
    exact = (chance.like(1) - chance).apply("math.log") * -1
    return series.where(chance.compare("olt", 0.03), exact).apply("math.log")


def merge(kernels: Kernels, given: Given, gathered: Tensor) -> Tensor:
    """All ranks' notes as one. Its frontier holds the contenders: each wins if all before it are cut off."""
    ranks, rows = static(gathered.shape[0]), gathered.shape[1]
    result, scratch = (gathered.code.fresh_tensor((rows, size), "f32") for size in (NOTES, ranks))

    def run(kernel: Kernel, number: Register) -> None:
        code, row, held = kernel.code, Row(kernel, given, number), kernel.buffer(gathered)
        notes, cursors = (Notes(kernel.buffer(it), (number,)) for it in (result, scratch))
        nothing = row.constant(-math.inf)

        def next_of(rank: Register) -> list[Register]:
            return [*Notes(held, (rank, number)).pair(TOP, cursors.length(rank)), rank]

        notes[TOP_LENGTH], notes[TARGET] = held[0, number, TOP_LENGTH], nothing
        with code.each(0, ranks) as rank:
            notes[TARGET], cursors[rank] = notes[TARGET].max(held[rank, number, TARGET]), row.constant(0)
        with code.each(0, notes.length(TOP_LENGTH)) as at:
            logit, token, rank = best_of(code, 0, ranks, next_of, [nothing, row.constant(0), code.index(0)])
            notes.set_pair(TOP, at, logit, token)
            cursors[rank] += 1
        notes[MAXIMUM] = peak = notes.pair(TOP, 0)[0]
        notes[SUM] = code.sum(
            ranks, lambda it: held[it, number, SUM] * (held[it, number, MAXIMUM] - peak).exp()
        )
        kept = row.setting(given.top_k).to_index()
        notes[FLOOR] = floor = notes.pair(TOP, (kept - 1).max(0))[0].where(kept.compare("ne", 0), nothing)

        def best_above(bar: Register) -> list[Register]:
            def of_rank(rank: Register, best: list[Register]) -> list[Register]:
                own = Notes(held, (rank, number))

                def entry(at: Register) -> list[Register]:
                    logit, token = own.pair(FRONTIER_AT, at)
                    lower = (logit - peak) * row.coldness
                    is_allowed = logit.compare("ogt", bar) & logit.compare("oge", floor)
                    is_allowed &= lower.exp().compare("oge", row.setting(given.min_p))
                    return [
                        (lower - _log_of_time(row.time(as_int(token)))).where(is_allowed, nothing),
                        logit,
                        token,
                    ]

                return best_of(code, 0, own.length(FRONTIER_LENGTH), entry, best)

            return code.loop(0, ranks, 1, of_rank, [nothing, bar, bar])[1:]

        notes[FRONTIER_LENGTH] = as_float(notes.fill_frontier(FRONTIER_AT, best_above))

    return kernels.for_each(Task("merge_candidates", (rows,), run, [result, scratch], cost=NOTES))[0]


def finish(kernels: Kernels, given: Given, merged: Tensor, weights: Tensor) -> list[Tensor]:
    """The next tokens, their log-probabilities, and the likeliest tokens with theirs."""
    rows, ranks = merged.shape[:1], static(weights.shape[0])
    shapes = ((rows, "i32"), (rows, "f32"), ((*rows, MOST_LISTED), "i32"), ((*rows, MOST_LISTED), "f32"))
    results = [merged.code.fresh_tensor(*it) for it in shapes]

    def run(kernel: Kernel, number: Register) -> None:
        code, row, notes = kernel.code, Row(kernel, given, number), Notes(kernel.buffer(merged), (number,))
        tokens, logprobs, top_tokens, top_logprobs = map(kernel.buffer, results)

        def weight(at: Size) -> Register:
            return code.sum(
                ranks * PARTS, lambda it: kernel.buffer(weights)[it // PARTS, number, it % PARTS, at]
            )

        def count_if_cut(at: Register, cut: list[Register]) -> list[Register]:
            # The weights above the contenders fall, so those that are cut off are the first ones.
            return [(cut[0] + 1).where(weight(at + 1).compare("oge", nucleus), cut[0])]

        nucleus = weight(0) * row.setting(given.top_p)
        (winner,) = code.loop(0, row.to_weigh(notes), 1, count_if_cut, [code.index(0)])
        is_drawn, target = notes[FRONTIER_LENGTH].compare("ogt", 0), row.setting(given.targets)
        pairs = zip(notes.pair(FRONTIER_AT, winner), notes.pair(TOP, 0), strict=True)
        logit, token = (drawn.where(is_drawn, likeliest) for drawn, likeliest in pairs)
        is_chosen, peak, log_sum = target.compare("slt", 0), notes[MAXIMUM], notes[SUM].apply("math.log")
        is_finite = notes[SUM].compare("ogt", 0) & peak.apply("math.absf").compare("olt", math.inf)
        tokens[number,] = as_int(token).where(is_chosen, target).where(is_finite, NON_FINITE)
        logprobs[number,] = logit.where(is_chosen, notes[TARGET]) - peak - log_sum
        length = notes.length(TOP_LENGTH)
        with code.each(0, MOST_LISTED) as at:
            is_listed, (logit, token) = at.compare("ult", length), notes.pair(TOP, at)
            top_tokens[number, at] = as_int(token.where(is_listed, 0))
            top_logprobs[number, at] = (logit - peak - log_sum).where(is_listed, -math.inf)

    return kernels.for_each(Task("choose_tokens", rows, run, results, cost=NOTES))
