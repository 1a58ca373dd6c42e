"""The plain kernels of a matmul, among which its sizes choose, and their grids."""

from collections.abc import Callable, Sequence
from functools import partial

from sharding.compiler.kernels.executable import Executables, blocks
from sharding.compiler.kernels.gpu import matmul
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.matmul import Tiling
from sharding.compiler.kernels.gpu.matrices import Matrix, weight_matrix
from sharding.compiler.kernels.gpu.projection import Projection
from sharding.compiler.kernels.gpu.workgroup import THREADS, Workgroup, grid
from sharding.compiler.mlir import Code, Register, Size, Tensor, static

BUSY = 120  # so many workgroups give nearly every multiprocessor of a large card one
FEW_ROWS = 2  # up to here, each row reads the weight by itself

Locate = Callable[[Register], Sequence[Size]]  # from a row of a matmul to a tensor's leading indices


class PlainMatmul:
    """One projection, without tensor cores."""

    def __init__(self, card: Card, executables: Executables, given: Projection) -> None:
        self._card, self._executables, self._given, self._caller = card, executables, given, given.x.code

    def is_thin(self) -> Register:
        most = self._given.weights[0].shape[0] if self._given.chosen else FEW_ROWS
        return self._caller.index(self._given.rows).compare("ule", most)

    def multiply_thinly(self, wanted: Register) -> list[Tensor]:
        """A workgroup takes one row through some outputs of one result."""
        given, results = self._given, self._given.results()
        kernel = Workgroup(self._card, THREADS if self._card.is_spirv else 2 * THREADS, self._caller)
        code, rows = kernel.code, kernel.size(given.rows)
        row, block = kernel.number() % rows, kernel.number() // rows
        expert = [kernel.buffer(given.chosen)[row,].to_index()] if given.chosen else []
        inputs, first = _rows_of(kernel, given.x, rows, lambda at: (at // given.shared_by,)), 0
        for number, result in enumerate(results):
            weights = given.weights if given.activation else [given.weights[number]]
            thin = matmul.ThinMatmul([weight_matrix(kernel, weight, expert) for weight in weights])
            count, own = static(blocks(result.shape[1], thin.outputs)), block - first

            def store(output: Register, sums: Sequence[Register], number: int = number) -> None:
                sums = [self._biased(kernel, number + at, output, it) for at, it in enumerate(sums)]
                value = given.activation.compute(sums[0]) * sums[1] if given.activation else sums[0]
                self._store(kernel, results[number], (row, output), value)

            is_needed = own.compare("ult", count)
            with code.when(is_needed & expert[0].compare("sge", 0) if expert else is_needed):
                thin.multiply(inputs, row, own * thin.outputs, store)
            first += count
        workgroups = grid(self._caller, (first, given.rows), wanted)
        return self._executables.launch_many(f"{given.label}_thin", kernel, workgroups, results, None)

    def list_members(self, wanted: Register) -> Tensor | None:
        """For each expert: the choices that name it, and in the last column how many they are."""
        if not (chosen := self._given.chosen):
            return None
        experts = self._given.weights[0].shape[0]
        members = self._caller.fresh_tensor((experts, chosen.shape[0] + 1), "i32")
        kernel = Workgroup(self._card, THREADS, self._caller)
        choices, listed = kernel.buffer(chosen), kernel.buffer(members)
        with kernel.one_of([experts]) as (expert,):
            matmul.list_members(
                kernel,
                lambda at: choices[at,].to_index().compare("eq", expert),
                choices.shape[0],
                lambda at, number: listed.put_bits((expert, at), number),
            )
        return self._executables.launch("members", kernel, grid(self._caller, [experts], wanted), members)

    def multiply_tiles(
        self, results: Sequence[Tensor], is_done: Register | None, members: Tensor | None
    ) -> list[Tensor]:
        """A launch for each weight. With `is_done`, the results exist, and are kept where that holds."""
        given, results, exists = self._given, list(results), bool(is_done)
        for number, weight in enumerate(given.weights):
            place = 0 if given.activation else number
            stack = weight.shape[:1] if members else given.x.shape[:-2]
            usual = given.rows // static(stack[0]) if members else given.rows
            known = matmul.tilings(weight.outputs)
            for tiling, wanted in _choose(self._caller, known, stack, usual, weight.outputs, is_done):
                # Workgroups that read the same weights run at the same time, and find them in the cache.
                down = 1 if members else blocks(given.rows, tiling.rows)
                shape = (*stack, blocks(weight.outputs, tiling.outputs), down)
                kernel = self._tiled(number, results[place], tiling, shape, members)
                results[place] = self._executables.launch(
                    f"{given.label}_tiles", kernel, grid(self._caller, shape, wanted), results[place], exists
                )
                exists = True
        return results

    def _tiled(
        self, number: int, result: Tensor, tiling: Tiling, shape: Sequence[Size], members: Tensor | None
    ) -> Workgroup:
        """With `members`, a workgroup takes all the rows that chose its expert through some outputs."""
        given, kernel = self._given, Workgroup(self._card, THREADS, self._caller)
        with kernel.one_of(shape) as (*which, across, down):

            def locate(row: Size, shared_by: int = 1) -> Sequence[Size]:
                if not members:
                    return (*which, row)
                return (kernel.buffer(members)[which[0], row].to_index() // shared_by,)

            def store(row: Register, output: Register, value: Register) -> None:
                at, value = (*locate(row), output), self._biased(kernel, number, output, value)
                if given.activation and number:  # the launch before has left the gate there
                    value = given.activation.compute(kernel.buffer(result)[at]) * value
                self._store(kernel, result, at, value)

            count = locate(kernel.size(given.rows))[-1]
            inputs = _rows_of(kernel, given.x, count, partial(locate, shared_by=given.shared_by))
            weights, output = weight_matrix(kernel, given.weights[number], which), across * tiling.outputs
            if members:
                with kernel.code.each(0, count, tiling.rows) as first:
                    matmul.multiply_tile(tiling, inputs, weights, (first, output), store)
            else:
                matmul.multiply_tile(tiling, inputs, weights, (down * tiling.rows, output), store)
        return kernel

    def _biased(self, kernel: Workgroup, number: int, output: Register, value: Register) -> Register:
        return value + kernel.buffer(self._given.biases[number])[output,] if self._given.biases else value

    def _store(self, kernel: Workgroup, result: Tensor, at: tuple[Size, ...], value: Register) -> None:
        residual = self._given.residual
        kernel.buffer(result)[at] = value + kernel.buffer(residual)[at] if residual else value


def _rows_of(kernel: Workgroup, x: Tensor, count: Size, locate: Locate) -> Matrix:
    source = kernel.buffer(x)
    return Matrix(
        kernel, count, source.shape[-1], lambda row, at, lanes: source.run((*locate(row), at), lanes)
    )


def into(kernel: Workgroup, result: Tensor, locate: Locate) -> matmul.Store:
    def store(row: Register, output: Register, values: Register) -> None:
        kernel.buffer(result)[*locate(row), output] = values

    return store


def _choose(
    caller: Code,
    known: Sequence[Tiling],
    stack: Sequence[Size],
    count: Size,
    outputs: Size,
    is_done: Register | None,
) -> list[tuple[Tiling, Register]]:
    """Each tiling with whether to use it: the largest whose tiles are mostly full and keep the card busy."""
    best = caller.index(0)
    for number, tiling in enumerate(known[1:], start=1):
        tiles = caller.product([*stack, blocks(count, tiling.rows), blocks(outputs, tiling.outputs)])
        suits = caller.index(tiles).compare("uge", BUSY) & caller.index(count).compare(
            "ugt", tiling.rows // 2
        )
        best = caller.index(number).where(suits, best)
    if is_done:
        best = caller.index(len(known)).where(is_done, best)
    return [(tiling, best.compare("eq", number)) for number, tiling in enumerate(known)]
