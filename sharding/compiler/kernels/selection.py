"""The largest few of each row, as a router picks its experts. IREE would sort the whole row."""

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.mlir import Register, Tensor, static

_INT32_MAX = 2**31 - 1


def largest(kernels: Kernels, rows: Tensor, count: int) -> list[Tensor]:
    """The values, falling, and their int32 columns. Among equals the first comes first; NaN beats all."""
    shape, width = (*rows.shape[:-1], count), static(rows.shape[-1])
    values, columns = rows.code.fresh_tensor(shape, rows.element), rows.code.fresh_tensor(shape, "i32")

    def run(kernel: Kernel, *row: Register) -> None:
        code, source = kernel.code, kernel.buffer(rows)

        def pick(turn: Register, last: list[Register]) -> list[Register]:
            def compare(at: Register, best: list[Register]) -> list[Register]:
                own = [in_order(source[*row, at]), at.cast("index_cast", "i32")]
                wins = _precedes(last, own) & _precedes(own, best)
                return [new.where(wins, old) for new, old in zip(own, best, strict=True)]

            best = code.loop(0, width, 1, compare, [code.constant(it, "i32") for it in (-_INT32_MAX, width)])
            kernel.buffer(values)[*row, turn] = source[*row, best[1].to_index()]
            kernel.buffer(columns)[*row, turn] = best[1]
            return best

        code.loop(0, count, 1, pick, [code.constant(it, "i32") for it in (_INT32_MAX, -1)])

    return kernels.for_each(Task("largest", rows.shape[:-1], run, [values, columns], cost=width * count))


def in_order(value: Register) -> Register:
    """An integer that sorts as the number does."""
    if not value.is_float:
        return value
    bits = value.cast("bitcast", "i32")
    size = bits & _INT32_MAX
    return size.where(bits.compare("sge", 0), size * -1).where(value.compare("oeq", value), _INT32_MAX)


def _precedes(first: list[Register], second: list[Register]) -> Register:
    return (
        first[1]
        .compare("slt", second[1])
        .where(first[0].compare("eq", second[0]), first[0].compare("sgt", second[0]))
    )
