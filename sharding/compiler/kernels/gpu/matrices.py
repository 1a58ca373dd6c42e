"""The operands of matmuls, wherever they lie: activations, weights in any format, and cached keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.gpu.workgroup import WIDEST_ACCESS, Workgroup, bytes_of
from sharding.compiler.kernels.weight_parts import Run, WeightParts
from sharding.compiler.mlir import Register, Size


@dataclass(frozen=True)
class Matrix:
    """A matmul sums along its depth."""

    kernel: Workgroup
    rows: Size
    depth: Size
    read: Callable[
        [Register, Register, int], Register
    ]  # from a row and a depth, so many neighbours in memory
    lies_by_rows: bool = False  # those neighbours are in different rows
    run: int = 8  # how many of them one access can take
    packed: int = 1  # how many along the depth share a stored word

    def patch(
        self, row: Register, at: Register, height: int, width: int, stride: int
    ) -> list[list[Register]]:
        """Scalars, row by row. It starts at multiples of its sizes, within steps of `stride` along the depth.

        Past the depth they are zero. Past the last row they are those of another.
        """
        along, size = (height, self.rows) if self.lies_by_rows else (width, self.depth)
        lanes = self.kernel.run_of(along, size, self.run)
        down, across = (lanes, 1) if self.lies_by_rows else (1, lanes)
        is_ragged = isinstance(self.depth, Register) or self.depth % stride
        patch: list[list[Register]] = [[] for _ in range(height)]
        for top in range(0, height, down):
            own = (row + top).min(self.rows - down)
            for place in (at + it for it in range(0, width, across)):
                values = self.read(own, place.min(self.depth - across) if is_ragged else place, lanes)
                if is_ragged:
                    values = values.where(place.compare("ult", self.depth), 0)
                for lane, value in enumerate(values.elements()):
                    patch[top + lane // across].append(value)
        return patch


def weight_matrix(kernel: Workgroup, weight: WeightParts, expert: Sequence[Register]) -> Matrix:
    """Its rows are the outputs. A quantized one is expanded in the registers of the thread that reads it."""
    parts = {role: kernel.buffer(part) for role, part in weight.parts.items()}
    # A window may start anywhere among the stored rows.
    readable = {
        role: Buffer(**vars(it)) if weight.window and weight.part("values").transposed else it
        for role, it in parts.items()
    }
    order, values = -1 if weight.transposed else 1, weight.part("values")

    def read(output: Register, at: Register, lanes: int) -> Register:
        indices = (*expert, *(output, at)[::order])
        if not weight.quantization:
            return parts["values"].run(indices, lanes)
        return weight.read(Run(indices, lanes if lanes > 1 else 0, lanes), readable)

    side_by_side = values.per_word if values.along == weight.axis else 1
    run = max(1, WIDEST_ACCESS // bytes_of(parts["values"].stored)) * side_by_side
    outputs, inputs = map(kernel.size, weight.shape[-2:][::order])
    return Matrix(kernel, outputs, inputs, read, weight.lies_by_outputs, run, values.per_word // side_by_side)
