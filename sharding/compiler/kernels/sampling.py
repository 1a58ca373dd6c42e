"""The kernels that choose tokens from a rank's share of the logits. They are the same for every target.

A token is drawn by an exponential race: each has a random time, hashed from its id and the row's seeds, and
the allowed token with the least time per probability wins. So no layout or batch changes a draw.

Top-k, top-p and min-p all allow the tokens above some logit. Whatever that logit, the winner is on the
frontier: the tokens that no other beats in both logit and time, of which a vocabulary has about twelve. So
the ranks exchange their frontiers and their largest logits, and then the probability above each contender.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import MOST_CANDIDATES, MOST_LISTED, NON_FINITE
from sharding.ir.race import FRONTIER, MIXING, NOTES, PARTS, WEIGHTS

BLOCK = 64  # logits, which most passes skip by their summary
_AT_ONCE = 4  # contenders that one pass weighs
_LOWEST, _NEVER = -3e38, 2.0**32
_NEGLIGIBLE = -40  # the logarithm of a probability that a float32 sum over any vocabulary loses

# The summary of a block of logits.
_BLOCK_MAXIMUM, _BLOCK_SUM, _BLOCK_TIME = range(3)
# A row's notes are all float32. After these numbers come two lists, each as its logits and then its tokens.
_MAXIMUM, _SUM, _TARGET, _FLOOR, _TOP_LENGTH, _FRONTIER_LENGTH, _TOP = range(7)
_FRONTIER = _TOP + 2 * MOST_CANDIDATES  # it has its tokens' times too


@dataclass(frozen=True)
class _Notes:
    """One row's candidates, of one rank or of all."""

    buffer: Buffer
    row: tuple[Size, ...]

    def __getitem__(self, at: Size) -> Register:
        return self.buffer[*self.row, at]

    def __setitem__(self, at: Size, value: Register) -> None:
        self.buffer[*self.row, at] = value

    def length(self, at: int) -> Register:
        return self[at].cast("fptosi", "i32").to_index()

    def top(self, at: Register) -> tuple[Register, Register]:
        return self[at + _TOP], self[at + (_TOP + MOST_CANDIDATES)]

    def set_top(self, at: Register, logit: Register, token: Register) -> None:
        self[at + _TOP], self[at + (_TOP + MOST_CANDIDATES)] = logit, token

    def frontier(self, at: Register) -> list[Register]:
        """A logit, its token and its time."""
        return [self[at + (_FRONTIER + it * FRONTIER)] for it in range(3)]

    def set_frontier(self, at: Register, *entry: Register) -> None:
        for it, value in enumerate(entry):
            self[at + (_FRONTIER + it * FRONTIER)] = value

    def empty_top(self, length: Register) -> None:
        code = self.buffer.code
        self[_TOP_LENGTH] = _as_float(length)
        with code.each(0, length) as at:
            self.set_top(at, code.constant(-math.inf, "f32"), code.constant(0, "f32"))

    def offer_to_top(self, length: Register, logit: Register, token: Register) -> None:
        """The list falls, and of equal logits the one offered first stays ahead."""
        code = self.buffer.code

        def beats_the_one_before(at: list[Register]) -> Register:
            return at[0].compare("ugt", 0) & logit.compare("ogt", self.top((at[0] - 1).max(0))[0])

        def move_down(at: list[Register]) -> list[Register]:
            self.set_top(at[0], *self.top(at[0] - 1))
            return [at[0] - 1]

        with code.when(logit.compare("ogt", self.top(length - 1)[0])):
            self.set_top(code.repeat(beats_the_one_before, move_down, [length - 1])[0], logit, token)

    def bar(self, time: Register) -> Register:
        """The logit that a token of this time must exceed to join the frontier."""

        def raise_to(at: Register, bar: list[Register]) -> list[Register]:
            logit, _, own = self.frontier(at)
            return [logit.where(own.compare("ole", time) & logit.compare("ogt", bar[0]), bar[0])]

        code = self.buffer.code
        return code.loop(0, self.length(_FRONTIER_LENGTH), 1, raise_to, [code.constant(-math.inf, "f32")])[0]

    def offer_to_frontier(self, logit: Register, token: Register, time: Register) -> None:
        code = self.buffer.code

        def keep_unless_beaten(at: Register, kept: list[Register]) -> list[Register]:
            entry = self.frontier(at)
            self.set_frontier(kept[0], *entry)
            return [
                kept[0].where(entry[0].compare("ole", logit) & entry[2].compare("oge", time), kept[0] + 1)
            ]

        with code.when(logit.compare("ogt", self.bar(time))):
            (kept,) = code.loop(0, self.length(_FRONTIER_LENGTH), 1, keep_unless_beaten, [code.index(0)])
            self.set_frontier(kept := kept.min(FRONTIER - 1), logit, token, time)
            self[_FRONTIER_LENGTH] = _as_float(kept + 1)


