"""Attention over the paged cache on a CPU: one head of one row, for a tile of its tokens."""

import math
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.paged import KEYS, Paged
from sharding.compiler.kernels.cpu.query_tiles import Keys, Located, QueryTile
from sharding.compiler.kernels.cpu.short_attention import (
    FEW_TOKENS,
    MAXIMUM,
    MOST_PARTS,
    TOTAL,
    pages_per_part,
)
from sharding.compiler.kernels.cpu.vectors import counting_from
from sharding.compiler.mlir import Register, Size, static
from sharding.ir.paging import PAGE_SIZE


@dataclass(frozen=True)
class Attention:
    paged: Paged
    head: Register
    tile: QueryTile
    parts: Buffer  # what `ShortAttention` has made of the rows with few tokens
    result: Buffer

    def attend(self, first: Register) -> None:
        paged, code = self.paged, self.paged.kernel.code
        end = (first + self.tile.size).min(paged.row.length)
        last = end.min(paged.row.count).max(first)
        with code.when(paged.row.count.compare("ule", FEW_TOKENS)), code.each(first, last) as token:
            self._merge(token)
        with code.when(paged.row.count.compare("ugt", FEW_TOKENS) & first.compare("ult", last)):
            self._many_queries(first, last)
        with code.each(last, end) as token, code.each(0, self.result.shape[3]) as dim:
            self.result[paged.at(token, self.head, dim)] = code.constant(0, "f32")

    def _merge(self, token: Register) -> None:
        paged, parts, width = self.paged, self.parts, self.paged.how.value_width
        code, (oldest, end) = paged.kernel.code, paged.pages(token, token + 1)
        each = pages_per_part(oldest, end, code.index(parts.shape[3]))
        count, place = (end - oldest + each - 1) // each, (paged.row.number, token, self.head)
        least, nothing = paged.how.before_any_key(paged.kernel, self.head)
        (maximum,) = code.loop(
            0, count, 1, lambda part, it: [it[0].max(parts[*place, part, width + MAXIMUM])], [least]
        )
        weights = paged.kernel.scratch([MOST_PARTS], "f32")

        def weigh(part: Register, total: list[Register]) -> list[Register]:
            weights[part,] = weight = (parts[*place, part, width + MAXIMUM] - maximum).exp()
            return [parts[*place, part, width + TOTAL].times_plus(weight, total[0])]

        (total,) = code.loop(0, count, 1, weigh, [nothing * (least - maximum).exp()])
        if paged.how.held.is_split:
            total = total.max(1)  # where it saw no key
            self.result[paged.at(token, self.head, width)] = maximum + total.apply("math.log")
        lanes = math.gcd(paged.unit.lanes, width)
        with code.each(0, width, lanes) as dim:
            (mixed,) = code.loop(
                0,
                count,
                1,
                lambda part, it: [parts.vector((*place, part, dim), lanes).times_plus(weights[part,], it[0])],
                [code.constant(0, f"vector<{lanes}xf32>")],
            )
            self.result[paged.at(token, self.head, dim)] = mixed / total

    def _many_queries(self, first: Register, last: Register) -> None:
        paged, tile, how = self.paged, self.tile, self.paged.how
        code, (oldest, end) = paged.kernel.code, paged.pages(first, last)
        tile.load(lambda lane, dim: (paged.queries, paged.at((first + lane).min(last - 1), self.head, dim)))
        positions = lasts = counting_from(paged.row.start + first, tile.size)
        if how.last_seen:
            each = (paged.last((first + lane).min(last - 1)) for lane in range(tile.size))
            lasts = code.vector([it.cast("index_cast", "i32") for it in each])

        def add_turn(turn: Register, running: list[Register]) -> list[Register]:
            def held(plane: int, slot: Register, dim: Size) -> Located:
                page, within = paged.places((turn + slot // PAGE_SIZE).min(end - 1))(slot % PAGE_SIZE)
                return paged.cache, (page, plane, paged.kv_head, within, dim)

            def score(slot: Register, products: Register) -> Register:
                key, query = turn * PAGE_SIZE + slot, paged.row.start + first
                biases = how.biases(
                    paged.kernel, self.head, query, key.min(end * PAGE_SIZE - 1), queries=tile.size
                )
                position = how.held.position(paged.kernel, key).cast("index_cast", "i32")
                return how.score(products, positions, position, lasts, biases)

            keys = Keys(
                lambda slot, dim: held(KEYS, slot, dim),
                lambda slot, dim: held(static(paged.cache.shape[1]) - 1, slot, dim + how.value_start),
                paged.filled(turn, last - 1, tile.slots),
                score,
            )
            return tile.add_keys(keys, running)

        nothing = [tile.zero + it for it in how.before_any_key(paged.kernel, self.head)]
        with tile.set_up():
            maximum, total = code.loop(oldest, end, tile.slots // PAGE_SIZE, add_turn, nothing)
        if how.held.is_split:
            total, logarithms = total.max(1), paged.kernel.scratch([tile.size], "f32")
            logarithms[0,] = maximum + total.apply("math.log")
            with code.each(first, last) as token:
                self.result[paged.at(token, self.head, how.value_width)] = logarithms[token - first,]
        tile.store(
            total, last - first, lambda lane, dim: (self.result, paged.at(first + lane, self.head, dim))
        )
