"""The CPU's kernels, and the grids of workgroups that they run on."""

from collections.abc import Sequence

from sharding.compiler.kernels.cpu_attention import Attention, queries_per_tile
from sharding.compiler.kernels.cpu_products import Product, block_size
from sharding.compiler.kernels.executable import Buffer, Executables, VectorUnit, blocks, scratch, workgroup
from sharding.compiler.kernels.interface import Rows, Scoring
from sharding.compiler.mlir import Code, Size, Tensor, Value, static
from sharding.compiler.stored import Stored
from sharding.models.paging import PAGE_SIZE

ROWS_PER_WORKGROUP = 132  # a multiple of every tile's height
CHOICES_PER_SCAN = 1024


class CpuKernels:
    def __init__(self, unit: VectorUnit) -> None:
        self._unit = unit
        self._executables = Executables()

    def definitions(self) -> list[str]:
        return list(self._executables.texts.values())

    def project(self, x: Tensor, weight: Stored) -> Tensor:
        block = block_size(weight, self._unit)
        outputs = weight.shape[1 if weight.transposed else 0]
        # With the number of outputs as an argument, all weights of one row length share a kernel.
        shared = x.code.index(outputs) if weight.quantization is None and not weight.transposed else outputs
        parts = [
            (part, (shared, *part.shape[1:]) if shared != outputs else part.shape)
            for part in weight.parts.values()
        ]

        def body(code: Code, x: Buffer, *rest: Buffer) -> None:
            product = self._product(code, weight, (), x, rest)
            first = workgroup(code, 1) * ROWS_PER_WORKGROUP
            product.multiply(
                (code.index(x.shape[0]) - first).min(ROWS_PER_WORKGROUP), lambda at: (first + at,) * 2
            )

        grid = (blocks(outputs, block), blocks(x.shape[0], ROWS_PER_WORKGROUP), 1)
        result = x.code.fresh_tensor((x.shape[0], outputs), "f32")
        rows = x.code.index(x.shape[0])
        return self._executables.dispatch(
            "project", body, grid, [(x, (rows, x.shape[1])), *parts], (result, (rows, shared))
        )

    def project_by_expert(self, x: Tensor, chosen: Tensor, weight: Stored, shared_by: int) -> Tensor:
        def body(code: Code, x: Buffer, chosen: Buffer, *rest: Buffer) -> None:
            expert, own = workgroup(code, 1), scratch(code, [CHOICES_PER_SCAN], "i32")
            product = self._product(code, weight, (expert,), x, rest)

            def note(choice: Value, found: list[Value]) -> list[Value]:
                own[found[0],] = choice.cast("index_cast", "i32")
                return [(found[0] + 1).where(chosen[choice,].to_index().compare("eq", expert), found[0])]

            with code.each(0, chosen.shape[0], CHOICES_PER_SCAN) as first:
                (count,) = code.loop(
                    first, (first + CHOICES_PER_SCAN).min(chosen.shape[0]), 1, note, [code.index(0)]
                )
                product.multiply(count, lambda at: (own[at,].to_index() // shared_by, own[at,].to_index()))

        experts, outputs, _ = weight.shape
        grid = (blocks(outputs, block_size(weight, self._unit)), experts, 1)
        result = x.code.fresh_tensor((chosen.shape[0], outputs), "f32")
        operands = _as_shaped([x, chosen, *weight.parts.values()])
        return self._executables.dispatch("experts", body, grid, operands, (result, result.shape))

    def _product(
        self, code: Code, weight: Stored, expert: tuple[Value, ...], x: Buffer, rest: Sequence[Buffer]
    ) -> Product:
        *parts, result = rest
        block = block_size(weight, self._unit)
        first = workgroup(code, 0) * block
        by_role = dict(zip(weight.parts, parts, strict=True))
        return Product(
            code, self._unit, weight, by_role, expert, x, result, first, (first + block).min(result.shape[1])
        )

    def write_cache(self, cache: Tensor, keys: Tensor, values: Tensor, rows: Rows) -> Tensor:
        batch, length, heads, head_dim = keys.shape

        def body(
            code: Code,
            cache: Buffer,
            keys: Buffer,
            values: Buffer,
            start: Buffer,
            count: Buffer,
            table: Buffer,
        ) -> None:
            row, first = workgroup(code, 1), workgroup(code, 0) * PAGE_SIZE
            with code.each(first, (first + PAGE_SIZE).min(count[row,].to_index())) as token:
                position = start[row,].to_index() + token
                page = table[row, position // PAGE_SIZE].to_index()
                with code.each(0, heads) as head:
                    for half, source in enumerate((keys, values)):
                        stored = source.vector((row, token, head, 0), static(head_dim))
                        cache[page, half, head, position % PAGE_SIZE, 0] = stored

        operands = _as_shaped([cache, keys, values, rows.start, rows.count, rows.page_table])
        grid = (blocks(length, PAGE_SIZE), batch, 1)
        return self._executables.dispatch("write_cache", body, grid, operands, (cache, cache.shape))

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, scoring: Scoring
    ) -> Tensor:
        batch, length, heads, head_dim = queries.shape
        tile = queries_per_tile(self._unit)

        def body(code: Code, *buffers: Buffer) -> None:
            queries, cache, kv_head_of, start, count, table, result = buffers
            row, head = workgroup(code, 2), workgroup(code, 1)
            where = (row, head, kv_head_of[head,].to_index(), start[row,].to_index())
            attention = Attention(
                code, self._unit, scoring, static(head_dim), queries, cache, table, result, *where
            )
            attention.attend(workgroup(code, 0) * tile, count[row,].to_index())

        operands = _as_shaped([queries, cache, kv_head_of, rows.start, rows.count, rows.page_table])
        result = queries.code.fresh_tensor(queries.shape, queries.element)
        grid = (blocks(length, tile), heads, batch)
        return self._executables.dispatch("attend", body, grid, operands, (result, result.shape))


def _as_shaped(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Sequence[Size]]]:
    return [(tensor, tensor.shape) for tensor in tensors]
