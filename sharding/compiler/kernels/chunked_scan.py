"""A linear recurrence by chunks of tokens, in which the memory is read and written by matmuls.

With decays d, let D(j, i) be their product over the tokens after j up to i, and S the memory before a chunk.

    u[i]      = beta[i] * (v[i] - S (D(-1, i) k[i]) - sum over j < i of (k[i] . D(j, i) k[j]) u[j])
    result[i] = S (D(-1, i) q[i]) + sum over j <= i of (q[i] . D(j, i) k[j]) u[j]
    next S    = S D(-1, last) + sum over j of u[j] (D(j, last) k[j])

Without beta, u is v. Decays are only ever multiplied, so none is too small.
"""

from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.interface import Kernels, Task, lanes_along
from sharding.compiler.kernels.rows import Row, row_of_tile, tile_count
from sharding.compiler.mlir import Register, Tensor, static
from sharding.ir.batch import Rows

CHUNK = 8  # tokens, each of which takes a register
LEAST_WIDTH = 8  # of the values; narrower ones do not repay the preparation
_QUERIES, _KEYS, _TO_THE_END, _DECAY = range(0, 4 * CHUNK, CHUNK)  # the rows of a chunk's factors


@dataclass(frozen=True)
class Recurrence:
    """The arguments of `scan`. Of `rows`, only the offsets and counts are read."""

    values: Tensor
    queries: Tensor
    keys: Tensor
    decay: Tensor
    beta: Tensor | None
    memory: Tensor
    rows: Rows[Tensor]

    def read(
        self, kernel: Kernel, tensor: Tensor, index: Register, head: Register, at: Register, lanes: int
    ) -> Register:
        """Of the queries, the keys or the decay, which heads or channels may share."""
        place = (0, index, head if tensor.shape[2] != 1 else 0)
        if tensor.shape[3] == 1:
            return spread(kernel.buffer(tensor)[*place, 0], lanes)
        return kernel.buffer(tensor).vector((*place, at), lanes)


def prepare_chunks(kernels: Kernels, given: Recurrence) -> list[Tensor]:
    """For each chunk and head: the decayed queries and keys, and their products among the chunk's tokens."""
    code, (_, step, heads, _), depth = given.values.code, given.values.shape, static(given.memory.shape[-1])
    shape, lanes = (tile_count(given.rows, step, CHUNK), heads), lanes_along(kernels, depth)
    factors, products = (
        code.fresh_tensor((*shape, *it), "f32") for it in ((_DECAY + 1, depth), (2, CHUNK, CHUNK))
    )

    def run(kernel: Kernel, chunk: Register, head: Register) -> None:
        code, held = kernel.code, kernel.buffer(factors)
        row, first = row_of_tile(kernel, given.rows, step, CHUNK, chunk)

        def read(tensor: Tensor, token: Register, at: Register, padding: float = 0) -> Register:
            value = given.read(
                kernel, tensor, row.offset + (first + token).min(row.count - 1), head, at, lanes
            )
            return value.where((first + token).compare("ult", row.count), padding)

        with code.when(first.compare("ult", row.count) & row.count.compare("uge", CHUNK)):
            with code.each(0, depth, lanes or 1) as at:

                def decay(token: Register, so_far: list[Register]) -> list[Register]:
                    decayed = so_far[0] * read(given.decay, token, at, 1)
                    held[chunk, head, token + _QUERIES, at] = read(given.queries, token, at) * decayed
                    held[chunk, head, token + _KEYS, at] = (key := read(given.keys, token, at)) * decayed
                    held[chunk, head, token + _TO_THE_END, at] = key
                    return [decayed]

                (held[chunk, head, _DECAY, at],) = code.loop(
                    0, CHUNK, 1, decay, [spread(code.constant(1, "f32"), lanes)]
                )
            with code.each(0, CHUNK) as token, code.each(0, token + 1) as earlier:

                def multiply(at: Register, sums: list[Register]) -> list[Register]:
                    factor = read(given.decay, token, at, 1).where(earlier.compare("ne", token), 1)
                    key = held.vector((chunk, head, earlier + _TO_THE_END, at), lanes) * factor
                    held[chunk, head, earlier + _TO_THE_END, at] = key
                    sides = (read(it, token, at) for it in (given.queries, given.keys))
                    return [key.times_plus(side, total) for side, total in zip(sides, sums, strict=True)]

                zeros = [spread(code.constant(0, "f32"), lanes)] * 2
                for side, total in enumerate(code.loop(0, depth, lanes or 1, multiply, zeros)):
                    kernel.buffer(products)[chunk, head, side, token, earlier] = (
                        total.reduce("add") if lanes else total
                    )

    return kernels.for_each(Task("prepare_chunks", shape, run, [factors, products], cost=CHUNK * depth))


def scan_chunks(
    kernel: Kernel,
    given: Recurrence,
    prepared: list[Tensor],
    row: Row,
    place: tuple[Register, Register, int],
    memory: Buffer,
    result: Buffer,
) -> None:
    """`place` is a head, and the first and the number of some of its values' columns.

    `memory` [batch, heads, K, V] is transposed, so that the lanes run along the columns.
    """
    code, (head, column, lanes), (factors, products) = kernel.code, place, map(kernel.buffer, prepared)
    tokens, depth = range(CHUNK), memory.shape[2]
    with code.each(0, row.count, CHUNK) as first:
        chunk = (row.offset // CHUNK + row.number) + first // CHUNK

        def recall(side: int) -> list[Register]:
            def add(at: Register, sums: list[Register]) -> list[Register]:
                held = memory.vector((row.number, head, at, column), lanes)
                return [held.times_plus(factors[chunk, head, side + it, at], sums[it]) for it in tokens]

            return code.loop(0, depth, 1, add, [spread(code.constant(0, "f32"), lanes)] * CHUNK)

        indices = [row.offset + (first + it).min(row.count - 1) for it in tokens]
        written = [kernel.buffer(given.values).vector((0, index, head, column), lanes) for index in indices]
        if given.beta:
            for token, recalled in enumerate(recall(_KEYS)):
                for earlier in range(token):
                    recalled = written[earlier].times_plus(products[chunk, head, 1, token, earlier], recalled)
                written[token] = (written[token] - recalled) * kernel.buffer(given.beta)[
                    0, indices[token], head
                ]
        # The last first, since the padding of a chunk is stored where its last real token is.
        for token, total in reversed(list(enumerate(recall(_QUERIES)))):
            for earlier in range(token + 1):
                total = written[earlier].times_plus(products[chunk, head, 0, token, earlier], total)
            result[0, indices[token], head, column] = total
        with code.each(0, depth) as at:
            held = memory.vector((row.number, head, at, column), lanes) * factors[chunk, head, _DECAY, at]
            for token in tokens:
                held = written[token].times_plus(factors[chunk, head, _TO_THE_END + token, at], held)
            memory[row.number, head, at, column] = held
