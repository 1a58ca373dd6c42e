"""A tile of queries with a running softmax, on the vector units or on AMX.

The scores' lanes run along the queries, and are never summed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu import amx
from sharding.compiler.kernels.cpu.vectors import VectorUnit, add_products, transposed
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.mlir import Register, Size
from sharding.ir.paging import PAGE_SIZE

# What the queries and their results may take of the stack's 64 KiB.
_MOST_BYTES, _MOST_BYTES_WITH_LONG_TURNS = 51200, 36864
_WIDEST_STRIP = 128  # dimensions of keys or values that are widened at a time
_PAIRS = 2 * amx.SIDE  # the numbers in a row of a tile register

Located = tuple[Buffer, tuple[Size, ...]]
Locate = Callable[[Register, Size], Located]  # from a query's lane or a key's slot, and a dimension


@dataclass(frozen=True)
class Keys:
    """Those of one turn, of which the first `filled` have values."""

    key: Locate
    value: Locate
    filled: Register
    score: Callable[[Register, Register], Register]  # from a slot and the queries' products with it


class QueryTile(ABC):
    def __init__(self, kernel: Kernel, unit: VectorUnit, size: int, head_dim: int, width: int) -> None:
        self._kernel, self._code, self.size, self._head_dim, self._width = (
            kernel,
            kernel.code,
            size,
            head_dim,
            width,
        )
        self._lanes, self._unit = math.gcd(unit.lanes, head_dim, width), unit
        self._scores = kernel.scratch([self.slots, size], "f32")
        self.zero = kernel.code.constant(0, f"vector<{size}xf32>")

    @property
    def slots(self) -> int:
        """The keys of a turn."""
        return PAGE_SIZE

    def set_up(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def load(self, query: Locate) -> None: ...

    @abstractmethod
    def add_keys(self, keys: Keys, running: list[Register]) -> list[Register]:
        """`running` is the softmax's maximum and its sum."""

    @abstractmethod
    def store(self, total: Register, count: Register, result: Locate) -> None:
        """The results of the first `count` queries."""

    def _rate(self, keys: Keys, slots: Size, maximum: Register) -> Register:
        """Turns products into scores, and gives the new maximum."""

        def rate(slot: Register, so_far: list[Register]) -> list[Register]:
            self._scores[slot, 0] = own = keys.score(slot, self._scores.vector((slot, 0), self.size))
            return [own.where(own.compare("ogt", so_far[0]), so_far[0])]

        return self._code.loop(0, slots, 1, rate, [maximum])[0]

    def _probabilities(self, slot: Register, maximum: Register) -> Register:
        return (self._scores.vector((slot, 0), self.size) - maximum).exp()


