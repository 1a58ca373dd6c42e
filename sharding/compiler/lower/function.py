"""One MLIR function as it is written: what stands for each value and size of a program."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from sharding.compiler import mlir
from sharding.compiler.kernels.formula import Formula, Place
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.calls import Reference
from sharding.compiler.mlir import FLOAT8, Code, Tensor
from sharding.ir.graph import Size, Value

ELEMENTS = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: FLOAT8,
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}

_ON_INTEGERS = {
    "Add": "addi",
    "Mul": "muli",
    "Max": "maxsi",
    "Min": "minsi",
    "FloorDiv": "floordivsi",
    "CleanDiv": "floordivsi",
    "Mod": "remsi",
}
_ON_FLOATS = {"Add": "arith.addf", "Mul": "arith.mulf", "Max": "arith.maxnumf", "Min": "arith.minnumf"}
_ON_FLOATS |= {
    "IntTrueDiv": "arith.divf",
    "FloatTrueDiv": "arith.divf",
    "Pow": "math.powf",
    "FloatPow": "math.powf",
}


class UnsupportedError(Exception):
    """A node has no lowering. The caller knows where it comes from."""


Lowered = Tensor | WeightParts | Formula


def element_of(dtype: torch.dtype) -> str:
    if dtype not in ELEMENTS:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return ELEMENTS[dtype]


class Function:
    """An MLIR function that is being written, with what stands for each of its graph's values."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.merges_launches = isinstance(kernels, GpuKernels) and kernels.merges_launches
        self.code = Code()
        self.calls_layers = False
        self.shares_layers = False  # with other functions, which must all own what they pass them
        self.collectives: set[str] = set()  # the names of those that it calls
        self.uses: Counter[Value] = Counter()
        self.values: dict[Value, Lowered] = {}
        self.references: dict[Value, Reference] = {}
        self.tables: dict[Value, Sequence[int]] = {}  # the rank's own numbers in a table or an int32 constant
        self.sizes: dict[Size, mlir.Register] = {}

    def tensor(self, value: Value, element: str | None = None) -> Tensor:
        """The value in memory; a float, on request, in another float type."""
        lowered, own = self.values[value], element_of(value.dtype)
        element = element or own
        if isinstance(lowered, Formula):
            tensor = self.evaluate(lowered, element)
            if element == own:
                self.values[value] = tensor
            return tensor
        return self.convert(lowered.as_tensor() if isinstance(lowered, WeightParts) else lowered, element)

    def handed_out(self, value: Value) -> Tensor:
        """For the caller or the host: in memory that this function made, and that no layer was given."""
        tensor = self.tensor(value)
        return self.code.copy(tensor, "result") if self.calls_layers or tensor.origin != "here" else tensor

    def convert(self, tensor: Tensor, element: str) -> Tensor:
        if tensor.element == element or "f64" in (tensor.element, element):
            return self.code.convert(tensor, element)
        return self.evaluate(Formula.of(tensor), element)

    def formula(self, value: Value) -> Formula:
        lowered = self.values[value]
        if isinstance(lowered, Formula):
            return lowered
        return Formula.of(lowered.as_tensor() if isinstance(lowered, WeightParts) else self.tensor(value))

    def evaluate(self, formula: Formula, element: str) -> Tensor:
        as_row = Formula((1,), element, lambda reader, _: reader.read(formula, Place(())))
        rows = formula if formula.shape else as_row
        return self.code.reshape(
            self.kernels.evaluate(rows, self.code.fresh_tensor(rows.shape, element)), formula.shape
        )

    def weight(self, value: Value) -> WeightParts:
        lowered = self.values[value]
        return lowered if isinstance(lowered, WeightParts) else WeightParts.of(self.tensor(value))

    def shape(self, value: Value) -> tuple[mlir.Size, ...]:
        return tuple(map(self.size, value.shape))

    def size(self, size: Size) -> mlir.Size:
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if size not in self.sizes:
            self.sizes[size] = self._compute(size)
        return self.sizes[size]

    def _compute(self, size: Any) -> mlir.Register:
        kind = type(size).__name__
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return self.code.index(self.code.product([self.size(size.args[0])] * int(size.args[1])))
        if kind == "PythonMod":
            left, right = (self.code.index(self.size(part)) for part in size.args)
            return left - left.apply("arith.floordivsi", right) * right
        if kind not in _ON_INTEGERS:
            raise UnsupportedError(f"the size {size} is not made of sums, products, `//`, `%`, min and max")
        parts = [self.code.index(self.size(part)) for part in size.args]
        return reduce(lambda left, right: left.apply(f"arith.{_ON_INTEGERS[kind]}", right), parts)

    def number(self, number: Any) -> mlir.Register:
        """A float32 that depends on sizes, such as `length ** -0.5`."""
        kind = type(number).__name__
        if number.is_number:
            return self.code.constant(float(number), "f32")
        if number.is_integer:
            return self.code.index(self.size(number)).cast("index_cast", "i32").cast("sitofp", "f32")
        parts = [self.number(part) for part in number.args]
        if kind == "ToFloat":
            return parts[0]
        if kind.startswith("OpaqueUnaryFn_"):
            return parts[0].apply(f"math.{kind.removeprefix('OpaqueUnaryFn_')}")
        if kind not in _ON_FLOATS:
            raise UnsupportedError(f"the number {number} cannot be computed from the sizes")
        return reduce(lambda left, right: left.apply(_ON_FLOATS[kind], right), parts)
