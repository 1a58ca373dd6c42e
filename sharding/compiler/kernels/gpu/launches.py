"""The kernels for any GPU. Each thread computes one result, and none relies on a subgroup's size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sharding.compiler.kernels.executable import Executables, Kernel, blocks
from sharding.compiler.kernels.formula import Formula, Place, Reader
from sharding.compiler.kernels.gpu import ONE_SUBMISSION
from sharding.compiler.kernels.interface import Attending, Rows, Task, multiply_with_linalg
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.paging import PAGE_SIZE

THREADS = 64  # of a workgroup
WORKGROUPS_ACROSS = 32768  # Vulkan allows few in one dimension of a grid

_AS_WRITTEN = (
    "attributes {translation_info = #iree_codegen.translation_info<"
    f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{THREADS}, 1, 1]>}}"
)


class GpuKernels:
    lanes = 1
    threads_per_row = 32

    def __init__(self, has_tuned_products: bool) -> None:
        self._has_tuned_products = has_tuned_products  # IREE does, for this kind of GPU
        self._executables = Executables(attributes=_AS_WRITTEN)

    def definitions(self) -> str:
        return ONE_SUBMISSION + self._executables.text()

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        kernel = _new_kernel(result)
        with _each_element(kernel, formula.shape) as indices:
            for start, stop in Reader(kernel, 0).sections_of(formula):
                inside = indices[-1].compare("uge", start) & indices[-1].compare("ult", stop)
                with kernel.code.when(inside), kernel.code.postponed():
                    kernel.buffer(result)[indices] = Reader(kernel, 0).read(formula, Place(indices, 0, start))
        return self._executables.launch("elements", kernel, _grid(result, formula.shape), result)

    def for_each(self, task: Task) -> list[Tensor]:
        kernel = _new_kernel(task.results[0])
        with _each_element(kernel, task.shape) as indices:
            task.body(kernel, *indices)
        grid = _grid(task.results[0], task.shape)
        return self._executables.launch_many(task.label, kernel, grid, task.results, task.updated)

    def project(self, x: Tensor, weight: WeightParts) -> Tensor:
        shape = (x.shape[0], weight.outputs)
        if weight.quantization or not self._has_tuned_products:
            return self._fill(
                "project", x, shape, lambda kernel, row, output: _dot(kernel, x, row, weight, [output])
            )
        formula, operands = "mk,kn->mn" if weight.transposed else "mk,nk->mn", [x, weight.parts["values"]]
        return x.code.einsum(formula, operands, shape, "f32", lambda _, a, b, total: total + a * b.to_f32())

    def multiply_batches(self, left: Tensor, right: Tensor) -> Tensor:
        if self._has_tuned_products or left.element.startswith("i"):
            return multiply_with_linalg(left, right)

        def product(kernel: Kernel, batch: Register, row: Register, column: Register) -> Register:
            a, b = kernel.buffer(left), kernel.buffer(right)
            return kernel.code.sum(a.shape[2], lambda at: a[batch, row, at] * b[batch, at, column])

        return self._fill("multiply", left, (*left.shape[:2], right.shape[2]), product)

    def project_by_expert(self, x: Tensor, chosen: Tensor, weight: WeightParts, shared_by: int) -> Tensor:
        def product(kernel: Kernel, choice: Register, output: Register) -> Register:
            expert = kernel.buffer(chosen)[choice,].max(0).to_index()
            return _dot(kernel, x, choice // shared_by, weight, [expert, output])

        return self._fill("experts", x, (chosen.shape[0], weight.outputs), product)

    def write_cache(self, cache: Tensor, planes: Sequence[Tensor], rows: Rows) -> Tensor:
        kernel, keys = _new_kernel(cache), planes[0]
        with _each_element(kernel, keys.shape) as (row, token, head, dim):
            position, is_real = _position(kernel, rows, row, token)
            with kernel.code.when(is_real):
                page = kernel.buffer(rows.page_table)[row, position // PAGE_SIZE].to_index()
                for plane, source in enumerate(planes):
                    stored = kernel.buffer(source)[row, token, head, dim]
                    kernel.buffer(cache)[page, plane, head, position % PAGE_SIZE, dim] = stored
        return self._executables.launch("write_cache", kernel, _grid(keys, keys.shape), cache, in_place=True)

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, how: Attending
    ) -> Tensor:
        """First every score that the page table allows for, then the values with a running softmax."""
        batch, length, heads, head_dim = queries.shape
        pairs = (batch, length, heads, queries.code.product([rows.page_table.shape[1], PAGE_SIZE]))

        def held(
            kernel: Kernel, plane: int, row: Register, head: Register, key: Register, dim: Register
        ) -> Register:
            page = kernel.buffer(rows.page_table)[row, key // PAGE_SIZE].to_index()
            return kernel.buffer(cache)[
                page, plane, kernel.buffer(kv_head_of)[head,].to_index(), key % PAGE_SIZE, dim
            ]

        def score(kernel: Kernel, row: Register, token: Register, head: Register, key: Register) -> Register:
            asked, (position, _) = kernel.buffer(queries), _position(kernel, rows, row, token)
            product = kernel.code.sum(
                head_dim, lambda dim: asked[row, token, head, dim] * held(kernel, 0, row, head, key, dim)
            )
            return how.score(
                product,
                position.cast("index_cast", "i32"),
                key.cast("index_cast", "i32"),
                how.bias(kernel, head, key),
            )

        def mix(kernel: Kernel, row: Register, token: Register, head: Register, dim: Register) -> Register:
            def add_key(key: Register, running: list[Register]) -> list[Register]:
                own = kernel.buffer(scores)[row, token, head, key]
                highest = running[0].max(own)
                share, fading = (own - highest).exp(), (running[0] - highest).exp()
                value = held(kernel, static(cache.shape[1]) - 1, row, head, key, dim + how.value_start)
                return [highest, running[1] * fading + share, running[2] * fading + share * value]

            position, is_real = _position(kernel, rows, row, token)
            oldest, nothing = (
                how.oldest(position),
                [*how.before_any_key(kernel, head), kernel.code.constant(0, "f32")],
            )
            _, total, mixed = kernel.code.loop(oldest, (position + 1).where(is_real, 0), 1, add_key, nothing)
            return (mixed / total).where(is_real, 0)

        scores = self._fill("score", queries, pairs, score)
        return self._fill("mix", queries, (batch, length, heads, how.value_width), mix, queries.element)

    def _fill(
        self,
        label: str,
        beside: Tensor,
        shape: Sequence[Size],
        body: Callable[..., Register],
        element: str = "f32",
    ) -> Tensor:
        kernel, result = _new_kernel(beside), beside.code.fresh_tensor(shape, element)
        with _each_element(kernel, shape) as indices:
            kernel.buffer(result)[indices] = body(kernel, *indices)
        return self._executables.launch(label, kernel, _grid(beside, shape), result)


def _new_kernel(beside: Tensor) -> Kernel:
    # For SPIR-V, an offset that turns out constant no longer fits the buffers' types.
    return Kernel(beside.code.opaque_zero)


def _grid(beside: Tensor, shape: Sequence[Size]) -> tuple[Size, Size]:
    workgroups = beside.code.index(blocks(beside.code.product(shape), THREADS))
    return workgroups.min(WORKGROUPS_ACROSS), blocks(workgroups, WORKGROUPS_ACROSS)


@contextmanager
def _each_element(kernel: Kernel, shape: Sequence[Size]) -> Iterator[tuple[Register, ...]]:
    code, sizes = kernel.code, list(map(kernel.size, shape))
    workgroup = kernel.workgroup(1) * WORKGROUPS_ACROSS + kernel.workgroup(0)
    number = workgroup * THREADS + code.value("gpu.thread_id x", "index")
    with code.when(number.compare("ult", code.product(sizes))):
        yield number.unravel(sizes)


def _position(kernel: Kernel, rows: Rows, row: Register, token: Register) -> tuple[Register, Register]:
    """Where a token stands in its row, and whether it is a real one."""
    start, count = (kernel.buffer(tensor)[row,].to_index() for tensor in (rows.start, rows.count))
    return start + token, token.compare("ult", count)


def _dot(
    kernel: Kernel, x: Tensor, row: Register, weight: WeightParts, output: Sequence[Register]
) -> Register:
    parts = {role: kernel.buffer(part) for role, part in weight.parts.items()}

    def term(at: Register) -> Register:
        return kernel.buffer(x)[row, at] * weight.at(
            [*output[:-1], at, output[-1]] if weight.transposed else [*output, at], parts
        )

    return kernel.code.sum(x.shape[1], term)
