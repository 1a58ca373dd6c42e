"""Hand-scheduled kernels as an IREE executable: buffers in, and a grid of workgroups."""

from __future__ import annotations

from collections.abc import Sequence

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.mlir import Code, Register, Size, Tensor, formals, names


class Kernel:
    """One kernel as it is written. The caller's tensors and sizes become its arguments on first use."""

    def __init__(self, zero: Size = 0) -> None:
        self._zero = zero  # the offset of every buffer within its tensor
        self.attributes = ""  # of its function
        self.code = Code()
        self.sizes: dict[Register, Register] = {}
        self.bindings: dict[Tensor, Register] = {}
        self._buffers: dict[Tensor, Buffer] = {}

    def size(self, size: Size) -> Size:
        if isinstance(size, Register) and size not in self.sizes:
            self.sizes[size] = self.code.fresh("index")
        return self.sizes[size] if isinstance(size, Register) else size

    def buffer(self, tensor: Tensor, shape: Sequence[Size] | None = None) -> Buffer:
        """The tensor's memory. With a `shape` whose sizes are values, the kernel serves any such sizes."""
        if tensor not in self._buffers:
            code, sizes = self.code, tuple(map(self.size, shape or tensor.shape))
            self.bindings[tensor] = binding = code.fresh("!stream.binding")
            self._buffers[tensor] = buffer = Buffer(code, code.fresh("").name, sizes, tensor.element)
            dynamic = names(size for size in sizes if isinstance(size, Register))
            offset = code.index(self.size(self._zero))
            code.at_entry(
                f"{buffer.name} = stream.binding.subspan {binding.name}[{offset.name}]"
                f" : !stream.binding -> {buffer.type}{f'{{{dynamic}}}' if dynamic else ''}"
            )
        return self._buffers[tensor]

    def scratch(self, shape: Sequence[int], element: str) -> Buffer:
        buffer = Buffer(self.code, self.code.fresh("").name, tuple(shape), element, is_bound=False)
        properties = "<{alignment = 64, operandSegmentSizes = array<i32: 0, 0>}>"
        self.code.at_entry(f'{buffer.name} = "memref.alloca"() {properties} : () -> {buffer.type}')
        return buffer

    def workgroup(self, axis: int) -> Register:
        return self.code.value(f"stream.dispatch.workgroup.id[{axis}] : index", "index")


def blocks(size: Size, block: int) -> Size:
    return (size + (block - 1)) // block


class Executables:
    """All the kernels of a module; equal ones are kept once."""

    def __init__(self, together: str = "") -> None:
        self._together = together  # the name of one executable for all, which compiles faster than many
        self._kernels: dict[str, str] = {}  # the text after a kernel's name, to that name

    def launch(
        self, label: str, kernel: Kernel, grid: Sequence[Size], result: Tensor, in_place: bool = False
    ) -> Tensor:
        """Run the kernel on a grid of workgroups. It writes `result`, which it also reads if `in_place`."""
        return self.launch_many(label, kernel, grid, [result], result if in_place else None)[0]

    def launch_many(
        self,
        label: str,
        kernel: Kernel,
        grid: Sequence[Size],
        results: Sequence[Tensor],
        updated: Tensor | None,
    ) -> list[Tensor]:
        """With several results, of which `updated` exists already and is changed in place."""
        made = [tensor for tensor in results if tensor is not updated]
        operands = [tensor for tensor in kernel.bindings if tensor not in made]
        taken = [*map(kernel.bindings.__getitem__, operands), *kernel.sizes.values()]
        taken += map(kernel.bindings.__getitem__, made)
        text = f"({formals(taken)}) {kernel.attributes} {{\n{kernel.code.text()}\n  return\n}}"
        name = self._kernels.setdefault(text, f"{label}{len(self._kernels)}")
        caller = results[0].code
        workload = names(map(caller.index, [*grid, 1, 1][:3]))
        signature = ", ".join([*(tensor.sized_type for tensor in operands), *["index"] * len(kernel.sizes)])
        returns = ", ".join(f"{it.name} as " * (it is updated) + it.sized_type for it in results)
        arguments = names([*operands, *kernel.sizes])
        call = f"flow.dispatch @{self._together or name}::@{name}[{workload}]({arguments})"
        given = [caller.fresh_tensor(it.shape, it.element) for it in results]
        caller.line(f"{names(given)} = {call} : ({signature}) -> ({returns})")
        return given

    def text(self) -> str:
        groups: dict[str, list[tuple[str, str]]] = {}
        for text, name in self._kernels.items():
            groups.setdefault(self._together or name, []).append((name, text))
        grid = "(%x: index, %y: index, %z: index) -> (index, index, index)"
        count = f"workgroups{grid} {{\n  stream.return %x, %y, %z : index, index, index\n}}"
        lines = []
        for group, kernels in groups.items():
            lines.append(f"stream.executable private @{group} {{")
            lines += (f"stream.executable.export public @{name} {count}" for name, _ in kernels)
            lines += ["builtin.module {", *(f"func.func @{name}{text}" for name, text in kernels), "}", "}"]
        return "\n".join(lines)
