"""The CPU's kernels, and the grids of workgroups that they run on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sharding.compiler.kernels.cpu import amx
from sharding.compiler.kernels.cpu.attention import Attention
from sharding.compiler.kernels.cpu.collectives import define_collectives
from sharding.compiler.kernels.cpu.indexed_attention import attend_to_chosen, heads_per_tile
from sharding.compiler.kernels.cpu.matmul_launches import CORES, MatmulLaunches, Product
from sharding.compiler.kernels.cpu.paged import Paged
from sharding.compiler.kernels.cpu.query_tiles import query_tile
from sharding.compiler.kernels.cpu.short_attention import (
    FEW_TOKENS,
    MOST_PARTS,
    ShortAttention,
    heads_per_workgroup,
)
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.cpu.whole_attention import attend_to_all, by_keys
from sharding.compiler.kernels.executable import Executables, Kernel, blocks
from sharding.compiler.kernels.formula import Formula, Operand, Reader
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.kernels.interface import Attending, Indexed, Task, Team, Whole, multiply_with_linalg
from sharding.compiler.kernels.rows import Row, row_numbered, row_of_tile, tile_count
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE

ELEMENTS_PER_WORKGROUP = 16384
TYPICAL_ROW = 256  # of a dynamic length


class CpuKernels:
    """Writes one module's kernels for a CPU."""

    threads_per_row = 1
    takes_formulas = True

    def __init__(self, unit: VectorUnit) -> None:
        self._unit, self.lanes = unit, unit.lanes
        self._executables = Executables(together="kernels")
        self._matmuls = MatmulLaunches(self, unit, self._executables)

    def definitions(self, has_collectives: bool = False) -> str:
        collective = define_collectives(self._executables, self._unit.architecture) if has_collectives else ""
        request = amx.define_request(self._executables) if self._unit.has_amx else ""
        return "\n".join([self._executables.text(), CORES, request, collective])

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        """A workgroup takes some rows, and goes along each in vectors. The result may have spare rows."""
        kernel, (*leading, columns) = Kernel(), formula.shape
        code, target = kernel.code, kernel.buffer(result)
        share = max(1, ELEMENTS_PER_WORKGROUP // (columns if isinstance(columns, int) else TYPICAL_ROW))
        first, sizes = kernel.workgroup(0) * share, list(map(kernel.size, leading))
        with code.each(first, (first + share).min(code.product(sizes))) as row:
            Reader(kernel, self.lanes).store(formula, row.unravel(sizes), lambda at: (target, at))
        return self._executables.launch("rows", kernel, [blocks(result.code.product(leading), share)], result)

    def for_each(self, task: Task) -> list[Tensor]:
        kernel, share = Kernel(), max(1, ELEMENTS_PER_WORKGROUP // task.cost)
        code, sizes, first = kernel.code, list(map(kernel.size, task.shape)), kernel.workgroup(0) * share
        with code.each(first, (first + share).min(code.product(sizes))) as number:
            task.body(kernel, *number.unravel(sizes))
        grid = [blocks(task.results[0].code.product(task.shape), share)]
        return self._executables.launch_many(task.label, kernel, grid, task.results, task.updated)

    def for_each_team(self, task: Task) -> list[Tensor]:
        return self.for_each(replace(task, body=lambda kernel, *indices: task.body(kernel, Team(), *indices)))

    def attend_to_chosen(self, given: Indexed) -> list[Tensor]:
        kernel, tile, results = Kernel(), heads_per_tile(self._unit, given), given.results()
        attend_to_chosen(kernel, self._unit, given, [kernel.workgroup(axis) for axis in (2, 1, 0)], results)
        grid = (blocks(given.most_heads, tile), given.cache.shape[2], given.queries.shape[1])
        return self._executables.launch_many("attend_to_chosen", kernel, grid, results, None)

    def attend_to_all(self, given: Whole) -> Tensor:
        kernel, result, (batch, heads, length, head_dim) = Kernel(), given.result(), given.queries.shape
        tile = query_tile(
            kernel, self._unit, static(head_dim), static(result.shape[3]), result.element, result.element
        )
        keys = given.keys
        room = keys.code.fresh_tensor((batch, heads, keys.shape[2] + tile.slots, head_dim), keys.element)
        mask = given.mask and by_keys(self, given.mask, tile.size)
        attend_to_all(
            kernel, replace(given, keys=self.evaluate(Formula.of(keys), room), mask=mask), tile, result
        )
        return self._executables.launch(
            "attend_to_all", kernel, (blocks(length, tile.size), heads, batch), result
        )

    def linear(self, x: Operand, weight: WeightParts, element: str = "f32") -> Tensor:
        caller = weight.parts["values"].code
        return self._matmuls.linear(Product(caller, x, weight, caller.product(x.shape[:-1]), element))

    def batch_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return multiply_with_linalg(left, right)

    def linear_by_expert(
        self, x: Operand, chosen: Tensor, weight: WeightParts, shared_by: int, element: str = "f32"
    ) -> Tensor:
        product = Product(chosen.code, x, weight, chosen.shape[0], element)
        return self._matmuls.linear_by_expert(product, chosen, shared_by)

    def write_cache(
        self, cache: Tensor, planes: Sequence[Operand], rows: Rows[Tensor], held: HeldSlots = WHOLE_PAGES
    ) -> Tensor:
        kernel, (_, step, heads, _) = Kernel(), planes[0].shape
        code, (row, first) = kernel.code, row_of_tile(kernel, rows, step, PAGE_SIZE, kernel.workgroup(0))
        with (
            code.each(first, (first + PAGE_SIZE).min(row.count)) as token,
            code.when(held.holds(kernel, position := row.start + token)),
            code.each(0, heads) as head,
        ):
            page = kernel.buffer(rows.table)[row.number, position // PAGE_SIZE].to_index()
            for plane, source in enumerate(planes):
                place = (page, plane, head, held.slot(kernel, position))
                Reader(kernel, self.lanes).store(
                    source if isinstance(source, Formula) else Formula.of(source),
                    (0, row.offset + token, head),
                    lambda at, place=place: (kernel.buffer(cache), (*place, at[-1])),  # type: ignore[misc]
                )
        grid = [tile_count(rows, step, PAGE_SIZE)]
        return self._executables.launch("write_cache", kernel, grid, cache, in_place=True)

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows[Tensor], how: Attending
    ) -> Tensor:
        def paged(kernel: Kernel, row: Row, kv_head: Register) -> Paged:
            asked, held, table = map(kernel.buffer, (queries, cache, rows.table))
            return Paged(kernel, self._unit, how, asked, held, table, row, kv_head)

        parts = self._attend_in_parts(queries, cache, kv_head_of, rows, how, paged)
        kernel, (_, step, heads, head_dim) = Kernel(), queries.shape
        head = kernel.workgroup(1)
        unit = self._unit.without_amx if how.held.is_split else self._unit  # AMX reads whole pages of keys
        tile = query_tile(kernel, unit, static(head_dim), how.value_width, queries.element, cache.element)
        result = how.result(queries)
        row, first = row_of_tile(kernel, rows, step, tile.size, kernel.workgroup(0))
        own = paged(kernel, row, kernel.buffer(kv_head_of)[head,].to_index())
        Attention(own, head, tile, kernel.buffer(parts), kernel.buffer(result)).attend(first)
        return self._executables.launch("attend", kernel, (tile_count(rows, step, tile.size), heads), result)

    def _attend_in_parts(
        self,
        queries: Tensor,
        cache: Tensor,
        kv_head_of: Tensor,
        rows: Rows[Tensor],
        how: Attending,
        paged: Callable[[Kernel, Row, Register], Paged],
    ) -> Tensor:
        """Of the rows with few tokens. The fewer rows there are, the more parts each has."""
        kernel, caller, (_, step, heads, head_dim) = Kernel(), queries.code, queries.shape
        kv_heads, batch = static(cache.shape[2]), caller.index(rows.offsets.shape[0])
        sharing = static(blocks(heads, kv_heads))
        most = heads_per_workgroup(sharing, max(static(head_dim), how.value_width))
        bundles = static(blocks(sharing, most))
        count = (batch + (static(blocks(MOST_PARTS, kv_heads * bundles)) - 1)) // batch
        tokens = (caller.index(step) + 1 - batch).min(FEW_TOKENS).max(1)
        parts = caller.fresh_tensor((rows.offsets.shape[0], tokens, heads, count, how.value_width + 2), "f32")
        code, (kv_head, bundle) = kernel.code, kernel.workgroup(0).unravel((kv_heads, bundles))
        row = row_numbered(kernel, rows, step, kernel.workgroup(2))
        attention = ShortAttention(paged(kernel, row, kv_head), kernel.buffer(parts), most)
        listed = kernel.scratch([static(heads)], "i32")

        def note(head: Register, found: list[Register]) -> list[Register]:
            listed[found[0],] = head.cast("index_cast", "i32")
            is_own = kernel.buffer(kv_head_of)[head,].to_index().compare("eq", kv_head)
            return [(found[0] + 1).where(is_own, found[0])]

        (own,) = code.loop(0, heads, 1, note, [code.index(0)])
        with (
            code.when(row.count.compare("ule", FEW_TOKENS)),
            code.each(bundle * most, own, bundles * most) as head,  # ranks may hold unequal groups
            code.each(0, row.count) as token,
        ):
            attention.attend(
                token, lambda at: listed[head + at,].to_index(), (own - head).min(most), kernel.workgroup(1)
            )
        return self._executables.launch("attend_in_parts", kernel, (kv_heads * bundles, count, batch), parts)
