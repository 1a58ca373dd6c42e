"""A CPU's vector unit, and the patterns that its kernels share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sharding.compiler.mlir import Register

CACHE_LINE = 64  # bytes
FOLD = 4  # vectors that `folded` takes


@dataclass(frozen=True)
class VectorUnit:
    lanes: int  # of float32
    registers: int
    features: tuple[str, ...] = ()
    architecture: str = "x86_64"
    is_amd: bool = False

    @property
    def has_amx(self) -> bool:
        return "amx-bf16" in self.features

    @property
    def without_amx(self) -> VectorUnit:
        return replace(self, features=tuple(it for it in self.features if it != "amx-bf16"))

    @property
    def streams(self) -> int:
        """From how many places a core reads memory at once.

        A Xeon is a third faster with eight than with one; a Zen 5 gains an eighth from only four, and a
        Zen 3 a fifth with 4-bit weights.
        """
        return 4 if self.is_amd else 8


def counting_from(first: Register, lanes: int) -> Register:
    """An index and those after it, as int32."""
    return first.code.constant(range(lanes), f"vector<{lanes}xi32>") + first.cast("index_cast", "i32")


def computed_here(unit: VectorUnit, vector: Register) -> Register:
    """Before any later load. LLVM would take all loads first, and run out of registers."""
    if unit.architecture != "x86_64" or vector.lanes != unit.lanes:
        return vector
    nothing = f'llvm.inline_asm has_side_effects "", "=v,0,~{{memory}}" {vector.name}'
    return vector.code.value(f"{nothing} : ({vector.type}) -> {vector.type}", vector.type)


def add_products(
    factors: Iterable[Register], vectors: Sequence[Register], sums: Sequence[Register]
) -> list[Register]:
    """`sums` plus each factor times each vector. Factors that are made on demand share one register."""
    running = iter(sums)
    return [vector.times_plus(factor, next(running)) for factor in factors for vector in vectors]


def sum_each(vectors: Sequence[Register]) -> Register:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`.

    Pairs are folded into one another, which takes far fewer shuffles than summing each by itself.
    """
    count = len(vectors)
    vectors = [*vectors, *vectors][: 1 << (count - 1).bit_length()]
    width = vectors[0].lanes  # how many lanes still belong to each sum
    while len(vectors) > 1 or width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes = range(vectors[0].lanes * min(len(vectors), 2))
        if width == 1:
            vectors = [first.shuffle(second, lanes) for first, second in pairs]
            continue
        width //= 2
        low, high = ([lane for lane in lanes if lane // width % 2 == half] for half in (0, 1))
        vectors = [first.shuffle(second, low) + first.shuffle(second, high) for first, second in pairs]
    return vectors[0].shuffle(vectors[0], range(count))


def transposed(rows: Sequence[Register]) -> list[Register]:
    """The columns of a square of vectors. Each round swaps one bit of the row's number with the lane's."""
    square, size = list(rows), len(rows)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        for row in (row for row in range(size) if not row & bit):
            first, second = square[row], square[row + bit]
            square[row] = first.shuffle(second, low)
            square[row + bit] = first.shuffle(second, [lane + bit for lane in low])
    return square


def folded(vectors: Sequence[Register]) -> list[Register]:
    """Lane 4g + i of result k is lane 4g + k of vector i. No shuffle leaves its 128 bits."""
    (a, b, c, d), lanes = vectors, vectors[0].lanes

    def interleaved(first: Register, second: Register, width: int) -> list[Register]:
        order = [side + at + it for at in range(0, 2, width) for side in (0, lanes) for it in range(width)]
        return [
            first.shuffle(second, [start + it for start in range(half, lanes, FOLD) for it in order])
            for half in (0, 2)
        ]

    pairs = zip(interleaved(a, b, 1), interleaved(c, d, 1), strict=True)
    return [it for pair in pairs for it in interleaved(*pair, 2)]
