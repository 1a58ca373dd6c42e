"""The GPU's kernels, and the grids of workgroups that they run on.

Where the best kernel depends on a size, all are launched, and those that are not wanted get an empty grid.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Executables, blocks
from sharding.compiler.kernels.formula import Formula, Place, Reader
from sharding.compiler.kernels.gpu import ONE_SUBMISSION, attention, products, rows
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.matrices import Matrix, read_for, weight_matrix
from sharding.compiler.kernels.gpu.products import Tiling
from sharding.compiler.kernels.gpu.workgroup import Workgroup, grid
from sharding.compiler.kernels.interface import Attending, Rows, Task, multiply_with_linalg
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Code, Register, Size, Tensor
from sharding.ir.paging import PAGE_SIZE

THREADS = 128  # of a workgroup, unless the kernel has a reason for another number
BUSY = 120  # so many workgroups give nearly every multiprocessor of a large card one
FEW_ROWS = 2  # up to here, each row reads the weight by itself
FEW_TOKENS = 4  # up to here, each token attends by itself
KEYS_PER_PART, MOST_PARTS = 128, 32


class GpuKernels:
    takes_narrow_floats = True

    def __init__(self, card: Card) -> None:
        self._card, self.lanes = card, 1 if card.is_spirv else 4
        self._executables = Executables()

    def definitions(self) -> str:
        return ONE_SUBMISSION + self._executables.text()

    def _launch(
        self,
        label: str,
        kernel: Workgroup,
        shape: Sequence[Size],
        result: Tensor,
        wanted: Register | None = None,
        *,
        in_place: bool = False,
    ) -> Tensor:
        return self._executables.launch(label, kernel, grid(result.code, shape, wanted), result, in_place)

    @contextmanager
    def _each_element(
        self, caller: Code, shape: Sequence[Size]
    ) -> Iterator[tuple[Workgroup, tuple[Register, ...], list[Size]]]:
        """A kernel with a thread for each index; also that index, and the shape of the grid."""
        kernel, workgroups = Workgroup(self._card, THREADS, caller), [blocks(caller.product(shape), THREADS)]
        sizes, number = list(map(kernel.size, shape)), kernel.number() * THREADS + kernel.thread
        with kernel.code.when(number.compare("ult", kernel.code.product(sizes))):
            yield kernel, number.unravel(sizes), workgroups

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        if formula.sums_rows:
            return self._evaluate_by_rows(formula, result)
        with self._each_element(result.code, formula.shape) as (kernel, indices, workgroups):
            for start, stop in Reader(kernel, 0).sections_of(formula):
                inside = indices[-1].compare("uge", start) & indices[-1].compare("ult", stop)
                with kernel.code.when(inside), kernel.code.postponed():
                    kernel.buffer(result)[indices] = Reader(kernel, 0).read(formula, Place(indices, 0, start))
        return self._launch("elements", kernel, workgroups, result)

    def _evaluate_by_rows(self, formula: Formula, result: Tensor) -> Tensor:
        threads = rows.threads_per_row(formula.shape[-1])
        kernel = Workgroup(self._card, max(THREADS, threads), result.code)
        code, target, each = kernel.code, kernel.buffer(result), kernel.threads // threads
        number, count = kernel.number() * each + kernel.thread // threads, code.product(target.shape[:-1])

        def store(place: Place, value: Register, nothing: Register) -> Register:
            with code.when(number.compare("ult", count)):  # spare threads only keep the others company
                target[place.indices] = value
            return nothing

        row = number.min(count - 1).unravel(target.shape[:-1])
        rows.RowReader(kernel, 0, threads=threads).own_columns(formula, row, store, code.index(0))
        return self._launch("rows", kernel, [blocks(result.code.product(formula.shape[:-1]), each)], result)

    def for_each(self, task: Task) -> list[Tensor]:
        caller = task.results[0].code
        with self._each_element(caller, task.shape) as (kernel, indices, workgroups):
            task.body(kernel, *indices)
        return self._executables.launch_many(
            task.label, kernel, grid(caller, workgroups), task.results, task.updated
        )

    def project(self, x: Tensor, weight: WeightParts) -> Tensor:
        count = x.code.index(x.shape[0])
        is_thin = count.compare("ule", FEW_ROWS)
        return self._multiply_tiles(
            "project", x, weight, self._multiply_thinly("project", x, weight, is_thin), is_thin
        )

    def multiply_batches(self, left: Tensor, right: Tensor) -> Tensor:
        if left.element.startswith("i"):
            return multiply_with_linalg(left, right)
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
        product = products.ThinProduct(weight_matrix(kernel, weight, expert, "f32"))
        inputs = _rows_of(kernel, x, "f32", target.shape[0], lambda at: (at // shared_by,))
        is_needed = (block * product.outputs).compare("ult", weight.outputs)
        with code.when(is_needed & expert[0].compare("sge", 0) if expert else is_needed):
            product.multiply(inputs, row, block * product.outputs, _into(kernel, result, lambda at: (at,)))
        shape = (blocks(weight.outputs, product.outputs), result.shape[0])
        return self._launch(f"{label}_thin", kernel, shape, result, wanted)

    def _multiply_tiles(
        self, label: str, x: Tensor, weight: WeightParts, result: Tensor, is_done: Register | None = None
    ) -> Tensor:
        """x may be a stack of matrices, each with a weight of its own."""
        unit, (*stack, count, _) = self._card.unit_for(x.element), x.shape
        known = products.tilings(unit, weight.outputs)
        for tiling, wanted in _choose(x.code, known, x.code.product(stack), count, weight.outputs, is_done):
            kernel = Workgroup(self._card, tiling.threads(unit), x.code)
            # Workgroups that read the same weights run at the same time, and find them in the cache.
            shape = (*stack, blocks(weight.outputs, tiling.outputs), blocks(count, tiling.rows))
            with kernel.one_of(shape) as (*which, across, down):
                products.multiply_tile(
                    unit,
                    tiling,
                    _rows_of(
                        kernel, x, unit.element, kernel.size(count), lambda row, which=which: (*which, row)
                    ),
                    weight_matrix(kernel, weight, which, unit.element),
                    (down * tiling.rows, across * tiling.outputs),
                    _into(kernel, result, lambda row, which=which: (*which, row)),
                )
            is_first = is_done is None and tiling is known[0]
            result = self._launch(f"{label}_tiles", kernel, shape, result, wanted, in_place=not is_first)
        return result

    def project_by_expert(self, x: Tensor, chosen: Tensor, weight: WeightParts, shared_by: int) -> Tensor:
        """With many choices, a workgroup takes all the rows that chose its expert through some outputs."""
        caller, unit, experts = x.code, self._card.unit_for(x.element), weight.shape[0]
        is_thin = caller.index(chosen.shape[0]).compare("ule", experts)
        result = self._multiply_thinly("experts", x, weight, is_thin, chosen, shared_by)
        members = self._list_members(chosen, experts, is_thin.compare("eq", 0))
        known = products.tilings(unit, weight.outputs)[:2]
        for tiling, wanted in _choose(
            caller, known, experts, chosen.shape[0] // experts, weight.outputs, is_thin
        ):
            kernel = Workgroup(self._card, tiling.threads(unit), caller)
            shape, listed = (experts, blocks(weight.outputs, tiling.outputs)), kernel.buffer(members)
            with kernel.one_of(shape) as (expert, across):
                count = listed[expert, listed.shape[1] - 1].to_index()

                def choice(at: Register, listed: Buffer = listed, expert: Register = expert) -> Register:
                    return listed[expert, at].to_index()

                with kernel.code.each(0, count, tiling.rows) as first:
                    products.multiply_tile(
                        unit,
                        tiling,
                        _rows_of(
                            kernel,
                            x,
                            unit.element,
                            count,
                            lambda at, choice=choice: (choice(at) // shared_by,),
                        ),
                        weight_matrix(kernel, weight, [expert], unit.element),
                        (first, across * tiling.outputs),
                        _into(kernel, result, lambda at, choice=choice: (choice(at),)),
                    )
            result = self._launch("experts_tiles", kernel, shape, result, wanted, in_place=True)
        return result

    def _list_members(self, chosen: Tensor, experts: Size, wanted: Register) -> Tensor:
        """For each expert: the choices that name it, and in the last column how many they are."""
        members = chosen.code.fresh_tensor((experts, chosen.shape[0] + 1), "i32")
        kernel = Workgroup(self._card, THREADS, chosen.code)
        choices, listed = kernel.buffer(chosen), kernel.buffer(members)
        with kernel.one_of([experts]) as (expert,):
            products.list_members(
                kernel,
                lambda at: choices[at,].to_index().compare("eq", expert),
                choices.shape[0],
                lambda at, number: listed.put_bits((expert, at), number),
            )
        return self._launch("members", kernel, [experts], members, wanted)

    def write_cache(self, cache: Tensor, planes: Sequence[Tensor], rows: Rows) -> Tensor:
        with self._each_element(cache.code, planes[0].shape) as (kernel, (row, token, head, dim), workgroups):
            start, count = (kernel.buffer(it)[row,].to_index() for it in (rows.start, rows.count))
            with kernel.code.when(token.compare("ult", count)):
                page = kernel.buffer(rows.page_table)[row, (start + token) // PAGE_SIZE].to_index()
                for plane, source in enumerate(planes):
                    stored = kernel.buffer(source)[row, token, head, dim]
                    kernel.buffer(cache)[page, plane, head, (start + token) % PAGE_SIZE, dim] = stored
        return self._launch("write_cache", kernel, workgroups, cache, in_place=True)

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, how: Attending
    ) -> Tensor:
        given, (batch, length, heads, _) = (
            attention.Operands(queries, cache, kv_head_of, rows, how),
            queries.shape,
        )
        is_few = queries.code.index(length).compare("ule", FEW_TOKENS)
        result = self._attend_by_token(given, is_few)
        blocked = attention.Blocked(self._card.unit_for(queries.element), how.value_width)
        kernel = Workgroup(self._card, blocked.threads, queries.code)
        shape = (batch, blocks(length, blocked.queries), heads, blocks(how.value_width, blocked.piece))
        with kernel.one_of(shape) as (row, tile, head, piece):
            blocked.attend(
                attention.Head(kernel, given, row, head, blocked.unit.element),
                tile * blocked.queries,
                piece * blocked.piece,
                _into(kernel, result, lambda token: (row, token, head)),
            )
        return self._launch("attend_tiles", kernel, shape, result, is_few.compare("eq", 0), in_place=True)

    def _attend_by_token(self, given: attention.Operands, wanted: Register) -> Tensor:
        """Few tokens would leave most of a card idle, so each one's keys are cut into parts."""
        caller, how, (batch, length, heads, _) = given.queries.code, given.how, given.queries.shape
        seen = caller.index(given.rows.page_table.shape[1]) * PAGE_SIZE
        parts = caller.index(blocks(seen.min(how.window) if how.window else seen, KEYS_PER_PART))
        parts = (
            parts.min(caller.index(16 * BUSY) // caller.product([batch, length, heads]))
            .min(MOST_PARTS)
            .max(1)
        )
        shape = (batch, caller.index(length).where(wanted, 1), parts, heads)
        notes = caller.fresh_tensor((*shape, how.value_width + attention.NOTES), "f32")
        kernel = Workgroup(self._card, THREADS, caller)
        with kernel.one_of(shape) as place:
            (row, token, part, head), target = place, kernel.buffer(notes)
            own = attention.Head(kernel, given, row, head, "f32")
            attention.attend_to_part(
                own, token, part, kernel.size(parts), lambda at, value: target.put_bits((*place, at), value)
            )
        notes = self._launch("attend_parts", kernel, shape, notes, wanted)
        result = caller.fresh_tensor((batch, length, heads, how.value_width), given.queries.element)
        with self._each_element(caller, result.shape) as (kernel, (row, token, head, at), workgroups):
            noted = kernel.buffer(notes)
            kernel.buffer(result)[row, token, head, at] = attention.join_parts(
                kernel, how, head, at, kernel.size(parts), lambda part, at: noted[row, token, part, head, at]
            )
        return self._launch("join_parts", kernel, workgroups, result, wanted)


Locate = Callable[[Register], Sequence[Register]]  # from a row of a product to a tensor's leading indices


def _rows_of(kernel: Workgroup, x: Tensor, element: str, count: Size, locate: Locate) -> Matrix:
    source = kernel.buffer(x)
    return Matrix(
        kernel,
        count,
        source.shape[-1],
        lambda row, at, lanes: read_for(element, source, (*locate(row), at), lanes),
    )


def _into(kernel: Workgroup, result: Tensor, locate: Locate) -> products.Store:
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
