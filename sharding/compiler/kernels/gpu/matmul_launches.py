"""Which kernels a matmul gets, and their grids."""

from collections.abc import Callable, Sequence

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.gpu import matmul
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.matmul import Tiling
from sharding.compiler.kernels.gpu.matrices import Matrix, read_for, weight_matrix
from sharding.compiler.kernels.gpu.workgroup import THREADS, Workgroup
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Code, Register, Size, Tensor, static

BUSY = 120  # so many workgroups give nearly every multiprocessor of a large card one
FEW_ROWS = 2  # up to here, each row reads the weight by itself

Locate = Callable[[Register], Sequence[Size]]  # from a row of a matmul to a tensor's leading indices


class Matmuls:
    """Launches the kernels among which a matmul's sizes choose."""

    def __init__(self, card: Card, launch: Callable[..., Tensor]) -> None:
        self._card, self._launch = card, launch

    def linear(self, x: Tensor, weight: WeightParts) -> Tensor:
        count = x.code.index(x.shape[0])
        is_thin = count.compare("ule", FEW_ROWS)
        return self._multiply_tiles(
            "linear", x, weight, self._multiply_thinly("linear", x, weight, is_thin), is_thin
        )

    def batch_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        result = left.code.fresh_tensor((*left.shape[:2], right.shape[2]), "f32")
        return self._multiply_tiles("multiply", left, WeightParts.of(right).transpose(), result)

    def _multiply_thinly(
        self,
        label: str,
        x: Tensor,
        weight: WeightParts,
        wanted: Register,
        chosen: Tensor | None = None,
        shared_by: int = 1,
    ) -> Tensor:
        result = x.code.fresh_tensor(((chosen or x).shape[0], weight.outputs), x.element)
        kernel = Workgroup(self._card, THREADS if self._card.is_spirv else 2 * THREADS, x.code)
        code, target, number = kernel.code, kernel.buffer(result), kernel.number()
        row, block = number % target.shape[0], number // target.shape[0]
        expert = [kernel.buffer(chosen)[row,].to_index()] if chosen else []
        thin = matmul.ThinMatmul(weight_matrix(kernel, weight, expert, "f32"))
        inputs = _rows_of(kernel, x, "f32", target.shape[0], lambda at: (at // shared_by,))
        is_needed = (block * thin.outputs).compare("ult", weight.outputs)
        with code.when(is_needed & expert[0].compare("sge", 0) if expert else is_needed):
            thin.multiply(inputs, row, block * thin.outputs, into(kernel, result, lambda at: (at,)))
        shape = (blocks(weight.outputs, thin.outputs), result.shape[0])
        return self._launch(f"{label}_thin", kernel, shape, result, wanted)

    def _multiply_tiles(
        self, label: str, x: Tensor, weight: WeightParts, result: Tensor, is_done: Register | None = None
    ) -> Tensor:
        """x may be a stack of matrices, each with a weight of its own."""
        unit, (*stack, count, _) = self._card.unit_for(x.element), x.shape

        def written(tiling: Tiling, shape: Sequence[Size]) -> Workgroup:
            kernel = Workgroup(self._card, tiling.threads(unit), x.code)
            with kernel.one_of(shape) as (*which, across, down):
                inputs = _rows_of(kernel, x, unit.element, kernel.size(count), lambda row: (*which, row))
                weights = weight_matrix(kernel, weight, which, unit.element)
                store = into(kernel, result, lambda row: (*which, row))
                matmul.multiply_tile(
                    unit, tiling, inputs, weights, (down * tiling.rows, across * tiling.outputs), store
                )
            return kernel

        known = matmul.tilings(unit, weight.outputs)
        for tiling, wanted in _choose(x.code, known, x.code.product(stack), count, weight.outputs, is_done):
            # Workgroups that read the same weights run at the same time, and find them in the cache.
            shape = (*stack, blocks(weight.outputs, tiling.outputs), blocks(count, tiling.rows))
            is_first = is_done is None and tiling is known[0]
            result = self._launch(
                f"{label}_tiles", written(tiling, shape), shape, result, wanted, in_place=not is_first
            )
        return result

    def linear_by_expert(self, x: Tensor, chosen: Tensor, weight: WeightParts, shared_by: int) -> Tensor:
        """With many choices, a workgroup takes all the rows that chose its expert through some outputs."""
        caller, unit, experts = x.code, self._card.unit_for(x.element), weight.shape[0]
        is_thin = caller.index(chosen.shape[0]).compare("ule", experts)
        result = self._multiply_thinly("experts", x, weight, is_thin, chosen, shared_by)
        members = self._list_members(chosen, experts, is_thin.compare("eq", 0))

        def written(tiling: Tiling, shape: Sequence[Size]) -> Workgroup:
            kernel = Workgroup(self._card, tiling.threads(unit), caller)
            listed = kernel.buffer(members)
            with kernel.one_of(shape) as (expert, across):

                def member(at: Size) -> Register:
                    return listed[expert, at].to_index()

                count = member(listed.shape[1] - 1)
                inputs = _rows_of(kernel, x, unit.element, count, lambda at: (member(at) // shared_by,))
                weights = weight_matrix(kernel, weight, [expert], unit.element)
                store = into(kernel, result, lambda at: (member(at),))
                with kernel.code.each(0, count, tiling.rows) as first:
                    matmul.multiply_tile(
                        unit, tiling, inputs, weights, (first, across * tiling.outputs), store
                    )
            return kernel

        known, usual = matmul.tilings(unit, weight.outputs)[:2], chosen.shape[0] // static(experts)
        for tiling, wanted in _choose(caller, known, experts, usual, weight.outputs, is_thin):
            shape = (experts, blocks(weight.outputs, tiling.outputs))
            result = self._launch(
                "experts_tiles", written(tiling, shape), shape, result, wanted, in_place=True
            )
        return result

    def _list_members(self, chosen: Tensor, experts: Size, wanted: Register) -> Tensor:
        """For each expert: the choices that name it, and in the last column how many they are."""
        members = chosen.code.fresh_tensor((experts, chosen.shape[0] + 1), "i32")
        kernel = Workgroup(self._card, THREADS, chosen.code)
        choices, listed = kernel.buffer(chosen), kernel.buffer(members)
        with kernel.one_of([experts]) as (expert,):
            matmul.list_members(
                kernel,
                lambda at: choices[at,].to_index().compare("eq", expert),
                choices.shape[0],
                lambda at, number: listed.put_bits((expert, at), number),
            )
        return self._launch("members", kernel, [experts], members, wanted)


def _rows_of(kernel: Workgroup, x: Tensor, element: str, count: Size, locate: Locate) -> Matrix:
    source = kernel.buffer(x)
    return Matrix(
        kernel,
        count,
        source.shape[-1],
        lambda row, at, lanes: read_for(element, source, (*locate(row), at), lanes),
    )


def into(kernel: Workgroup, result: Tensor, locate: Locate) -> matmul.Store:
    def store(row: Register, output: Register, values: Register) -> None:
        kernel.buffer(result)[*locate(row), output] = values

    return store


def _choose(
    caller: Code, known: Sequence[Tiling], stack: Size, count: Size, outputs: Size, is_done: Register | None
) -> list[tuple[Tiling, Register]]:
    """Each tiling with whether to use it: the largest whose tiles are mostly full and keep the card busy."""
    best = caller.index(0)
    for number, tiling in enumerate(known[1:], start=1):
        tiles = caller.product([stack, blocks(count, tiling.rows), blocks(outputs, tiling.outputs)])
        suits = caller.index(tiles).compare("uge", BUSY) & caller.index(count).compare(
            "ugt", tiling.rows // 2
        )
        best = caller.index(number).where(suits, best)
    if is_done:
        best = caller.index(len(known)).where(is_done, best)
    return [(tiling, best.compare("eq", number)) for number, tiling in enumerate(known)]