class VectorQueries(QueryTile):
    @staticmethod
    def size_for(unit: VectorUnit, head_dim: int, width: int, element: str = "f32") -> int:
        size = 2 * unit.lanes
        while size > 1 and size * (head_dim * (4 if element == "f32" else 2) + width * 4) > _MOST_BYTES:
            size //= 2
        return size

    def load(self, query: Locate) -> None:
        """Wide queries stay in their own narrow type."""
        code, has_room = self._code, self.size * (self._head_dim + self._width) * 4 <= _MOST_BYTES
        own = "f32" if has_room else query(code.index(0), 0)[0].element
        self._asked = self._kernel.scratch([self._head_dim, self.size], own)
        self._mixed = self._kernel.scratch([self._width, self.size], "f32")
        self._strip = self._kernel.scratch(
            [self.slots, min(_WIDEST_STRIP, max(self._head_dim, self._width))], "f32"
        )
        with code.each(0, self.size) as lane, code.each(0, self._head_dim, self._lanes) as dim:
            source, at = query(lane, dim)
            for step, element in enumerate(source.vector(at, self._lanes).elements()):
                self._asked[dim + step, lane] = element
        with code.each(0, self._width) as dim:
            self._mixed[dim, 0] = self.zero

    @contextmanager
    def _strips(self, locate: Locate, dims: int) -> Iterator[tuple[Register, int]]:
        """One loop, in which a strip of this first dimension and width lies widened in `_strip`.

        A float32 is spread over the lanes as it is loaded, where a narrower one takes three steps.
        """
        code, lanes = self._code, self._lanes
        width = max(it for it in range(lanes, _WIDEST_STRIP + 1, lanes) if dims % it == 0)
        with code.each(0, dims, width) as left:
            with code.each(0, self.slots) as slot, code.each(0, width, lanes) as dim:
                source, at = locate(slot, left + dim)
                self._strip[slot, dim] = source.vector(at, lanes)
            yield left, width

    def add_keys(self, keys: Keys, running: list[Register]) -> list[Register]:
        code, size, scores, mixed = self._code, self.size, self._scores, self._mixed
        at_once = min(self.slots, self._unit.registers // (4 if size > self._unit.lanes else 2))
        with code.each(0, self.slots) as slot:
            scores[slot, 0] = self.zero
        with (
            self._strips(keys.key, self._head_dim) as (left, width),
            code.each(0, self.slots, at_once) as begin,
        ):
            slots = [begin + step for step in range(at_once)]

            def add_dim(dim: Register, sums: list[Register]) -> list[Register]:
                factors = (self._strip[slot, dim] for slot in slots)
                return add_products(factors, [self._asked.vector((left + dim, 0), size)], sums)

            so_far = [scores.vector((slot, 0), size) for slot in slots]
            for slot, total in zip(slots, code.loop(0, width, 1, add_dim, so_far), strict=True):
                scores[slot, 0] = total
        maximum = self._rate(keys, self.slots, running[0])
        rescale = (running[0] - maximum).exp()

        def exponentiate(slot: Register, total: list[Register]) -> list[Register]:
            scores[slot, 0] = probabilities = self._probabilities(slot, maximum)
            return [total[0] + probabilities]

        (total,) = code.loop(0, self.slots, 1, exponentiate, [running[1] * rescale])
        with (
            self._strips(keys.value, self._width) as (left, width),
            code.each(0, width, depth := math.gcd(at_once, width)) as begin,
        ):
            dims = [begin + step for step in range(depth)]

            def add_slot(slot: Register, sums: list[Register]) -> list[Register]:
                factors = (self._strip[slot, dim] for dim in dims)
                return add_products(factors, [scores.vector((slot, 0), size)], sums)

            rescaled = [mixed.vector((left + dim, 0), size) * rescale for dim in dims]
            for dim, mix in zip(dims, code.loop(0, keys.filled, 1, add_slot, rescaled), strict=True):
                mixed[left + dim, 0] = mix
        return [maximum, total]

    def store(self, total: Register, count: Register, result: Locate) -> None:
        code, mixed, factor = self._code, self._mixed, total.like(1) / total
        with code.each(0, self._width) as dim:
            mixed[dim, 0] = mixed.vector((dim, 0), self.size) * factor
        with code.each(0, count) as lane, code.each(0, self._width, self._lanes) as dim:
            target, at = result(lane, dim)
            target[at] = code.vector([mixed[dim + step, lane] for step in range(self._lanes)])


class AmxQueries(QueryTile):
    """Keys are left operands as they are stored, so each sixteen slots must be neighbouring rows.

    The probabilities are rounded to bfloat16, as a card's are.
    """

    @property
    def slots(self) -> int:
        has_room = self.size * (self._head_dim * 2 + self._width * 4) <= _MOST_BYTES_WITH_LONG_TURNS
        return _PAIRS * (1 + has_room)

    @staticmethod
    def size_for(unit: VectorUnit, head_dim: int, width: int) -> int:
        """0 if it cannot take such heads."""
        fitting = (it for it in (2 * amx.SIDE, amx.SIDE) if it * (head_dim * 2 + width * 4) <= _MOST_BYTES)
        return next(fitting, 0) if unit.has_amx and head_dim % _PAIRS == width % _PAIRS == 0 else 0

    def set_up(self) -> AbstractContextManager[None]:
        return amx.configured(self._kernel)

    def load(self, query: Locate) -> None:
        code = self._code
        self._asked = self._kernel.scratch([self._head_dim // 2, self.size], "i32")
        self._mixed = self._kernel.scratch([self.size, self._width], "f32")
        with code.each(0, self.size, amx.SIDE) as lane, code.each(0, self._head_dim // 2, amx.SIDE) as pair:
            rows = [Buffer.words(*query(lane + it, pair * 2), amx.SIDE) for it in range(amx.SIDE)]
            for at, column in enumerate(transposed(rows)):
                self._asked[pair + at, lane] = column
        with code.each(0, self.size) as lane, code.each(0, self._width, amx.SIDE) as dim:
            self._mixed[lane, dim] = code.constant(0, f"vector<{amx.SIDE}xf32>")

    def _multiply(
        self,
        lefts: int,
        rights: int,
        depth: Size,
        operands: Callable[[Register], list[Located]],
        into: Located,
    ) -> None:
        """Up to two by two tiles. `operands` takes a step of the depth, and gives the left ones first."""
        code, (sums, (row, column)) = self._code, into
        pairs = [(left, right) for left in range(lefts) for right in range(rights)]
        for number, _ in enumerate(pairs):
            amx.zero(code, number)
        with code.each(0, depth) as step:
            for number, operand in enumerate(operands(step)):
                amx.load(4 + number, *operand)
            for number, (left, right) in enumerate(pairs):
                amx.add_product(code, number, 4 + left, 4 + lefts + right)
        for number, (left, right) in enumerate(pairs):
            amx.store(number, sums, (row + left * amx.SIDE, column + right * amx.SIDE))

    def add_keys(self, keys: Keys, running: list[Register]) -> list[Register]:
        code, lanes = self._code, range(0, self.size, amx.SIDE)
        slots = code.index(blocks(keys.filled, _PAIRS)) * _PAIRS
        with code.each(0, slots, _PAIRS) as slot:

            def operands(step: Register) -> list[Located]:
                held = [keys.key(slot + it, step * _PAIRS) for it in (0, amx.SIDE)]
                return [*held, *((self._asked, (step * amx.SIDE, it)) for it in lanes)]

            self._multiply(2, len(lanes), self._head_dim // _PAIRS, operands, (self._scores, (slot, 0)))
        maximum = self._rate(keys, slots, running[0])
        rescales, paired = (
            self._kernel.scratch(*it) for it in (([self.size], "f32"), ([self.slots // 2, self.size], "i32"))
        )
        rescales[0,] = rescale = (running[0] - maximum).exp()

        def exponentiate(pair: Register, total: list[Register]) -> list[Register]:
            both = [self._probabilities(pair * 2 + it, maximum) for it in range(2)]
            low, high = (it.cast("bitcast", "i32") + 2**15 for it in both)
            paired[pair, 0] = (low >> 16) + (high & -(2**16))
            return [total[0] + both[0] + both[1]]

        (total,) = code.loop(0, slots // 2, 1, exponentiate, [running[1] * rescale])
        by_query = self._kernel.scratch([self.size, self.slots // 2], "i32")
        with code.each(0, slots // 2, amx.SIDE) as pair, code.each(0, self.size, amx.SIDE) as lane:
            square = [paired.vector((pair + it, lane), amx.SIDE) for it in range(amx.SIDE)]
            for at, column in enumerate(transposed(square)):
                by_query[lane + at, pair] = column
        self._add_values(keys, slots, by_query, rescales)
        return [maximum, total]

    def _add_values(self, keys: Keys, slots: Register, probabilities: Buffer, rescales: Buffer) -> None:
        code, lanes = self._code, range(0, self.size, amx.SIDE)
        values = self._kernel.scratch([self.slots // 2, _PAIRS], "i32")
        products = self._kernel.scratch([self.size, _PAIRS], "f32")
        with code.each(0, self._width, _PAIRS) as dim:
            with code.each(0, slots // 2) as pair:
                even, odd = (
                    Buffer.words(*keys.value(slot, dim), amx.SIDE)
                    .where(slot.compare("ult", keys.filled), 0)
                    .viewed("i16")
                    for slot in (pair * 2, pair * 2 + 1)
                )
                order = [at + side * _PAIRS for at in range(_PAIRS) for side in range(2)]
                values[pair, 0] = even.shuffle(odd, order).viewed("i32")

            def operands(step: Register) -> list[Located]:
                left: list[Located] = [(probabilities, (it, step * amx.SIDE)) for it in lanes]
                return [*left, *((values, (step * amx.SIDE, it)) for it in (0, amx.SIDE))]

            self._multiply(len(lanes), 2, slots // _PAIRS, operands, (products, (0, 0)))
            with code.each(0, self.size) as lane:
                self._mixed[lane, dim] = self._mixed.vector((lane, dim), _PAIRS).times_plus(
                    rescales[lane,], products.vector((lane, 0), _PAIRS)
                )

    def store(self, total: Register, count: Register, result: Locate) -> None:
        code, factors = self._code, self._kernel.scratch([self.size], "f32")
        factors[0,] = total.like(1) / total
        with code.each(0, count) as lane, code.each(0, self._width, amx.SIDE) as dim:
            target, at = result(lane, dim)
            target[at] = self._mixed.vector((lane, dim), amx.SIDE) * factors[lane,]


def query_tile(
    kernel: Kernel, unit: VectorUnit, head_dim: int, width: int, element: str, held: str
) -> QueryTile:
    """The fastest for queries of this `element`, and keys and values that are `held` in that one."""
    if element == held == "bf16" and (size := AmxQueries.size_for(unit, head_dim, width)):
        return AmxQueries(kernel, unit, size, head_dim, width)
    return VectorQueries(
        kernel, unit, VectorQueries.size_for(unit, head_dim, width, element), head_dim, width
    )
