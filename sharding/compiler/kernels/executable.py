"""Hand-scheduled kernels as an IREE executable: buffers in, and a grid of workgroups."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sharding.compiler.mlir import Code, Size, Tensor, Value, names, shaped, static

ROUND_TO_NEAREST = 0x7FFF


@dataclass(frozen=True)
class VectorUnit:
    lanes: int  # of float32
    registers: int


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel reads and writes. Floats of any width come and go as float32."""

    code: Code
    name: str
    shape: tuple[Size, ...]
    element: str
    is_bound: bool = True  # or on the stack

    @property
    def stored(self) -> str:
        # Shifting the bits of a bfloat16 is exact and is what every vector unit does best.
        return {"bf16": "i16", "i1": "i8"}.get(self.element, self.element)

    @property
    def type(self) -> str:
        if not self.is_bound:
            return shaped("memref", self.shape, self.stored)
        # IREE packs tensors into shared buffers, and a GPU kernel finds its own only by this offset.
        inner = (self.shape[dim + 1 :] for dim in range(len(self.shape)))
        strides = (
            "?" if any(isinstance(it, Value) for it in sizes) else str(math.prod(map(static, sizes)))
            for sizes in inner
        )
        layout = f"strided<[{', '.join(strides)}], offset: ?>, #hal.descriptor_type<storage_buffer>"
        return shaped("memref", self.shape, f"{self.stored}, {layout}")

    def _at(self, indices: Sequence[Size]) -> str:
        return f"{self.name}[{names(map(self.code.index, indices))}]"

    def __getitem__(self, indices: tuple[Size, ...]) -> Value:
        return _widened(
            self.code.value(f"memref.load {self._at(indices)} : {self.type}", self.stored), self.element
        )

    def __setitem__(self, indices: tuple[Size, ...], value: Value) -> None:
        value = _narrowed(value, self.element)
        if value.lanes:
            self.code.line(f"vector.store {value.name}, {self._at(indices)} : {self.type}, {value.type}")
        else:
            self.code.line(f"memref.store {value.name}, {self._at(indices)} : {self.type}")

    def vector(self, indices: Sequence[Size], lanes: int) -> Value:
        """So many elements from these indices on; with 0 lanes, a scalar."""
        if not lanes:
            return self[tuple(indices)]
        type = f"vector<{lanes}x{self.stored}>"
        return _widened(
            self.code.value(f"vector.load {self._at(indices)} : {self.type}, {type}", type), self.element
        )

    def prefetch(self, indices: Sequence[Size]) -> None:
        self.code.line(f"memref.prefetch {self._at(indices)}, read, locality<3>, data : {self.type}")


def _widened(stored: Value, element: str) -> Value:
    if element == "bf16":
        return (stored.cast("extui", "i32") << 16).cast("bitcast", "f32")
    if element == "i1":
        return stored.cast("trunci", "i1")
    return stored.to_f32() if stored.is_float else stored


def _narrowed(value: Value, element: str) -> Value:
    if element == "bf16":
        bits = value.cast("bitcast", "i32")
        return ((bits + ((bits >> 16) & 1) + ROUND_TO_NEAREST) >> 16).cast("trunci", "i16")
    if element == "i1":
        return value.cast("extui", "i8")
    return value.from_f32(element) if value.is_float else value


def rounded(value: Value, element: str) -> Value:
    """A float32 with the precision of another float type."""
    return _widened(_narrowed(value, element), element)


