"""The memory that a kernel reads and writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sharding.compiler.mlir import FLOAT8, Code, Register, Size, names, shaped, static

ROUND_TO_NEAREST = 0x7FFF
_FLOAT8_BIAS, _FLOAT8_LARGEST = 2.0**8, 448
QUIET_NAN = 0x7FC00000
_BOUND = "#hal.descriptor_type<storage_buffer>"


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
        return {"bf16": "i16", "i1": "i8", FLOAT8: "i8"}.get(self.element, self.element)

    @property
    def stored_bits(self) -> int:
        return int(self.stored[1:])

    @property
    def type(self) -> str:
        if not self.is_bound:
            return shaped("memref", self.shape, self.stored)
        # IREE packs tensors into shared buffers, and a GPU kernel finds its own only by this offset.
        inner = (self.shape[dim + 1 :] for dim in range(len(self.shape)))
        strides = (
            "?" if any(isinstance(it, Register) for it in sizes) else str(math.prod(map(static, sizes)))
            for sizes in inner
        )
        layout = f"strided<[{', '.join(strides)}], offset: ?>, {_BOUND}"
        return shaped("memref", self.shape, f"{self.stored}, {layout}")

    def _at(self, indices: Sequence[Size]) -> str:
        return f"{self.name}[{names(map(self.code.index, indices))}]"

    def __getitem__(self, indices: tuple[Size, ...]) -> Register:
        return widened(
            self.code.value(f"memref.load {self._at(indices)} : {self.type}", self.stored), self.element
        )

    def __setitem__(self, indices: tuple[Size, ...], value: Register) -> None:
        value = narrowed(value, self.element)
        if value.lanes:
            self.code.line(f"vector.store {value.name}, {self._at(indices)} : {self.type}, {value.type}")
        else:
            self.code.line(f"memref.store {value.name}, {self._at(indices)} : {self.type}")

    def vector(self, indices: Sequence[Size], lanes: int) -> Register:
        """So many elements from these indices on; with 0 lanes, a scalar."""
        if not lanes:
            return self[tuple(indices)]
        type = f"vector<{lanes}x{self.stored}>"
        return widened(
            self.code.value(f"vector.load {self._at(indices)} : {self.type}, {type}", type), self.element
        )

    def words(self, indices: Sequence[Size], lanes: int) -> Register:
        """The bytes from these indices on, as so many int32."""
        type = f"vector<{lanes * 32 // self.stored_bits}x{self.stored}>"
        return self.code.value(f"vector.load {self._at(indices)} : {self.type}, {type}", type).viewed("i32")

    def prefetch(self, indices: Sequence[Size], cache: int = 1) -> None:
        """Into the first cache, or only into the second."""
        self.code.line(
            f"memref.prefetch {self._at(indices)}, read, locality<{4 - cache}>, data : {self.type}"
        )

    def pointer(self, indices: Sequence[Size]) -> Register:
        code, element = self.code, self.code.index(0)
        for index, size in zip(indices, self.shape, strict=True):
            element = element * size + index
        name, type = self.name, self.type
        if self.is_bound:
            base, offset, *others = (code.fresh("index") for _ in range(2 + 2 * len(self.shape)))
            name, type = base.name, f"memref<{self.stored}, {_BOUND}>"
            parts = ", ".join([type, *["index"] * (1 + len(others))])
            take_apart = f"memref.extract_strided_metadata {self.name} : {self.type} -> {parts}"
            code.line(f"{names([base, offset, *others])} = {take_apart}")
            element += offset
        start = code.value(f"memref.extract_aligned_pointer_as_index {name} : {type} -> index", "index")
        address = (start + element * (self.stored_bits // 8)).cast("index_castui", "i64")
        return code.value(f"llvm.inttoptr {address.name} : i64 to !llvm.ptr", "!llvm.ptr")


def widened(stored: Register, element: str) -> Register:
    if element == "bf16":
        return (stored.cast("extui", "i32") << 16).cast("bitcast", "f32")
    if element == FLOAT8:  # through float16, whose subnormals a CPU converts at full speed
        bits = (stored.cast("extsi", "i16") << 7) & -0x4001  # clears the exponent bit that e4m3 lacks
        return bits.cast("bitcast", "f16").to_f32() * _FLOAT8_BIAS
    if element == "i1":
        return stored.cast("trunci", "i1")
    return stored.to_f32() if stored.is_float else stored


def narrowed(value: Register, element: str) -> Register:
    if element == "bf16":
        # Rounding would carry NVIDIA's NaN, which has every bit set, over into a zero.
        bits = value.cast("bitcast", "i32").where(value.compare("oeq", value), QUIET_NAN)
        return ((bits + ((bits >> 16) & 1) + ROUND_TO_NEAREST) >> 16).cast("trunci", "i16")
    if element == FLOAT8:
        size = value.apply("math.absf").min(_FLOAT8_LARGEST)
        bits = size.cast("bitcast", "i32") - ((127 - 7) << 23)
        normal = (bits + ((bits >> 20) & 1) + 0x7FFFF) >> 20
        subnormal = (size + 2.0**14).cast("bitcast", "i32") & 0xF  # the sum's last bit is worth 2**-9
        sign = (value.cast("bitcast", "i32") >> 24) & 0x80
        return (subnormal.where(size.compare("olt", 2.0**-6), normal) + sign).cast("trunci", "i8")
    if element == "i1":
        return value.cast("extui", "i8")
    return value.from_f32(element) if value.is_float else value


def rounded(value: Register, element: str) -> Register:
    """A float32 with the precision of another float type."""
    return widened(narrowed(value, element), element)
