"""The CPU's kernels, and the grids of workgroups that they run on."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sharding.compiler.kernels.cpu.activations import Activations, lay_out
from sharding.compiler.kernels.cpu.attention import Attention, queries_per_tile
from sharding.compiler.kernels.cpu.collectives import define_collectives
from sharding.compiler.kernels.cpu.indexed_attention import attend_to_chosen, heads_per_tile
from sharding.compiler.kernels.cpu.matmul import Matmul
from sharding.compiler.kernels.cpu.packing import PackedWeight, choose_packing
from sharding.compiler.kernels.cpu.panels import panel_width
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.executable import Executables, Kernel, blocks
from sharding.compiler.kernels.formula import Formula, Place, Reader
from sharding.compiler.kernels.interface import Attending, Indexed, Task, Team, multiply_with_linalg
from sharding.compiler.kernels.rows import row_of_tile, tile_count
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE

ROWS_PER_WORKGROUP = 264  # a multiple of every tile's height
WORKGROUPS = 16  # that a matmul aims at
OUTPUTS_PER_WORKGROUP = 256
CHOICES_PER_SCAN = 1024
ELEMENTS_PER_WORKGROUP = 16384
TYPICAL_ROW = 256  # of a dynamic length


class CpuKernels:
    """Writes one module's kernels for a CPU."""

    threads_per_row = 1

    def __init__(self, unit: VectorUnit) -> None:
        self._unit, self.lanes = unit, unit.lanes
        self._executables = Executables(together="kernels")

    def definitions(self, has_collectives: bool = False) -> str:
        collective = define_collectives(self._executables, self._unit.architecture) if has_collectives else ""
        return f"{self._executables.text()}\n{collective}"

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        """A workgroup takes some rows, and goes along each in vectors."""
        kernel, (*leading, columns) = Kernel(), formula.shape
        code, target = kernel.code, kernel.buffer(result)
        share = max(1, ELEMENTS_PER_WORKGROUP // (columns if isinstance(columns, int) else TYPICAL_ROW))
        first = kernel.workgroup(0) * share

        def store(place: Place, value: Register, nothing: Register) -> Register:
            target[place.indices] = value
            return nothing

        with code.each(first, (first + share).min(code.product(target.shape[:-1]))) as row:
            Reader(kernel, self._unit.lanes).along(
                formula, row.unravel(target.shape[:-1]), store, [code.index(0)] * 2
            )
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
        attend_to_chosen(kernel, given, tile, [kernel.workgroup(axis) for axis in (2, 1, 0)], results)
        grid = (blocks(given.most_heads, tile), given.cache.shape[2], given.queries.shape[1])
        return self._executables.launch_many("attend_to_chosen", kernel, grid, results, None)

    def linear(self, x: Tensor, weight: WeightParts) -> Tensor:
        kernel = Kernel()
        matmul, results, workgroups = self._matmul(kernel, weight, (), x, x.shape[0])
        first = kernel.workgroup(1) * ROWS_PER_WORKGROUP
        count = (kernel.code.index(kernel.size(x.shape[0])) - first).min(ROWS_PER_WORKGROUP)
        matmul.multiply(count, lambda at: (first + at,) * 2)
        grid = (workgroups, blocks(x.shape[0], ROWS_PER_WORKGROUP))
        return self._executables.launch_many("linear", kernel, grid, results, results[1])[0]

    def batch_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return multiply_with_linalg(left, right)

    def linear_by_expert(self, x: Tensor, chosen: Tensor, weight: WeightParts, shared_by: int) -> Tensor:
        """A workgroup gathers the rows that chose its expert, so an expert that none chose is never read."""
        kernel = Kernel()
        code, expert, choices = kernel.code, kernel.workgroup(1), kernel.buffer(chosen)
        matmul, results, workgroups = self._matmul(kernel, weight, (expert,), x, chosen.shape[0])
        own = kernel.scratch([CHOICES_PER_SCAN], "i32")

        def note(choice: Register, found: list[Register]) -> list[Register]:
            own[found[0],] = choice.cast("index_cast", "i32")
            return [(found[0] + 1).where(choices[choice,].to_index().compare("eq", expert), found[0])]

        with code.each(0, choices.shape[0], CHOICES_PER_SCAN) as first:
            last = (first + CHOICES_PER_SCAN).min(choices.shape[0])
            (count,) = code.loop(first, last, 1, note, [code.index(0)])
            matmul.multiply(count, lambda at: (own[at,].to_index() // shared_by, own[at,].to_index()))
        grid = (workgroups, weight.shape[0])
        return self._executables.launch_many("experts", kernel, grid, results, results[1])[0]

    def _matmul(
        self, kernel: Kernel, weight: WeightParts, expert: tuple[Register, ...], x: Tensor, rows: Size
    ) -> tuple[Matmul, list[Tensor], int]:
        """With its results, and how many workgroups share the outputs."""
        caller, outputs, width = x.code, static(weight.outputs), panel_width(self._unit)
        packing = choose_packing(self._unit, weight, x.element)
        laid_out = Activations(packing, list(map(kernel.buffer, lay_out(self, packing, x))))
        # With the number of outputs as an argument, all weights of one format and row length share a kernel.
        sized = caller.index if outputs >= width else int
        parts = {}
        for role, part in weight.parts.items():
            along = -1 if weight.transposed != weight.part(role).transposed else -2
            shape = list(part.shape)
            shape[along] = sized(static(shape[along])) if weight.window is None else shape[along]
            parts[role] = kernel.buffer(part, shape)
        results = [
            caller.fresh_tensor((rows, size), "f32") for size in (outputs, outputs + width + self.lanes)
        ]
        # As a result that nothing reads, the sums so far would get a place that differs between compilations.
        caller.line(f"{results[1].name} = flow.tensor.empty : {results[1].sized_type}")
        target, partial = (kernel.buffer(it, (rows, sized(static(it.shape[1])))) for it in results)
        share = min(OUTPUTS_PER_WORKGROUP, max(outputs // WORKGROUPS // width * width, width))
        block = kernel.code.index(kernel.size(caller.index(share)))
        first, end = kernel.workgroup(0) * block, kernel.code.index(target.shape[1])
        # The last workgroup takes the rest too, so that no two ever write the same output.
        last = end.where((first + block * 2).compare("ugt", end), first + block)
        words = PackedWeight(packing, weight, parts, expert, math.gcd(outputs, self.lanes))
        matmul = Matmul(kernel, words, laid_out, target, partial, min(outputs, width), first, last)
        return matmul, results, max(1, outputs // share)

    def write_cache(self, cache: Tensor, planes: Sequence[Tensor], rows: Rows[Tensor]) -> Tensor:
        kernel, (_, step, heads, head_dim) = Kernel(), planes[0].shape
        code, (row, first) = kernel.code, row_of_tile(kernel, rows, step, PAGE_SIZE, kernel.workgroup(0))
        with code.each(first, (first + PAGE_SIZE).min(row.count)) as token, code.each(0, heads) as head:
            position = row.start + token
            page = kernel.buffer(rows.table)[row.number, position // PAGE_SIZE].to_index()
            for plane, source in enumerate(planes):
                stored = kernel.buffer(source).vector((0, row.offset + token, head, 0), static(head_dim))
                kernel.buffer(cache)[page, plane, head, position % PAGE_SIZE, 0] = stored
        grid = [tile_count(rows, step, PAGE_SIZE)]
        return self._executables.launch("write_cache", kernel, grid, cache, in_place=True)

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows[Tensor], how: Attending
    ) -> Tensor:
        kernel, (_, step, heads, head_dim) = Kernel(), queries.shape
        tile, head = queries_per_tile(self._unit, max(static(head_dim), how.value_width)), kernel.workgroup(1)
        result = queries.code.fresh_tensor((1, step, heads, how.value_width), queries.element)
        row, first = row_of_tile(kernel, rows, step, tile, kernel.workgroup(0))
        attention = Attention(
            kernel,
            self._unit,
            how,
            static(head_dim),
            tile,
            queries=kernel.buffer(queries),
            cache=kernel.buffer(cache),
            page_table=kernel.buffer(rows.table),
            result=kernel.buffer(result),
            row=row,
            head=head,
            kv_head=kernel.buffer(kv_head_of)[head,].to_index(),
        )
        attention.attend(first)
        return self._executables.launch("attend", kernel, (tile_count(rows, step, tile), heads), result)
