"""Attention of rows with few tokens on a CPU, as in decoding. The lanes run along a head's dimension.

A workgroup takes some of a row's pages for the query heads that share them, so the cache is read once and
even one row gives many cores work. `attention.py` merges the parts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.paged import KEYS, Paged, Places
from sharding.compiler.kernels.cpu.vectors import CACHE_LINE, add_products, counting_from, sum_each
from sharding.compiler.kernels.interface import LOWEST
from sharding.compiler.mlir import Register, static
from sharding.ir.paging import PAGE_SIZE

FEW_TOKENS = 8  # up to this many, filling the lanes with a head's queries would waste more than it saves
MAXIMUM, TOTAL = range(2)  # of a part's softmax, after its values
MOST_PARTS = 64
_LEAST_PAGES = 8  # of a part
_MOST_ELEMENTS = 7168  # of a workgroup's queries, and again of their results, which lie on the stack
_MOST_AT_ONCE = 4  # heads


def heads_per_workgroup(sharing: int, width: int) -> int:
    most = max(1, _MOST_ELEMENTS // width // _MOST_AT_ONCE * _MOST_AT_ONCE)
    return math.ceil(sharing / math.ceil(sharing / most))


def pages_per_part(oldest: Register, end: Register, parts: Register) -> Register:
    return ((end - oldest + parts - 1) // parts).max(_LEAST_PAGES)


@dataclass(frozen=True)
class ShortAttention:
    paged: Paged
    parts: Buffer  # [rows, tokens, heads, parts, value width + 2]
    most_heads: int

    @cached_property
    def _at_once(self) -> int:
        return math.ceil(self.most_heads / math.ceil(self.most_heads / _MOST_AT_ONCE))

    @cached_property
    def _lanes(self) -> int:
        return math.gcd(self.paged.unit.lanes, self.paged.head_dim, self.paged.how.value_width)

    def _scratch(self, width: int) -> Buffer:
        return self.paged.kernel.scratch([-(-self.most_heads // self._at_once) * self._at_once, width], "f32")

    @cached_property
    def _asked(self) -> Buffer:
        return self._scratch(self.paged.head_dim)

    @cached_property
    def _mixed(self) -> Buffer:
        return self._scratch(self.paged.how.value_width)

    @cached_property
    def _running(self) -> Buffer:
        return self._scratch(2)

    @cached_property
    def _scores(self) -> Buffer:
        return self.paged.kernel.scratch([self._at_once, PAGE_SIZE], "f32")

    def attend(
        self, token: Register, head_of: Callable[[Register], Register], heads: Register, part: Register
    ) -> None:
        """For so many heads."""
        paged, lanes, width = self.paged, self._lanes, self.paged.how.value_width
        code, (oldest, end) = paged.kernel.code, paged.pages(token, token + 1)
        each = pages_per_part(oldest, end, code.index(self.parts.shape[3]))
        start = oldest + part * each
        with code.when(start.compare("ult", end)):
            with code.each(0, self._asked.shape[0]) as own:
                with code.each(0, paged.head_dim, lanes) as dim:
                    at = paged.at(token, head_of(own.min(heads - 1)), dim)
                    self._asked[own, dim] = paged.queries.vector(at, lanes)
                with code.each(0, width, lanes) as dim:
                    self._mixed[own, dim] = code.constant(0, f"vector<{lanes}xf32>")
                self._running[own, MAXIMUM], self._running[own, TOTAL] = (
                    code.constant(it, "f32") for it in (LOWEST, 0)
                )
            with code.each(start, (start + each).min(end)) as turn, code.each(0, heads, self._at_once) as own:
                # A head's pages lie apart, so the CPU cannot guess the next.
                following = None if paged.how.held.is_split else paged.page((turn + 1).min(end - 1))
                self._multiply_keys(places := paged.places(turn), following, own)
                with code.each(own, own + self._at_once) as one:
                    self._weigh(token, turn, head_of(one.min(heads - 1)), one, one - own)
                self._add_values(places, following, own, paged.filled(turn, token))
            with code.each(0, heads) as own:
                place = (paged.row.number, token, head_of(own), part)
                with code.each(0, width, lanes) as dim:
                    self.parts[*place, dim] = self._mixed.vector((own, dim), lanes)
                self.parts[*place, width] = self._running.vector((own, 0), 2)

    @property
    def _sums_per_head(self) -> int:
        """What the registers hold, beside an operand of each head and one that the heads share."""
        return min(8, (self.paged.unit.registers - 1) // self._at_once - 1)

    def _multiply_keys(self, places: Places, following: Register | None, own: Register) -> None:
        paged, lanes, heads = self.paged, self._lanes, range(self._at_once)
        code, cache, keys = paged.kernel.code, paged.cache, 1 << self._sums_per_head.bit_length() - 1
        with code.each(0, PAGE_SIZE, keys) as slot:
            found = [places(slot + at) for at in range(keys)]

            def add_dims(dim: Register, sums: list[Register]) -> list[Register]:
                if following:
                    for at in range(0, keys * lanes, CACHE_LINE * 8 // cache.stored_bits):
                        cache.prefetch((following, KEYS, paged.kv_head, slot, dim * keys + at))
                held = (cache.vector((page, KEYS, paged.kv_head, at, dim), lanes) for page, at in found)
                return add_products(held, [self._asked.vector((own + it, dim), lanes) for it in heads], sums)

            zero = code.constant(0, f"vector<{lanes}xf32>")
            sums = code.loop(0, paged.head_dim, lanes, add_dims, [zero] * (keys * len(heads)))
            by_head = sum_each([total for it in heads for total in sums[it :: len(heads)]])
            for it in heads:
                self._scores[it, slot] = by_head.shuffle(by_head, range(it * keys, (it + 1) * keys))

    @cached_property
    def _rescales(self) -> Buffer:
        return self.paged.kernel.scratch([self._at_once], "f32")

    def _weigh(self, token: Register, turn: Register, head: Register, own: Register, place: Register) -> None:
        """Turns one head's products with a page into probabilities."""
        paged, running = self.paged, self._running
        position, key = paged.row.start + token, turn * PAGE_SIZE
        scores = paged.how.score(
            self._scores.vector((place, 0), PAGE_SIZE),
            position.cast("index_cast", "i32"),
            paged.how.held.position(paged.kernel, counting_from(key, PAGE_SIZE)),
            paged.last(token).cast("index_cast", "i32"),
            paged.how.biases(paged.kernel, head, position, key, keys=PAGE_SIZE),
        )
        maximum = (before := running[own, MAXIMUM]).max(scores.reduce("maxnumf"))
        self._scores[place, 0] = probabilities = (scores - maximum).exp()
        self._rescales[place,] = rescale = (before - maximum).exp()
        running[own, MAXIMUM] = maximum
        running[own, TOTAL] = running[own, TOTAL] * rescale + probabilities.reduce("add")

    def _add_values(
        self, places: Places, following: Register | None, own: Register, filled: Register
    ) -> None:
        paged, lanes, heads = self.paged, self._lanes, range(self._at_once)
        code, cache, vectors = paged.kernel.code, paged.cache, paged.how.value_width // lanes
        span = max(it for it in range(1, self._sums_per_head + 1) if vectors % it == 0) * lanes
        plane = static(cache.shape[1]) - 1
        with code.each(0, paged.how.value_width, span) as begin:
            dims, start = [begin + step for step in range(0, span, lanes)], paged.how.value_start

            def add_slot(slot: Register, sums: list[Register]) -> list[Register]:
                if following:
                    for at in range(0, span, CACHE_LINE * 8 // cache.stored_bits):
                        cache.prefetch((following, plane, paged.kv_head, slot, begin + (start + at)))
                page, within = places(slot)
                held = (
                    cache.vector((page, plane, paged.kv_head, within, dim + start), lanes) for dim in dims
                )
                return add_products(held, [self._scores[it, slot].broadcast(lanes) for it in heads], sums)

            targets = [(own + it, dim) for dim in dims for it in heads]
            rescaled = [self._mixed.vector(at, lanes) * self._rescales[at[0] - own,] for at in targets]
            for at, total in zip(targets, code.loop(0, filled, 1, add_slot, rescaled), strict=True):
                self._mixed[at] = total