class Kernel:
    """One kernel as it is written. The caller's tensors and sizes become its arguments as it asks for them."""

    def __init__(self, zero: Size = 0) -> None:
        self._zero = zero  # the offset of every buffer within its tensor
        self.code = Code()
        self.sizes: dict[Value, Value] = {}
        self.bindings: dict[Tensor, Value] = {}
        self._buffers: dict[Tensor, Buffer] = {}

    def size(self, size: Size) -> Size:
        if isinstance(size, Value) and size not in self.sizes:
            self.sizes[size] = self.code.fresh("index")
        return self.sizes[size] if isinstance(size, Value) else size

    def buffer(self, tensor: Tensor, shape: Sequence[Size] | None = None) -> Buffer:
        """The tensor's memory. With a `shape` whose sizes are values, the kernel serves any such sizes."""
        if tensor not in self._buffers:
            code, sizes = self.code, tuple(map(self.size, shape or tensor.shape))
            self.bindings[tensor] = binding = code.fresh("!stream.binding")
            self._buffers[tensor] = buffer = Buffer(code, code.fresh("").name, sizes, tensor.element)
            dynamic = names(size for size in sizes if isinstance(size, Value))
            code.at_entry(
                f"{buffer.name} = stream.binding.subspan {binding.name}[{code.index(self.size(self._zero)).name}]"
                f" : !stream.binding -> {buffer.type}{f'{{{dynamic}}}' if dynamic else ''}"
            )
        return self._buffers[tensor]

    def scratch(self, shape: Sequence[int], element: str) -> Buffer:
        buffer = Buffer(self.code, self.code.fresh("").name, tuple(shape), element, is_bound=False)
        properties = "<{alignment = 64, operandSegmentSizes = array<i32: 0, 0>}>"
        self.code.at_entry(f'{buffer.name} = "memref.alloca"() {properties} : () -> {buffer.type}')
        return buffer

    def workgroup(self, axis: int) -> Value:
        return self.code.value(f"stream.dispatch.workgroup.id[{axis}] : index", "index")


def blocks(size: Size, block: int) -> Size:
    return (size + (block - 1)) // block


class Executables:
    """All the kernels of a module; equal ones are kept once."""

    def __init__(self, together: str = "", attributes: str = "") -> None:
        self._together = together  # the name of one executable for all, which compiles faster than many
        self._attributes = attributes  # of each kernel's function
        self._kernels: dict[str, str] = {}  # the text after a kernel's name, to that name

    def launch(
        self, label: str, kernel: Kernel, grid: Sequence[Size], result: Tensor, in_place: bool = False
    ) -> Tensor:
        """Run the kernel on a grid of workgroups. It writes `result`, which it also reads if `in_place`."""
        operands = [tensor for tensor in kernel.bindings if in_place or tensor is not result]
        formals = [*map(kernel.bindings.__getitem__, operands), *kernel.sizes.values()]
        formals += [] if in_place else [kernel.bindings[result]]
        text = f"({', '.join(f'{it.name}: {it.type}' for it in formals)}) {self._attributes} {{\n{kernel.code.text()}\n  return\n}}"
        name = self._kernels.setdefault(text, f"{label}{len(self._kernels)}")
        caller = result.code
        workload = names(map(caller.index, [*grid, 1, 1][:3]))
        signature = ", ".join([*(tensor.sized_type for tensor in operands), *["index"] * len(kernel.sizes)])
        returns = f"{result.name} as {result.sized_type}" if in_place else result.sized_type
        call = f"flow.dispatch @{self._together or name}::@{name}[{workload}]({names([*operands, *kernel.sizes])})"
        return caller.tensor(result.shape, result.element, lambda _: f"{call} : ({signature}) -> {returns}")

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


def add_products(factors: Iterable[Value], vectors: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`sums` plus each factor times each vector. Factors that are made on demand share one register."""
    running = iter(sums)
    return [vector.times_plus(factor, next(running)) for factor in factors for vector in vectors]


def sum_each(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`.

    Pairs are folded into one another, which takes far fewer shuffles than summing each by itself.
    """
    count = len(vectors)
    vectors = [*vectors, *vectors][: 1 << (count - 1).bit_length()]
    width = vectors[0].lanes  # how many lanes still belong to each sum
    while len(vectors) > 1 or width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes = range(vectors[0].lanes * min(len(vectors), 2))
        if width == 1:
            vectors = [first.shuffle(second, lanes) for first, second in pairs]
            continue
        width //= 2
        low, high = ([lane for lane in lanes if lane // width % 2 == half] for half in (0, 1))
        vectors = [first.shuffle(second, low) + first.shuffle(second, high) for first, second in pairs]
    return vectors[0].shuffle(vectors[0], range(count))