def _as_float(index: Register) -> Register:
    return _as_int(index).cast("sitofp", "f32")


def _as_int(index: Register) -> Register:
    return index.cast("index_cast", "i32")


def _at(kernel: Kernel, tensor: Tensor, *indices: Size) -> Register:
    return kernel.buffer(tensor)[indices]


def _time(kernel: Kernel, seeds: Tensor, row: Register, tokens: Register) -> Register:
    """A number below 2^31 that orders the tokens as `sharding.ir.race.times` does."""
    bits = tokens * _at(kernel, seeds, row, 0).apply("arith.ori", 1) + _at(kernel, seeds, row, 1)
    for shift, factor in MIXING:
        bits = bits.apply("arith.xori", bits >> shift) * (factor - 2**32 * (factor >= 2**31))
    return (bits >> 1).cast("sitofp", "f32")


def _log_of_time(time: Register) -> Register:
    chance = ((time + 0.5) * 2.0**-31).min(1 - 2.0**-24)
    # The winners have small chances, for which 1 - chance would lose the digits that count.
    series = (((chance * 0.25 + 1 / 3) * chance + 0.5) * chance + 1) * chance
    exact = (chance.like(1) - chance).apply("math.log") * -1
    return series.where(chance.compare("olt", 0.03), exact).apply("math.log")


def _larger(first: Register, second: Register) -> Register:
    """One instruction, unlike `max`. It passes over a NaN in `second`."""
    return second.where(second.compare("ogt", first), first)


@dataclass(frozen=True)
class _Share:
    """One row of a rank's logits, by blocks."""

    kernel: Kernel
    logits: Tensor
    row: Register
    most_lanes: int

    @property
    def width(self) -> int:
        return static(self.logits.shape[1])

    @property
    def lanes(self) -> int:
        return self.most_lanes if 1 < self.most_lanes <= self.width else 0

    def bounds(self, block: Register) -> tuple[Register, Register]:
        return block * BLOCK, (block * BLOCK + BLOCK).min(self.width)

    def columns(self, first: Register) -> Register:
        if not self.lanes:
            return _as_int(first)
        return self.kernel.code.constant(range(self.lanes), f"vector<{self.lanes}xi32>") + _as_int(first)

    def read(self, first: Register) -> Register:
        """Where a vector would pass the row's end it is moved back, and what it reads twice is left out."""
        held = self.kernel.buffer(self.logits)
        if not self.lanes or not self.width % self.lanes:
            return held.vector((self.row, first), self.lanes)
        at = first.min(self.width - self.lanes)
        values = Buffer(**vars(held)).vector((self.row, at), self.lanes)  # it is not aligned
        return values.where(self.columns(at).compare("sge", _as_int(first)), -math.inf)

    def fold(
        self, block: Register, starts: list[float], step: Callable[..., list[Register]], kind: str
    ) -> list[Register]:
        """`step(column, running)` over a block's vectors, and then their lanes reduced."""
        code = self.kernel.code
        running = [spread(code.constant(it, "f32"), self.lanes) for it in starts]
        results = code.loop(*self.bounds(block), self.lanes or 1, step, running)
        return [it.reduce(kind) if self.lanes else it for it in results]

    @contextmanager
    def each(self, block: Register) -> Iterator[tuple[Register, Register]]:
        with self.kernel.code.each(*self.bounds(block)) as column:
            yield column, _at(self.kernel, self.logits, self.row, column)


