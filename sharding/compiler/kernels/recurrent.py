"""The kernels of layers with `per_row` state. They are the same for every target."""

from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from operator import add, mul

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.formula import spread
from sharding.compiler.kernels.interface import Kernels, Task, lanes_along
from sharding.compiler.kernels.rows import extent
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


def scan(
    kernels: Kernels,
    values: Tensor,
    queries: Tensor,
    keys: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    memory: Tensor,
    offsets: Tensor,
    count: Tensor,
) -> list[Tensor]:
    """The rows of a head's memory never mix, so a thread takes one through all the tokens."""
    (_, step, heads, width), batch, depth = values.shape, memory.shape[0], static(memory.shape[-1])
    result, after = (values.code.fresh_tensor(it.shape, "f32") for it in (values, memory))
    lanes = lanes_along(kernels, depth)

    def run(kernel: Kernel, row: Register, head: Register, column: Register) -> None:
        code, held, tokens = kernel.code, kernel.buffer(after), kernel.buffer(count)[row,].to_index()
        zero, own = code.constant(0, "f32"), (row, 0, head, column)
        offset, length = extent(kernel, offsets, step, row)
        with code.each(0, depth, lanes or 1) as at:
            held[*own, at] = kernel.buffer(memory).vector((*own, at), lanes)

        def read(tensor: Tensor, token: Register, at: Register) -> Register:
            place = (0, token, head if tensor.shape[2] != 1 else 0)
            if tensor.shape[3] == 1:
                return spread(kernel.buffer(tensor)[*place, 0], lanes)
            return kernel.buffer(tensor).vector((*place, at), lanes)

        def total(term: Callable[[Register], Register]) -> Register:
            (sums,) = code.loop(
                0, depth, lanes or 1, lambda at, so_far: [so_far[0] + term(at)], [spread(zero, lanes)]
            )
            return sums.reduce("add") if lanes else sums

        with code.each(offset, offset + tokens) as token:

            def decayed(at: Register) -> Register:
                return held.vector((*own, at), lanes) * read(decay, token, at)

            def remember(at: Register) -> Register:
                held[*own, at] = now = decayed(at) + read(keys, token, at) * value
                return now * read(queries, token, at)

            value = kernel.buffer(values)[0, token, head, column]
            if beta:
                recalled = total(lambda at: decayed(at) * read(keys, token, at))
                value = (value - recalled) * kernel.buffer(beta)[0, token, head]
            kernel.buffer(result)[0, token, head, column] = total(remember)
        with code.each(offset + tokens, offset + length) as token:
            kernel.buffer(result)[0, token, head, column] = zero

    return kernels.for_each(Task("scan", (batch, heads, width), run, [result, after], cost=depth))
