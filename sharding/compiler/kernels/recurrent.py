"""The kernels of layers with `per_row` state. They are the same for every target."""

from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from operator import add, mul

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.chunked_scan import CHUNK, LEAST_WIDTH, Recurrence, prepare_chunks, scan_chunks
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.interface import Kernels, Task, lanes_along
from sharding.compiler.kernels.rows import Row, extent, row_numbered
from sharding.compiler.mlir import Register, Tensor, static

_TYPICAL_LENGTH = 16


def read_slots(kernels: Kernels, state: Tensor, slots: Tensor, start: Tensor) -> list[Tensor]:
    """It passes the state on as if it had changed it: with one user at a time, IREE never copies that."""
    values = state.code.fresh_tensor((slots.shape[0], *state.shape[1:]), state.element)
    lanes = lanes_along(kernels, static(state.shape[-1]))

    def copy(kernel: Kernel, row: Register, *indices: Register) -> None:
        at = (*indices[:-1], indices[-1] * (lanes or 1))
        held = kernel.buffer(state).vector((kernel.buffer(slots)[row,].to_index(), *at), lanes)
        kernel.buffer(values)[row, *at] = held.where(kernel.buffer(start)[row,].compare("sgt", 0), 0)

    shape = (*values.shape[:-1], static(state.shape[-1]) // (lanes or 1))
    return kernels.for_each(Task("read_slots", shape, copy, [state, values], state, lanes or 1))


def write_slots(kernels: Kernels, state: Tensor, slots: Tensor, values: Tensor) -> Tensor:
    lanes = lanes_along(kernels, static(state.shape[-1]))

    def copy(kernel: Kernel, row: Register, *indices: Register) -> None:
        at = (*indices[:-1], indices[-1] * (lanes or 1))
        slot = kernel.buffer(slots)[row,].to_index()
        kernel.buffer(state)[slot, *at] = kernel.buffer(values).vector((row, *at), lanes)

    shape = (*values.shape[:-1], static(state.shape[-1]) // (lanes or 1))
    return kernels.for_each(Task("write_slots", shape, copy, [state], state, lanes or 1))[0]


def convolve(
    kernels: Kernels, x: Tensor, taps: Tensor, tail: Tensor, offsets: Tensor, count: Tensor
) -> list[Tensor]:
    """`taps` is [taps, channels]. A thread goes along a row, and carries the inputs that it needs again."""
    (_, step, channels), batch, kept = x.shape, tail.shape[0], static(tail.shape[1])
    result, next_tail = (x.code.fresh_tensor(it.shape, it.element) for it in (x, tail))
    lanes = lanes_along(kernels, static(channels))

    def run(kernel: Kernel, row: Register, group: Register) -> None:
        code, channel, tokens = kernel.code, group * (lanes or 1), kernel.buffer(count)[row,].to_index()
        offset, length = extent(kernel, offsets, step, row)
        weights = [kernel.buffer(taps).vector((tap, channel), lanes) for tap in range(kept + 1)]

        def advance(token: Register, before: list[Register]) -> list[Register]:
            window = [*before, kernel.buffer(x).vector((0, offset + token, channel), lanes)]
            total, is_real = reduce(add, map(mul, window, weights)), token.compare("ult", tokens)
            kernel.buffer(result)[0, offset + token, channel] = total.where(is_real, 0)
            return [new.where(is_real, old) for old, new in pairwise(window)]

        first = [kernel.buffer(tail).vector((row, at, channel), lanes) for at in range(kept)]
        for at, value in enumerate(code.loop(0, length, 1, advance, first)):
            kernel.buffer(next_tail)[row, at, channel] = value

    shape = (batch, static(channels) // (lanes or 1))
    return kernels.for_each(
        Task("convolve", shape, run, [result, next_tail], cost=_TYPICAL_LENGTH * (kept + 1))
    )


def scan(kernels: Kernels, given: Recurrence) -> list[Tensor]:
    """The columns of a head's values never mix, so a thread takes a few through all of a row's tokens."""
    (_, step, heads, width), (batch, *_, depth) = given.values.shape, given.memory.shape
    result, after = (given.values.code.fresh_tensor(it.shape, "f32") for it in (given.values, given.memory))
    has_chunks = static(width) >= LEAST_WIDTH
    # A card needs all the threads that it can get.
    lanes = lanes_along(kernels, static(width)) if has_chunks and kernels.threads_per_row == 1 else 0
    prepared, columns = prepare_chunks(kernels, given) if has_chunks else [], lanes or 1
    turned = result.code.fresh_tensor((batch, heads, depth, width), "f32")

    def run(kernel: Kernel, number: Register, head: Register, block: Register) -> None:
        code, row, first = kernel.code, row_numbered(kernel, given.rows, step, number), block * columns
        is_short = row.count.compare("ult", CHUNK) if has_chunks else code.constant(1, "i1")
        with code.when(is_short), code.each(first, first + columns) as column:
            _scan_tokens(
                kernels, kernel, given, row, (head, column), kernel.buffer(after), kernel.buffer(result)
            )
        if has_chunks:
            with code.when(is_short.compare("eq", 0)):
                memory = kernel.buffer(turned)
                with code.each(first, first + columns) as column, code.each(0, depth) as at:
                    memory[number, head, at, column] = kernel.buffer(given.memory)[
                        number, 0, head, column, at
                    ]
                scan_chunks(kernel, given, prepared, row, (head, first, lanes), memory, kernel.buffer(result))
                with code.each(first, first + columns) as column, code.each(0, depth) as at:
                    kernel.buffer(after)[number, 0, head, column, at] = memory[number, head, at, column]
        with code.each(row.offset + row.count, row.offset + row.length) as index:
            kernel.buffer(result)[0, index, head, first] = spread(code.constant(0, "f32"), lanes)

    results = [result, after, turned] if has_chunks else [result, after]
    shape = (batch, heads, static(width) // columns)
    return kernels.for_each(Task("scan", shape, run, results, cost=4 * columns * static(depth)))[:2]


def _scan_tokens(
    kernels: Kernels,
    kernel: Kernel,
    given: Recurrence,
    row: Row,
    place: tuple[Register, Register],
    memory: Buffer,
    result: Buffer,
) -> None:
    """One head's column, token by token. The lanes run along the keys."""
    code, (head, column), depth = kernel.code, place, static(given.memory.shape[-1])
    lanes, own = lanes_along(kernels, depth), (row.number, 0, *place)
    with code.each(0, depth, lanes or 1) as at:
        memory[*own, at] = kernel.buffer(given.memory).vector((*own, at), lanes)

    def total(term: Callable[[Register], Register]) -> Register:
        zero = spread(code.constant(0, "f32"), lanes)
        (sums,) = code.loop(0, depth, lanes or 1, lambda at, so_far: [so_far[0] + term(at)], [zero])
        return sums.reduce("add") if lanes else sums

    with code.each(row.offset, row.offset + row.count) as index:

        def read(tensor: Tensor, at: Register) -> Register:
            return given.read(kernel, tensor, index, head, at, lanes)

        def decayed(at: Register) -> Register:
            return memory.vector((*own, at), lanes) * read(given.decay, at)

        def remember(at: Register) -> Register:
            memory[*own, at] = now = decayed(at) + read(given.keys, at) * value
            return now * read(given.queries, at)

        value = kernel.buffer(given.values)[0, index, head, column]
        if given.beta:
            recalled = total(lambda at: decayed(at) * read(given.keys, at))
            value = (value - recalled) * kernel.buffer(given.beta)[0, index, head]
        result[0, index, head, column] = total(remember)
