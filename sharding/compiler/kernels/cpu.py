"""The CPU's kernels, and the grids of workgroups that they run on."""

from collections.abc import Sequence

from sharding.compiler.kernels.cpu_attention import Attention, queries_per_tile
from sharding.compiler.kernels.cpu_products import Product, block_size
from sharding.compiler.kernels.executable import Executables, Kernel, VectorUnit, blocks
from sharding.compiler.kernels.interface import Rows, Scoring
from sharding.compiler.mlir import Size, Tensor, Value, static
from sharding.compiler.stored import Stored
from sharding.models.paging import PAGE_SIZE

ROWS_PER_WORKGROUP = 132  # a multiple of every tile's height
CHOICES_PER_SCAN = 1024


class CpuKernels:
    def __init__(self, unit: VectorUnit) -> None:
        self.unit = unit
        self.executables = Executables(together="kernels")

    def definitions(self) -> str:
        return self.executables.text()

    def project(self, x: Tensor, weight: Stored) -> Tensor:
        kernel, caller = Kernel(), x.code
        outputs = weight.shape[1 if weight.transposed else 0]
        result = caller.fresh_tensor((x.shape[0], outputs), "f32")
        if weight.quantization is None and not weight.transposed and static(outputs) >= self.unit.lanes:
            # With the number of outputs as an argument, all weights of one row length share a kernel.
            kernel.buffer(weight.parts["values"], (caller.index(outputs), weight.shape[1]))
            kernel.buffer(result, (x.shape[0], caller.index(outputs)))
        product = self._product(kernel, weight, (), x, result)
        first = kernel.workgroup(1) * ROWS_PER_WORKGROUP
        count = (kernel.code.index(kernel.size(x.shape[0])) - first).min(ROWS_PER_WORKGROUP)
        product.multiply(count, lambda at: (first + at,) * 2)
        grid = (blocks(outputs, block_size(weight, self.unit)), blocks(x.shape[0], ROWS_PER_WORKGROUP))
        return self.executables.launch("project", kernel, grid, result)

    def project_by_expert(self, x: Tensor, chosen: Tensor, weight: Stored, shared_by: int) -> Tensor:
        """A workgroup gathers the rows that chose its expert, so an expert that none chose is never read."""
        kernel, (experts, outputs, _) = Kernel(), weight.shape
        code, expert, choices = kernel.code, kernel.workgroup(1), kernel.buffer(chosen)
        result = x.code.fresh_tensor((chosen.shape[0], outputs), "f32")
        product = self._product(kernel, weight, (expert,), x, result)
        own = kernel.scratch([CHOICES_PER_SCAN], "i32")

        def note(choice: Value, found: list[Value]) -> list[Value]:
            own[found[0],] = choice.cast("index_cast", "i32")
            return [(found[0] + 1).where(choices[choice,].to_index().compare("eq", expert), found[0])]

        with code.each(0, choices.shape[0], CHOICES_PER_SCAN) as first:
            last = (first + CHOICES_PER_SCAN).min(choices.shape[0])
            (count,) = code.loop(first, last, 1, note, [code.index(0)])
            product.multiply(count, lambda at: (own[at,].to_index() // shared_by, own[at,].to_index()))
        return self.executables.launch(
            "experts", kernel, (blocks(outputs, block_size(weight, self.unit)), experts), result
        )

    def _product(
        self, kernel: Kernel, weight: Stored, expert: tuple[Value, ...], x: Tensor, result: Tensor
    ) -> Product:
        block, target = block_size(weight, self.unit), kernel.buffer(result)
        first = kernel.workgroup(0) * block
        parts = {role: kernel.buffer(part) for role, part in weight.parts.items()}
        last = (first + block).min(target.shape[1])
        return Product(kernel.code, self.unit, weight, parts, expert, kernel.buffer(x), target, first, last)

    def write_cache(self, cache: Tensor, keys: Tensor, values: Tensor, rows: Rows) -> Tensor:
        kernel, (batch, length, heads, head_dim) = Kernel(), keys.shape
        code, row, first = kernel.code, kernel.workgroup(1), kernel.workgroup(0) * PAGE_SIZE
        start, count = _of_row(kernel, row, [rows.start, rows.count])
        with code.each(first, (first + PAGE_SIZE).min(count)) as token, code.each(0, heads) as head:
            page = kernel.buffer(rows.page_table)[row, (start + token) // PAGE_SIZE].to_index()
            for half, source in enumerate((keys, values)):
                stored = kernel.buffer(source).vector((row, token, head, 0), static(head_dim))
                kernel.buffer(cache)[page, half, head, (start + token) % PAGE_SIZE, 0] = stored
        return self.executables.launch(
            "write_cache", kernel, (blocks(length, PAGE_SIZE), batch), cache, in_place=True
        )

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, scoring: Scoring
    ) -> Tensor:
        kernel, (batch, length, heads, head_dim) = Kernel(), queries.shape
        tile, row, head = queries_per_tile(self.unit), kernel.workgroup(2), kernel.workgroup(1)
        result = queries.code.fresh_tensor(queries.shape, queries.element)
        start, count = _of_row(kernel, row, [rows.start, rows.count])
        attention = Attention(
            kernel,
            self.unit,
            scoring,
            static(head_dim),
            queries=kernel.buffer(queries),
            cache=kernel.buffer(cache),
            page_table=kernel.buffer(rows.page_table),
            result=kernel.buffer(result),
            row=row,
            head=head,
            kv_head=kernel.buffer(kv_head_of)[head,].to_index(),
            start=start,
        )
        attention.attend(kernel.workgroup(0) * tile, count)
        return self.executables.launch("attend", kernel, (blocks(length, tile), heads, batch), result)


def _of_row(kernel: Kernel, row: Size, tensors: Sequence[Tensor]) -> list[Value]:
    return [kernel.buffer(tensor)[row,].to_index() for tensor in tensors]
