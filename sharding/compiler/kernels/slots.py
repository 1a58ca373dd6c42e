"""Reading and writing the slots of `per_row` state."""

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task, lanes_along
from sharding.compiler.mlir import Register, Tensor, static


def read(kernels: Kernels, state: Tensor, slots: Tensor, start: Tensor) -> list[Tensor]:
    """It passes the state on as if it had changed it: with one user at a time, IREE never copies that."""
    values = state.code.fresh_tensor((slots.shape[0], *state.shape[1:]), state.element)
    lanes = lanes_along(kernels, static(state.shape[-1]))

    def copy(kernel: Kernel, row: Register, *indices: Register) -> None:
        at = (*indices[:-1], indices[-1] * (lanes or 1))
        held = kernel.buffer(state).vector((kernel.buffer(slots)[row,].to_index(), *at), lanes)
        kernel.buffer(values)[row, *at] = held.where(kernel.buffer(start)[row,].compare("sgt", 0), 0)

    shape = (*values.shape[:-1], static(state.shape[-1]) // (lanes or 1))
    return kernels.for_each(Task("read_slots", shape, copy, [state, values], state, lanes or 1))


def write(kernels: Kernels, state: Tensor, slots: Tensor, values: Tensor) -> Tensor:
    lanes = lanes_along(kernels, static(state.shape[-1]))

    def copy(kernel: Kernel, row: Register, *indices: Register) -> None:
        at = (*indices[:-1], indices[-1] * (lanes or 1))
        slot = kernel.buffer(slots)[row,].to_index()
        kernel.buffer(state)[slot, *at] = kernel.buffer(values).vector((row, *at), lanes)

    shape = (*values.shape[:-1], static(state.shape[-1]) // (lanes or 1))
    return kernels.for_each(Task("write_slots", shape, copy, [state], state, lanes or 1))[0]