def summarize(kernels: Kernels, logits: Tensor, first: Tensor, temperature: Tensor, seeds: Tensor) -> Tensor:
    """For each block of each row: its maximum, the sum of exp(logit - maximum), and its least time.

    `first` holds the token of the share's first column.
    """
    shape = (logits.shape[0], blocks(logits.shape[1], BLOCK))
    summaries = logits.code.fresh_tensor((*shape, 3), "f32")

    def run(kernel: Kernel, row: Register, block: Register) -> None:
        share, result = _Share(kernel, logits, row, kernels.lanes), kernel.buffer(summaries)
        (maximum,) = share.fold(block, [_LOWEST], lambda at, it: [_larger(it[0], share.read(at))], "maxnumf")

        def add(at: Register, total: list[Register]) -> list[Register]:
            lower = share.read(at) - maximum
            return [total[0] + lower.exp().where(lower.compare("oeq", lower), lower)]

        def hurry(at: Register, least: list[Register]) -> list[Register]:
            # Tokens past the share's end only make this bound less tight.
            time = _time(kernel, seeds, row, share.columns(at) + _at(kernel, first, 0))
            return [time.where(time.compare("olt", least[0]), least[0])]

        result[row, block, _BLOCK_MAXIMUM] = maximum
        (result[row, block, _BLOCK_SUM],) = share.fold(block, [0], add, "add")
        with kernel.code.when(_at(kernel, temperature, row).compare("ogt", 0)):
            (result[row, block, _BLOCK_TIME],) = share.fold(block, [_NEVER], hurry, "minnumf")

    return kernels.for_each(Task("summarize_logits", shape, run, [summaries], cost=BLOCK))[0]


def propose(
    kernels: Kernels,
    logits: Tensor,
    summaries: Tensor,
    first: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    seeds: Tensor,
    targets: Tensor,
    listed: Tensor,
) -> Tensor:
    """This rank's notes on each row."""
    result = logits.code.fresh_tensor((logits.shape[0], NOTES), "f32")

    def run(kernel: Kernel, row: Register) -> None:
        code, share, notes = (
            kernel.code,
            _Share(kernel, logits, row, 0),
            _Notes(kernel.buffer(result), (row,)),
        )
        summary, offset = kernel.buffer(summaries), _at(kernel, first, 0)
        length = _at(kernel, top_k, row).max(_at(kernel, listed, row)).max(1).to_index()
        notes.empty_top(length)
        notes[_FRONTIER_LENGTH] = code.constant(0, "f32")
        with code.each(0, summary.shape[1]) as block:
            maximum = summary[row, block, _BLOCK_MAXIMUM]
            is_among_top = maximum.compare("ogt", notes.top(length - 1)[0])
            with code.when(is_among_top), share.each(block) as (column, logit):
                notes.offer_to_top(length, logit, (_as_int(column) + offset).cast("sitofp", "f32"))
            with code.when(_at(kernel, temperature, row).compare("ogt", 0)):
                bar = notes.bar(summary[row, block, _BLOCK_TIME])
                with (
                    code.when(maximum.compare("ogt", bar)),
                    share.each(block) as (column, logit),
                    code.when(logit.compare("ogt", bar)),
                ):
                    token = _as_int(column) + offset
                    notes.offer_to_frontier(
                        logit, token.cast("sitofp", "f32"), _time(kernel, seeds, row, token)
                    )
        notes[_MAXIMUM] = peak = notes.top(code.index(0))[0].max(_LOWEST)
        notes[_SUM] = code.sum(
            summary.shape[1],
            lambda it: summary[row, it, _BLOCK_SUM] * (summary[row, it, _BLOCK_MAXIMUM] - peak).exp(),
        )
        column = _at(kernel, targets, row) - offset
        is_own = column.compare("ult", share.width)
        notes[_TARGET] = _at(kernel, logits, row, column.where(is_own, 0).to_index()).where(is_own, -math.inf)

    task = Task("propose_tokens", result.shape[:1], run, [result], cost=static(logits.shape[1]))
    return kernels.for_each(task)[0]


def _coldness(kernel: Kernel, temperature: Tensor, row: Register) -> Register:
    own = _at(kernel, temperature, row)
    return own.like(1) / own.max(1e-30)


