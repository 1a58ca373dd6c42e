"""The GPU's kernels, and the grids of workgroups that they run on.

Where the best kernel depends on a size, all are launched, and those that are not wanted get an empty grid.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from sharding.compiler.kernels.executable import Executables, blocks
from sharding.compiler.kernels.formula import Formula, Operand
from sharding.compiler.kernels.gpu import attention, formulas
from sharding.compiler.kernels.gpu.cards import MOST_BUFFERS, Card
from sharding.compiler.kernels.gpu.indexed_attention import ChosenKeys
from sharding.compiler.kernels.gpu.matmul_launches import BUSY, PlainMatmul, into
from sharding.compiler.kernels.gpu.projection import Projection
from sharding.compiler.kernels.gpu.whole_attention import AllKeys
from sharding.compiler.kernels.gpu.workgroup import THREADS, Workgroup, WorkgroupTeam, grid
from sharding.compiler.kernels.held_slots import WHOLE_PAGES, HeldSlots
from sharding.compiler.kernels.interface import Attending, Indexed, Task, Whole, multiply_with_linalg
from sharding.compiler.kernels.rows import row_numbered, row_of_tile, row_of_token, tile_count
from sharding.compiler.kernels.tensor_cores.attention_launches import TiledAttention, fits
from sharding.compiler.kernels.tensor_cores.embedding import Embedded
from sharding.compiler.kernels.tensor_cores.matmul_launches import TiledMatmul
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Code, Register, Size, Tensor, static
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE

FEW_TOKENS = 4  # in a row of up to so many, each token attends by itself
KEYS_PER_PART, MOST_PARTS = 128, 32
_HALVES = ("bf16", "f16")


class GpuKernels:
    """Writes one module's kernels for a GPU."""

    threads_per_row = THREADS

    takes_formulas = False

    def __init__(self, card: Card, embedded: Embedded | None = None) -> None:
        """With `embedded`, Triton's kernels take what tensor cores can do."""
        self._card, self.lanes = card, 1 if card.is_spirv else 4
        # On a card each launch costs microseconds. Vulkan has too few push constants for merged kernels.
        self.merges_launches = not card.is_spirv
        self._executables, self._embedded = Executables(), embedded

    def definitions(self, has_collectives: bool = False) -> str:
        return self._executables.text() + (self._embedded.text() if self._embedded else "")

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
        kernel, workgroups = (
            Workgroup(self._card, THREADS, caller, is_serial=True),
            [blocks(caller.product(shape), THREADS)],
        )
        sizes, number = list(map(kernel.size, shape)), kernel.number() * THREADS + kernel.thread
        with kernel.code.when(number.compare("ult", kernel.code.product(sizes))):
            yield kernel, number.unravel(sizes), workgroups

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        kernel, count = formulas.write_kernel(self._card, result.code, [(formula, _into_whole(result))])
        return self._launch("rows" if formula.sums_rows else "elements", kernel, [count], result)

    def for_each(self, task: Task) -> list[Tensor]:
        caller = task.results[0].code
        with self._each_element(caller, task.shape) as (kernel, indices, workgroups):
            task.body(kernel, *indices)
        return self._executables.launch_many(
            task.label, kernel, grid(caller, workgroups), task.results, task.updated
        )

    def for_each_team(self, task: Task) -> list[Tensor]:
        caller = task.results[0].code
        kernel = Workgroup(self._card, formulas.MOST_THREADS, caller)
        with kernel.one_of(task.shape) as indices:
            task.body(kernel, WorkgroupTeam(kernel), *indices)
        return self._executables.launch_many(
            task.label, kernel, grid(caller, task.shape), task.results, task.updated
        )

    def attend_to_chosen(self, given: Indexed) -> list[Tensor]:
        if tiled := self._on_tensor_cores(given.queries, given.value_width):
            return tiled.attend_to_chosen(given)
        caller, results = given.queries.code, given.results()
        blocked = attention.Blocked(given.value_width)
        kernel = Workgroup(self._card, blocked.threads, caller)
        tiles = blocks(given.most_heads, blocked.queries), blocks(given.value_width, blocked.piece)
        shape = (given.queries.shape[1], given.cache.shape[2], *tiles)
        with kernel.one_of(shape) as (index, kv_head, tile, piece):
            keys = ChosenKeys(kernel, given, index, kv_head)
            stores = (into(kernel, it, lambda head: (0, index, keys.first_head + head)) for it in results)
            with kernel.code.when((tile * blocked.queries).compare("ult", keys.count)):
                blocked.attend(keys, tile * blocked.queries, piece * blocked.piece, *stores)
        return self._executables.launch_many("attend_to_chosen", kernel, grid(caller, shape), results, None)

    def attend_to_all(self, given: Whole) -> Tensor:
        if tiled := self._on_tensor_cores(given.queries, given.values.shape[3]):
            return tiled.attend_to_all(given)
        result, (batch, heads, length, _) = given.result(), given.queries.shape
        blocked = attention.Blocked(static(result.shape[3]))
        kernel = Workgroup(self._card, blocked.threads, result.code)
        shape = (batch, heads, blocks(length, blocked.queries), blocks(blocked.value_width, blocked.piece))
        with kernel.one_of(shape) as (item, head, tile, piece):
            blocked.attend(
                AllKeys(kernel, given, item, head),
                tile * blocked.queries,
                piece * blocked.piece,
                into(kernel, result, lambda query: (item, head, query)),
            )
        return self._launch("attend_to_all", kernel, shape, result)

    def project(self, given: Projection) -> list[Tensor]:
        plain = PlainMatmul(self._card, self._executables, given)
        is_thin = plain.is_thin() if len(given.x.shape) == 2 else None
        results = plain.multiply_thinly(is_thin) if is_thin else given.results()
        members = plain.list_members(is_thin.compare("eq", 0)) if is_thin else None
        if self._embedded and given.x.element in _HALVES:
            return TiledMatmul(self._embedded, given, members).launch(results, is_thin)
        return plain.multiply_tiles(results, is_thin, members)

    def linear(self, x: Operand, weight: WeightParts, element: str = "f32") -> Tensor:
        assert isinstance(x, Tensor)
        return self.project(Projection(x, (weight,), element))[0]

    def batch_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if left.element.startswith("i"):
            return multiply_with_linalg(left, right)
        return self.project(Projection(left, (WeightParts.of(right).transpose(),), "f32"))[0]

    def linear_by_expert(
        self, x: Operand, chosen: Tensor, weight: WeightParts, shared_by: int, element: str = "f32"
    ) -> Tensor:
        assert isinstance(x, Tensor)
        return self.project(Projection(x, (weight,), element, chosen=chosen, shared_by=shared_by))[0]

    def write_cache(
        self, cache: Tensor, planes: Sequence[Operand], rows: Rows[Tensor], held: HeldSlots = WHOLE_PAGES
    ) -> Tensor:
        return self.write_cache_and_evaluate(cache, planes, rows, held)[0]

    def write_cache_and_evaluate(
        self, cache: Tensor, planes: Sequence[Operand], rows: Rows[Tensor], held: HeldSlots, *others: Formula
    ) -> list[Tensor]:
        """The cache, and then the other formulas' tensors, from one launch."""

        def store(plane: int, kernel: Workgroup, indices: tuple[Size, ...], values: Register) -> None:
            _, index, head, column = indices
            row, token = row_of_token(kernel, rows, planes[0].shape[1], kernel.code.index(index))
            position = row.start + token
            with kernel.code.when(token.compare("ult", row.count) & held.holds(kernel, position)):
                page = kernel.buffer(rows.table)[row.number, position // PAGE_SIZE].to_index()
                kernel.buffer(cache)[page, plane, head, held.slot(kernel, position), column] = values

        results = [cache.code.fresh_tensor(it.shape, it.element) for it in others]
        jobs: list[tuple[Formula, formulas.Store]] = [
            (it if isinstance(it, Formula) else Formula.of(it), partial(store, plane))
            for plane, it in enumerate(planes)
        ]
        jobs += zip(others, map(_into_whole, results), strict=True)
        kernel, count = formulas.write_kernel(self._card, cache.code, jobs)
        if len(kernel.bindings) > MOST_BUFFERS:
            apart = [self.evaluate(it, cache.code.fresh_tensor(it.shape, it.element)) for it, _ in jobs]
            return [self.write_cache(cache, apart[: len(planes)], rows, held), *apart[len(planes) :]]
        return self._executables.launch_many(
            "write_cache", kernel, grid(cache.code, [count]), [cache, *results], cache
        )

    def _on_tensor_cores(self, queries: Tensor, value_width: Size) -> TiledAttention | None:
        suits = queries.element in _HALVES and fits(queries, value_width)
        return TiledAttention(self._embedded) if self._embedded and suits else None

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows[Tensor], how: Attending
    ) -> Tensor:
        """The short rows of a step go token by token, and the long ones in tiles."""
        given, (_, step, heads, _) = attention.Operands(queries, cache, kv_head_of, rows, how), queries.shape
        if tiled := self._on_tensor_cores(queries, how.value_width):
            return tiled.attend(given)
        longest = queries.code.index(step) + 1 - rows.offsets.shape[0]  # that a row can be
        result = self._attend_by_token(given, longest.min(FEW_TOKENS))
        blocked = attention.Blocked(how.value_width)
        kernel = Workgroup(self._card, blocked.threads, queries.code)
        shape = (tile_count(rows, step, blocked.queries), heads, blocks(how.value_width, blocked.piece))
        with kernel.one_of(shape) as (tile, head, piece):
            row, first = row_of_tile(kernel, rows, step, blocked.queries, tile)

            def store_log(token: Register, _: Register, logarithm: Register) -> None:
                kernel.buffer(result)[0, row.offset + token, head, how.value_width] = logarithm

            blocked.attend(
                attention.Head(kernel, given, row, head),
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
                attention.Head(kernel, given, row, head),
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


def _into_whole(result: Tensor) -> formulas.Store:
    return lambda kernel, indices, values: kernel.buffer(result).__setitem__(indices, values)
