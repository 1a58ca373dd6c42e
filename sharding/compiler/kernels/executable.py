"""Hand-scheduled CPU kernels as IREE executables: buffers in, a grid of workgroups, vector code."""

from __future__ import annotations

import hashlib
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from sharding.compiler.mlir import Code, Size, Tensor, Value, names, shaped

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

    @property
    def stored(self) -> str:
        # Shifting the bits of a bfloat16 is exact and is what every vector unit does best.
        return "i16" if self.element == "bf16" else self.element

    @property
    def type(self) -> str:
        return shaped("memref", self.shape, self.stored)

    def _at(self, indices: Sequence[Size]) -> str:
        return f"{self.name}[{names(map(self.code.index, indices))}]"

    def __getitem__(self, indices: tuple[Size, ...]) -> Value:
        return self._widen(self.code.value(f"memref.load {self._at(indices)} : {self.type}", self.stored))

    def __setitem__(self, indices: tuple[Size, ...], value: Value) -> None:
        value = self._narrow(value)
        if value.lanes:
            self.code.line(f"vector.store {value.name}, {self._at(indices)} : {self.type}, {value.type}")
        else:
            self.code.line(f"memref.store {value.name}, {self._at(indices)} : {self.type}")

    def vector(self, indices: Sequence[Size], lanes: int) -> Value:
        type = f"vector<{lanes}x{self.stored}>"
        return self._widen(self.code.value(f"vector.load {self._at(indices)} : {self.type}, {type}", type))

    def prefetch(self, indices: Sequence[Size]) -> None:
        self.code.line(f"memref.prefetch {self._at(indices)}, read, locality<3>, data : {self.type}")

    def _widen(self, value: Value) -> Value:
        if self.element == "bf16":
            return (value.cast("extui", "i32") << 16).cast("bitcast", "f32")
        return value.to_f32() if value.is_float else value

    def _narrow(self, value: Value) -> Value:
        if self.element == "bf16":
            bits = value.cast("bitcast", "i32")
            return ((bits + ((bits >> 16) & 1) + ROUND_TO_NEAREST) >> 16).cast("trunci", "i16")
        return value.cast("truncf", self.element) if value.is_float else value


def scratch(code: Code, shape: Sequence[int], element: str) -> Buffer:
    buffer = Buffer(code, code.fresh("").name, tuple(shape), element)
    properties = "<{alignment = 64, operandSegmentSizes = array<i32: 0, 0>}>"
    code.at_entry(f'{buffer.name} = "memref.alloca"() {properties} : () -> {buffer.type}')
    return buffer


def workgroup(code: Code, axis: int) -> Value:
    return code.value(f"stream.dispatch.workgroup.id[{axis}] : index", "index")


def blocks(size: Size, block: int) -> Size:
    return (size + (block - 1)) // block


@dataclass
class Executables:
    """The kernels of one module; equal ones are kept once."""

    texts: dict[str, str] = field(default_factory=dict)

    def dispatch(
        self,
        label: str,
        body: Callable[..., None],
        grid: tuple[Size, Size, Size],
        operands: Sequence[tuple[Tensor, Sequence[Size]]],
        result: tuple[Tensor, Sequence[Size]],
    ) -> Tensor:
        """Run `body(code, *buffers)` on a grid, each tensor seen as a buffer of the shape beside it.

        The result's buffer comes last, unless the result is an operand, which is then updated in place.
        """
        output = result[0]
        in_place = any(tensor is output for tensor, _ in operands)
        bound = [*operands, *([] if in_place else [result])]
        sizes = list(dict.fromkeys(size for _, shape in bound for size in shape if isinstance(size, Value)))
        name = self._define(label, body, bound, sizes, len(operands))
        caller, tensors = output.code, [tensor for tensor, _ in operands]
        workload = names(map(caller.index, grid))
        signature = ", ".join([*(tensor.sized_type for tensor in tensors), *["index"] * len(sizes)])
        returns = output.sized_type.replace(
            output.type, f"{output.name} as {output.type}" if in_place else output.type
        )
        call = f"flow.dispatch @{name}::@{name}[{workload}]({names([*tensors, *sizes])}) : ({signature}) -> {returns}"
        return caller.tensor(output.shape, output.element, lambda _: call)

    def _define(
        self,
        label: str,
        body: Callable[..., None],
        bound: Sequence[tuple[Tensor, Sequence[Size]]],
        sizes: Sequence[Value],
        operand_count: int,
    ) -> str:
        code = Code()
        inner: dict[Size, Value] = {size: code.fresh("index") for size in sizes}
        bindings = [code.fresh("!stream.binding") for _ in bound]
        buffers = []
        for binding, (tensor, shape) in zip(bindings, bound, strict=True):
            buffer = Buffer(code, code.fresh("").name, tuple(inner.get(s, s) for s in shape), tensor.element)
            dynamic = names(size for size in buffer.shape if isinstance(size, Value))
            code.line(
                f"{buffer.name} = stream.binding.subspan {binding.name}[{code.index(0).name}]"
                f" : !stream.binding -> {buffer.type}{f'{{{dynamic}}}' if dynamic else ''}"
            )
            buffers.append(buffer)
        body(code, *buffers)
        arguments = [*bindings[:operand_count], *inner.values(), *bindings[operand_count:]]
        signature = ", ".join(f"{value.name}: {value.type}" for value in arguments)
        name = f"{label}_{hashlib.sha256((signature + code.text()).encode()).hexdigest()[:8]}"
        self.texts[name] = (
            f"stream.executable private @{name} {{\n"
            f"  stream.executable.export public @{name} workgroups(%x: index, %y: index, %z: index)"
            " -> (index, index, index) {\n    stream.return %x, %y, %z : index, index, index\n  }\n"
            f"  builtin.module {{\n    func.func @{name}({signature}) {{\n"
            f"{textwrap.indent(code.text(), '    ')}\n      return\n    }}\n  }}\n}}"
        )
        return name


def add_products(factors: Iterable[Value], vectors: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`sums` plus each factor times each vector. Factors that are made on demand share one register."""
    running = iter(sums)
    return [vector.apply("math.fma", factor, next(running)) for factor in factors for vector in vectors]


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