def merge(kernels: Kernels, gathered: Tensor, temperature: Tensor, top_k: Tensor, min_p: Tensor) -> Tensor:
    """All ranks' notes as one. Its frontier holds the contenders: each wins if all before it are cut off."""
    ranks, result = static(gathered.shape[0]), gathered.code.fresh_tensor(gathered.shape[1:], "f32")

    def run(kernel: Kernel, row: Register) -> None:
        code, notes, held = kernel.code, _Notes(kernel.buffer(result), (row,)), kernel.buffer(gathered)
        length, nothing = _Notes(held, (0, row)).length(_TOP_LENGTH), code.constant(-math.inf, "f32")
        notes.empty_top(length)
        notes[_TARGET] = nothing
        with code.each(0, ranks) as rank:
            notes[_TARGET] = notes[_TARGET].max(held[rank, row, _TARGET])
            with code.each(0, length) as at:
                notes.offer_to_top(length, *_Notes(held, (rank, row)).top(at))
        notes[_MAXIMUM] = peak = notes.top(code.index(0))[0]
        notes[_SUM] = code.sum(ranks, lambda it: held[it, row, _SUM] * (held[it, row, _MAXIMUM] - peak).exp())
        kept, coldness = _at(kernel, top_k, row).to_index(), _coldness(kernel, temperature, row)
        notes[_FLOOR] = floor = notes.top((kept - 1).max(0))[0].where(kept.compare("ne", 0), -math.inf)

        def best_above(bar: Register) -> list[Register]:
            """The winner's score, logit and token. Without any, the logit is `bar`."""

            def of_rank(rank: Register, best: list[Register]) -> list[Register]:
                own = _Notes(held, (rank, row))

                def compare(at: Register, best: list[Register]) -> list[Register]:
                    logit, token, time = own.frontier(at)
                    lower = (logit - peak) * coldness
                    entry = [lower - _log_of_time(time), logit, token]
                    wins = logit.compare("ogt", bar) & logit.compare("oge", floor)
                    wins &= lower.exp().compare("oge", _at(kernel, min_p, row))
                    wins &= entry[0].compare("ogt", best[0])
                    return [new.where(wins, old) for new, old in zip(entry, best, strict=True)]

                return code.loop(0, own.length(_FRONTIER_LENGTH), 1, compare, best)

            return code.loop(0, ranks, 1, of_rank, [nothing, bar, nothing])

        def add_contender(state: list[Register]) -> list[Register]:
            count, bar, _ = state
            _, logit, token = best_above(bar)
            notes.set_frontier(count, logit, token)
            return [(count + 1).where(logit.compare("ogt", bar), count), logit, logit.compare("ogt", bar)]

        start = [code.index(0), nothing, code.constant(1, "i1")]
        count, *_ = code.repeat(lambda it: it[2] & it[0].compare("ult", FRONTIER), add_contender, start)
        notes[_FRONTIER_LENGTH] = _as_float(count)

    return kernels.for_each(Task("merge_candidates", result.shape[:1], run, [result], cost=NOTES))[0]


def _to_weigh(kernel: Kernel, notes: _Notes, top_p: Tensor, row: Register) -> Register:
    """How many contenders top-p may cut off. The last is the likeliest token, which always stays."""
    return (notes.length(_FRONTIER_LENGTH) - 1).max(0).where(_at(kernel, top_p, row).compare("olt", 1), 0)


