"""The GPU's kernels, and the grids of workgroups that they run on.

Where the best kernel depends on a size, all are launched, and those that are not wanted get an empty grid.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sharding.compiler.kernels.executable import Executables, blocks
from sharding.compiler.kernels.formula import Formula, Operand, Place, Reader
from sharding.compiler.kernels.gpu import attention, rows
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.indexed_attention import ChosenKeys
from sharding.compiler.kernels.gpu.matmul_launches import BUSY, Matmuls, into
from sharding.compiler.kernels.gpu.whole_attention import AllKeys
from sharding.compiler.kernels.gpu.workgroup import THREADS, Workgroup, WorkgroupTeam, grid
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.kernels.interface import Attending, Indexed, Task, Whole, multiply_with_linalg
from sharding.compiler.kernels.rows import row_numbered, row_of_tile, row_of_token, tile_count
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Code, Register, Size, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE

FEW_TOKENS = 4  # in a row of up to so many, each token attends by itself
KEYS_PER_PART, MOST_PARTS = 128, 32


class GpuKernels:
    """Writes one module's kernels for a GPU."""

    threads_per_row = THREADS

    takes_formulas = False

    def __init__(self, card: Card) -> None:
        self._card, self.lanes = card, 1 if card.is_spirv else 4
        self._executables = Executables()
        self._matmuls = Matmuls(card, self._launch)

    def definitions(self, has_collectives: bool = False) -> str:
        return self._executables.text()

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

    def for_each_team(self, task: Task) -> list[Tensor]:
        caller = task.results[0].code
        kernel = Workgroup(self._card, rows.MOST_THREADS, caller)
        with kernel.one_of(task.shape) as indices:
            task.body(kernel, WorkgroupTeam(kernel), *indices)
        return self._executables.launch_many(
            task.label, kernel, grid(caller, task.shape), task.results, task.updated
        )

    def attend_to_chosen(self, given: Indexed) -> list[Tensor]:
        caller, results = given.queries.code, given.results()
        blocked = attention.Blocked(
            self._card.unit_for(given.queries.element), given.value_width, given.most_heads
        )
        kernel = Workgroup(self._card, blocked.threads, caller)
        tiles = blocks(given.most_heads, blocked.queries), blocks(given.value_width, blocked.piece)
        shape = (given.queries.shape[1], given.cache.shape[2], *tiles)
        with kernel.one_of(shape) as (index, kv_head, tile, piece):
            keys = ChosenKeys(kernel, given, index, kv_head, blocked.unit.element)
            stores = (into(kernel, it, lambda head: (0, index, keys.first_head + head)) for it in results)
            with kernel.code.when((tile * blocked.queries).compare("ult", keys.count)):
                blocked.attend(keys, tile * blocked.queries, piece * blocked.piece, *stores)
        return self._executables.launch_many("attend_to_chosen", kernel, grid(caller, shape), results, None)

    def attend_to_all(self, given: Whole) -> Tensor:
        result, (batch, heads, length, _) = given.result(), given.queries.shape
        blocked = attention.Blocked(self._card.unit_for(result.element), static(result.shape[3]))
        kernel = Workgroup(self._card, blocked.threads, result.code)
        shape = (batch, heads, blocks(length, blocked.queries), blocks(blocked.value_width, blocked.piece))
        with kernel.one_of(shape) as (item, head, tile, piece):
            blocked.attend(
                AllKeys(kernel, given, item, head, blocked.unit.element),
                tile * blocked.queries,
                piece * blocked.piece,
                into(kernel, result, lambda query: (item, head, query)),
            )
        return self._launch("attend_to_all", kernel, shape, result)

    def linear(self, x: Operand, weight: WeightParts, element: str = "f32") -> Tensor:
        assert isinstance(x, Tensor)
        return self._matmuls.linear(x, weight)

    def batch_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if left.element.startswith("i"):
            return multiply_with_linalg(left, right)
        return self._matmuls.batch_matmul(left, right)

    def linear_by_expert(
        self, x: Operand, chosen: Tensor, weight: WeightParts, shared_by: int, element: str = "f32"
    ) -> Tensor:
        assert isinstance(x, Tensor)
        return self._matmuls.linear_by_expert(x, chosen, weight, shared_by)

    def write_cache(
        self, cache: Tensor, planes: Sequence[Operand], rows: Rows[Tensor], held: HeldSlots = WHOLE_PAGES
    ) -> Tensor:
        with self._each_element(cache.code, planes[0].shape[1:]) as (kernel, (index, head, dim), workgroups):
            row, token = row_of_token(kernel, rows, planes[0].shape[1], index)
            position = row.start + token
            with kernel.code.when(token.compare("ult", row.count) & held.holds(kernel, position)):
                page = kernel.buffer(rows.table)[row.number, position // PAGE_SIZE].to_index()
                for plane, source in enumerate(planes):
                    assert isinstance(source, Tensor)
                    stored = kernel.buffer(source)[0, index, head, dim]
                    kernel.buffer(cache)[page, plane, head, held.slot(kernel, position), dim] = stored
        return self._launch("write_cache", kernel, workgroups, cache, in_place=True)

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows[Tensor], how: Attending
    ) -> Tensor:
        """The short rows of a step go token by token, and the long ones in tiles."""
        given, (_, step, heads, _) = attention.Operands(queries, cache, kv_head_of, rows, how), queries.shape
        longest = queries.code.index(step) + 1 - rows.offsets.shape[0]  # that a row can be
        result = self._attend_by_token(given, longest.min(FEW_TOKENS))
        blocked = attention.Blocked(self._card.unit_for(queries.element), how.value_width)
        kernel = Workgroup(self._card, blocked.threads, queries.code)
        shape = (tile_count(rows, step, blocked.queries), heads, blocks(how.value_width, blocked.piece))
        with kernel.one_of(shape) as (tile, head, piece):
            row, first = row_of_tile(kernel, rows, step, blocked.queries, tile)

            def store_log(token: Register, _: Register, logarithm: Register) -> None:
                kernel.buffer(result)[0, row.offset + token, head, how.value_width] = logarithm

            blocked.attend(
                attention.Head(kernel, given, row, head, blocked.unit.element),
                first.where(row.length.compare("ugt", FEW_TOKENS), row.length),
                piece * blocked.piece,
                into(kernel, result, lambda token: (0, row.offset + token, head)),
                store_log if how.held.is_split else None,
            )
        wanted = longest.compare("ugt", FEW_TOKENS)
        return self._launch("attend_tiles", kernel, shape, result, wanted, in_place=True)

    def _attend_by_token(self, given: attention.Operands, few: Register) -> Tensor:
        """Few tokens would leave most of a card idle, so each one's keys are cut into parts."""
        caller, how, rows, (_, step, heads, _) = few.code, given.how, given.rows, given.queries.shape
        batch, seen = rows.offsets.shape[0], caller.index(rows.table.shape[1]) * PAGE_SIZE
        parts = caller.index(blocks(seen.min(how.window) if how.window else seen, KEYS_PER_PART))
        parts = parts.min(caller.index(16 * BUSY) // caller.product([batch, heads])).min(MOST_PARTS).max(1)
        shape = (batch, few, parts, heads)
        notes = caller.fresh_tensor((*shape, how.value_width + attention.NOTES), "f32")
        kernel = Workgroup(self._card, THREADS, caller)
        with kernel.one_of(shape) as place:
            (number, token, part, head), target = place, kernel.buffer(notes)
            row = row_numbered(kernel, rows, step, number)
            row = replace(row, count=row.count.where(row.length.compare("ule", FEW_TOKENS), 0))
            attention.attend_to_part(
                attention.Head(kernel, given, row, head, "f32"),
                token,
                part,
                kernel.size(parts),
                lambda at, value: target.put_bits((*place, at), value),
            )
        notes = self._launch("attend_parts", kernel, shape, notes)
        result = how.result(given.queries)
        each = (batch, few, heads, how.value_width)
        with self._each_element(caller, each) as (kernel, (number, token, head, at), workgroups):
            noted, row = kernel.buffer(notes), row_numbered(kernel, rows, step, number)
            with kernel.code.when(token.compare("ult", row.length) & row.length.compare("ule", FEW_TOKENS)):
                value, logarithm = attention.join_parts(
                    kernel,
                    how,
                    head,
                    at,
                    kernel.size(parts),
                    lambda part, at: noted[number, token, part, head, at],
                )
                kernel.buffer(result)[0, row.offset + token, head, at] = value
                if how.held.is_split:
                    with kernel.code.when(at.compare("eq", 0)):
                        kernel.buffer(result)[0, row.offset + token, head, how.value_width] = logarithm
        return self._launch("join_parts", kernel, workgroups, result)
