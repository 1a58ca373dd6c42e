"""What the sampling kernels read and write: a row's settings, its share of the logits, and its notes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import spread
from sharding.compiler.mlir import Code, Register, Size, Tensor, static
from sharding.ir.batch import MOST_CANDIDATES
from sharding.ir.race import FRONTIER, MIXING

BLOCK = 64  # logits, which most passes skip by their summary
BLOCK_MAXIMUM, BLOCK_SUM, BLOCK_TIME = range(3)  # a summary
LOWEST, NEVER = -3e38, 2.0**32

# A row's notes are all float32. After these numbers come two lists of pairs: a logit, and its token.
MAXIMUM, SUM, TARGET, FLOOR, TOP_LENGTH, FRONTIER_LENGTH, TOP = range(7)
FRONTIER_AT = TOP + 2 * MOST_CANDIDATES


@dataclass(frozen=True)
class Given:
    """A rank's share of the logits, the token of its first column, and the `Choices`."""

    logits: Tensor
    first: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    top_k: Tensor
    seeds: Tensor
    targets: Tensor
    listed: Tensor


def as_int(number: Register) -> Register:
    return number.cast("fptosi" if number.is_float else "index_cast", "i32")


def as_float(number: Register) -> Register:
    return as_int(number).cast("sitofp", "f32")


@dataclass(frozen=True)
class Notes:
    """One row's candidates, of one rank or of all."""

    buffer: Buffer
    row: tuple[Size, ...]

    def __getitem__(self, at: Size) -> Register:
        return self.buffer[*self.row, at]

    def __setitem__(self, at: Size, value: Register) -> None:
        self.buffer[*self.row, at] = value

    def length(self, at: Size) -> Register:
        return as_int(self[at]).to_index()

    def pair(self, start: int, at: Size) -> tuple[Register, Register]:
        return self[at * 2 + start], self[at * 2 + (start + 1)]

    def set_pair(self, start: int, at: Register, logit: Register, token: Register) -> None:
        self[at * 2 + start], self[at * 2 + (start + 1)] = logit, token

    def fill_frontier(self, start: int, best_above: Callable[[Register], Sequence[Register]]) -> Register:
        """The winner of all, then the winner among larger logits, and so on. It gives their number.

        `best_above` takes a logit, and gives a pair. Where there is none, it gives that logit back.
        """
        code = self.buffer.code

        def add(state: list[Register]) -> list[Register]:
            count, bar, _ = state
            logit, token = best_above(bar)
            self.set_pair(start, count, logit, token)
            is_found = logit.compare("ogt", bar)
            return [(count + 1).where(is_found, count), logit, is_found]

        before = [code.index(0), code.constant(-math.inf, "f32"), code.constant(1, "i1")]
        return code.repeat(lambda it: it[2] & it[0].compare("ult", FRONTIER), add, before)[0]


def best_of(
    code: Code,
    start: Size,
    stop: Size,
    entry: Callable[[Register], Sequence[Register]],
    best: Sequence[Register],
) -> list[Register]:
    """The first entry whose leading number is the largest, if that is larger than `best`'s."""

    def compare(at: Register, best: list[Register]) -> list[Register]:
        own = entry(at)
        wins = own[0].compare("ogt", best[0])
        return [new.where(wins, old) for new, old in zip(own, best, strict=True)]

    return code.loop(start, stop, 1, compare, best)


@dataclass(frozen=True)
class Row:
    """One output's settings, and its logits by blocks."""

    kernel: Kernel
    given: Given
    number: Register
    most_lanes: int = 0

    def setting(self, tensor: Tensor) -> Register:
        return self.kernel.buffer(tensor)[self.number,]

    def constant(self, value: float) -> Register:
        return self.kernel.code.constant(value, "f32")

    @property
    def samples(self) -> Register:
        return self.setting(self.given.temperature).compare("ogt", 0)

    @property
    def coldness(self) -> Register:
        return self.constant(1) / self.setting(self.given.temperature).max(1e-30)

    def to_weigh(self, merged: Notes) -> Register:
        """How many contenders top-p may cut off. The last is the likeliest token, which always stays."""
        cuts = self.setting(self.given.top_p).compare("olt", 1)
        return (merged.length(FRONTIER_LENGTH) - 1).max(0).where(cuts, 0)

    def time(self, tokens: Register) -> Register:
        """A number below 2^31 that orders the tokens as `sharding.ir.race.times` does."""
        factor, addend = (self.kernel.buffer(self.given.seeds)[self.number, it] for it in range(2))
        bits = tokens * factor.apply("arith.ori", 1) + addend
        for shift, multiplier in MIXING:
            bits = bits.apply("arith.xori", bits >> shift) * (multiplier - 2**32 * (multiplier >= 2**31))
        return (bits >> 1).cast("sitofp", "f32")

    @property
    def width(self) -> int:
        return static(self.given.logits.shape[1])

    @property
    def lanes(self) -> int:
        return self.most_lanes if 1 < self.most_lanes <= self.width else 0

    def bounds(self, block: Register) -> tuple[Register, Register]:
        return block * BLOCK, (block * BLOCK + BLOCK).min(self.width)

    def logit(self, column: Register) -> Register:
        return self.kernel.buffer(self.given.logits)[self.number, column]

    def token(self, column: Register) -> Register:
        return as_int(column) + self.kernel.buffer(self.given.first)[0,]

    def _start(self, column: Register) -> Register:
        """Where a vector would pass the row's end, it is moved back."""
        return column.min(self.width - self.lanes) if self.width % self.lanes else column

    def _counting_from(self, first: Register) -> Register:
        return self.kernel.code.constant(range(self.lanes), f"vector<{self.lanes}xi32>") + first

    def tokens(self, column: Register) -> Register:
        """Those of the lanes of `logits`."""
        return self._counting_from(self.token(self._start(column))) if self.lanes else self.token(column)

    def logits(self, column: Register) -> Register:
        """A vector from this column on. Any lane that an earlier vector had is minus infinity."""
        held = self.kernel.buffer(self.given.logits)
        if not self.lanes or not self.width % self.lanes:
            return held.vector((self.number, column), self.lanes)
        values = Buffer(**vars(held)).vector((self.number, self._start(column)), self.lanes)  # not aligned
        is_new = self._counting_from(as_int(self._start(column))).compare("sge", as_int(column))
        return values.where(is_new, -math.inf)

    def fold(
        self,
        bounds: Sequence[Register],
        start: float,
        step: Callable[[Register, Register], Register],
        kind: str,
    ) -> Register:
        """`step(column, running)` over the vectors within the bounds, and then their lanes reduced."""
        running = [spread(self.constant(start), self.lanes)]
        (result,) = self.kernel.code.loop(
            bounds[0], bounds[1], self.lanes or 1, lambda at, it: [step(at, it[0])], running
        )
        return result.reduce(kind) if self.lanes else result


def larger(first: Register, second: Register) -> Register:
    """One instruction, unlike `max`. It passes over a NaN in `second`."""
    return second.where(second.compare("ogt", first), first)


def smaller(first: Register, second: Register) -> Register:
    return second.where(second.compare("olt", first), first)