def weigh(
    kernels: Kernels, logits: Tensor, summaries: Tensor, merged: Tensor, temperature: Tensor, top_p: Tensor
) -> Tensor:
    """For each part of this rank's share of each row, the probability that top-k allows, and then
    that above each contender.
    """
    shape, count = (logits.shape[0], PARTS), static(summaries.shape[1])
    result, each = logits.code.fresh_tensor((*shape, WEIGHTS), "f32"), static(blocks(count, PARTS))

    def run(kernel: Kernel, row: Register, part: Register) -> None:
        code, notes, weights = kernel.code, _Notes(kernel.buffer(merged), (row,)), kernel.buffer(result)
        share, summary = _Share(kernel, logits, row, kernels.lanes), kernel.buffer(summaries)
        peak, coldness, zero = notes[_MAXIMUM], _coldness(kernel, temperature, row), code.constant(0, "f32")
        last = _to_weigh(kernel, notes, top_p, row)
        with code.each(0, (last + 1).where(last.compare("ne", 0), 0), _AT_ONCE) as first:
            numbers = [(first + it).min(last) for it in range(_AT_ONCE)]
            bars = [notes.frontier((it - 1).max(0))[0] for it in numbers]
            bars[0] = bars[0].where(first.compare("ne", 0), -math.inf)
            least = bars[0].max(notes[_FLOOR]).max(peak + coldness.like(_NEGLIGIBLE) / coldness)

            def add(at: Register, sums: list[Register]) -> list[Register]:
                values = share.read(at)
                own = ((values - peak) * coldness).exp().where(values.compare("oge", least), 0)
                return [
                    it + own.where(values.compare("ogt", bar), 0) for it, bar in zip(sums, bars, strict=True)
                ]

            def add_block(block: Register, sums: list[Register]) -> list[Register]:
                begin, end = share.bounds(block)
                counts = summary[row, block, _BLOCK_MAXIMUM].compare("oge", least)
                return code.loop(begin, end.where(counts, begin), share.lanes or 1, add, sums)

            nothing = [spread(zero, share.lanes)] * _AT_ONCE
            sums = code.loop(part * each, (part * each + each).min(count), 1, add_block, nothing)
            for number, total in zip(numbers, sums, strict=True):
                weights[row, part, number] = total.reduce("add") if share.lanes else total

    return kernels.for_each(Task("weigh_contenders", shape, run, [result], cost=each * BLOCK))[0]


def finish(kernels: Kernels, merged: Tensor, weights: Tensor, top_p: Tensor, targets: Tensor) -> list[Tensor]:
    """The next tokens, their log-probabilities, and the likeliest tokens with theirs."""
    rows, ranks = merged.shape[:1], static(weights.shape[0])
    shapes = ((rows, "i32"), (rows, "f32"), ((*rows, MOST_LISTED), "i32"), ((*rows, MOST_LISTED), "f32"))
    results = [merged.code.fresh_tensor(*it) for it in shapes]

    def run(kernel: Kernel, row: Register) -> None:
        code, notes, held = kernel.code, _Notes(kernel.buffer(merged), (row,)), kernel.buffer(weights)
        tokens, logprobs, top_tokens, top_logprobs = map(kernel.buffer, results)
        last = _to_weigh(kernel, notes, top_p, row)

        def weight(number: Size) -> Register:
            return code.sum(ranks * PARTS, lambda it: held[it // PARTS, row, it % PARTS, number])

        def count_if_cut(number: Register, cut: list[Register]) -> list[Register]:
            # The weights above the contenders fall, so those that are cut off are the first ones.
            return [(cut[0] + 1).where(weight(number + 1).compare("oge", nucleus), cut[0])]

        nucleus = weight(0) * _at(kernel, top_p, row)
        (winner,) = code.loop(0, last, 1, count_if_cut, [code.index(0)])
        is_drawn, target = notes[_FRONTIER_LENGTH].compare("ogt", 0), _at(kernel, targets, row)
        pairs = zip(notes.frontier(winner), notes.top(code.index(0)), strict=False)
        logit, token = (drawn.where(is_drawn, likeliest) for drawn, likeliest in pairs)
        is_chosen, peak, log_sum = target.compare("slt", 0), notes[_MAXIMUM], notes[_SUM].apply("math.log")
        is_finite = notes[_SUM].compare("ogt", 0) & peak.apply("math.absf").compare("olt", math.inf)
        tokens[row,] = token.cast("fptosi", "i32").where(is_chosen, target).where(is_finite, NON_FINITE)
        logprobs[row,] = logit.where(is_chosen, notes[_TARGET]) - peak - log_sum
        with code.each(0, MOST_LISTED) as at:
            is_listed = at.compare("ult", notes.length(_TOP_LENGTH))
            logit, token = notes.top(at)
            top_tokens[row, at] = token.where(is_listed, 0).cast("fptosi", "i32")
            top_logprobs[row, at] = (logit - peak - log_sum).where(is_listed, -math.inf)

    return kernels.for_each(Task("choose_tokens", rows, run, results, cost=NOTES))
