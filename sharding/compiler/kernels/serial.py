"""Kernels that go through a row one element after another: see `sharding.trace.ops.serial`."""

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.kernels.selection import in_order
from sharding.compiler.mlir import Register, Tensor

_COST = 4096  # of a row
_PASSES = 31
# On floats, and on integers.
_COMBINING = {
    "sum": ("addf", "addi"),
    "prod": ("mulf", "muli"),
    "amax": ("maximumf", "maxsi"),
    "amin": ("minimumf", "minsi"),
}


def order_of(kernels: Kernels, rows: Tensor, descending: bool) -> Tensor:
    """A merge sort of each row's columns."""
    results = [rows.code.fresh_tensor(rows.shape, "i32") for _ in range(2)]

    def run(kernel: Kernel, *row: Register) -> None:
        code, (order, before) = kernel.code, map(kernel.buffer, results)
        width = code.index(order.shape[-1])

        def key(at: Register) -> Register:
            return in_order(kernel.buffer(rows)[*row, before[*row, at.min(width - 1)].to_index()])

        def merge(at: Register, carried: list[Register]) -> list[Register]:
            start = at // (length * 2) * (length * 2)
            left = start.where(at.compare("eq", start), carried[0])
            right = at - left + start + length
            overtakes = key(right).compare("sgt" if descending else "slt", key(left))
            overtakes &= right.compare("ult", (start + length * 2).min(width))
            takes_right = overtakes.where(left.compare("ult", start + length), 1)
            order[*row, at] = before[*row, right.where(takes_right, left)]
            return [left.where(takes_right, left + 1)]

        with code.each(0, width) as at:
            order[*row, at] = at.cast("index_cast", "i32")
        with (
            code.each(0, _PASSES) as turn,
            code.when((length := code.index(1) << turn).compare("ult", width)),
        ):
            with code.each(0, width) as at:
                before[*row, at] = order[*row, at]
            code.loop(0, width, 1, merge, [code.index(0)])

    return kernels.for_each(Task("order", rows.shape[:-1], run, results, cost=_COST))[0]


def best_so_far(kernels: Kernels, rows: Tensor, largest: bool) -> Tensor:
    result = rows.code.fresh_tensor(rows.shape, "i32")

    def run(kernel: Kernel, *row: Register) -> None:
        source = kernel.buffer(rows)

        def step(at: Register, best: list[Register]) -> list[Register]:
            own, old = (source[*row, it] for it in (at, best[0]))
            own, old = (in_order(it if largest or not it.is_float else it * -1) for it in (own, old))
            wins = own.compare("sge" if largest or source.element == "f32" else "sle", old)
            column = at.where(wins, best[0])
            kernel.buffer(result)[*row, at] = column.cast("index_cast", "i32")
            return [column]

        kernel.code.loop(0, source.shape[-1], 1, step, [kernel.code.index(0)])

    return kernels.for_each(Task("best", rows.shape[:-1], run, [result], cost=_COST))[0]


def scatter_into(kernels: Kernels, target: Tensor, places: Tensor, values: Tensor, how: str) -> Tensor:
    result = target.code.fresh_tensor(target.shape, target.element)

    def run(kernel: Kernel, _: Register) -> None:
        code, written = kernel.code, kernel.buffer(result)
        with code.each(0, written.shape[0]) as at:
            written[at,] = kernel.buffer(target)[at,]
        with code.each(0, kernel.size(places.shape[0])) as at:
            place, value = kernel.buffer(places)[at,].to_index(), kernel.buffer(values)[at,]
            with code.when(place.compare("ult", code.index(written.shape[0]))):
                written[place,] = value if how == "set" else _combined(written[place,], value, how)

    return kernels.for_each(Task("scatter", (1,), run, [result]))[0]


def accumulated(kernels: Kernels, rows: Tensor, how: str) -> Tensor:
    result = rows.code.fresh_tensor(rows.shape, rows.element)

    def run(kernel: Kernel, *row: Register) -> None:
        source = kernel.buffer(rows)

        def step(at: Register, so_far: list[Register]) -> list[Register]:
            kernel.buffer(result)[*row, at] = total = _combined(so_far[0], source[*row, at], how)
            return [total]

        kernel.code.loop(
            0, source.shape[-1], 1, step, [kernel.code.constant(int(how == "prod"), rows.element)]
        )

    return kernels.for_each(Task("accumulate", rows.shape[:-1], run, [result], cost=_COST))[0]


def _combined(first: Register, second: Register, how: str) -> Register:
    return first.apply(f"arith.{_COMBINING[how][not first.is_float]}", second)
