"""Weights inside a module. They stay as stored, and are expanded to float32 where they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from sharding.compiler.mlir import Register, Size, Tensor
from sharding.theta import Quantization

_E4M3_AS_HALF = -0x4001  # clears the exponent bit that e4m3 lacks
_E4M3_BIAS = 2.0**8


class Readable(Protocol):
    def __getitem__(self, indices: tuple[Size, ...]) -> Register: ...


@dataclass(frozen=True)
class WeightParts:
    parts: Mapping[str, Tensor]  # by role; scales and zero points have their grid's shape
    shape: tuple[Size, ...]  # expanded, before any transposing
    quantization: Quantization | None = None
    transposed: bool = False

    @staticmethod
    def of(tensor: Tensor) -> WeightParts:
        return WeightParts({"values": tensor}, tensor.shape)

    @property
    def outputs(self) -> Size:
        return self.shape[-1 if self.transposed else -2]

    def transpose(self) -> WeightParts:
        return replace(self, transposed=not self.transposed)

    def at(self, indices: Sequence[Register], parts: Mapping[str, Readable] | None = None) -> Register:
        """One element, read from `parts` if those stand in for the tensors."""
        parts = parts or self.parts
        if self.quantization is None:
            value = parts["values"][tuple(indices)]
            return value.to_f32() if value.is_float else value
        *leading, column = indices
        per_word = self.quantization.per_word
        word = parts["values"][(*leading, column // per_word)]
        return self.expand(word, (column % per_word).cast("index_cast", "i32"), indices, parts)

    def expand(
        self, words: Register, field: Register, indices: Sequence[Register], parts: Mapping[str, Readable]
    ) -> Register:
        """The numbers in these fields of stored words, which share the scale of the one at `indices`."""
        assert self.quantization
        *leading, row, column = indices
        rows, columns = self.quantization.block
        grid_row, grid_column = row // rows if rows else 0, column // columns if columns else 0
        scale = parts["scale"][(*leading, grid_row, grid_column)].to_f32()
        if self.quantization.kind.startswith("float8"):
            bits = words.cast("extsi", "i16")
            if self.quantization.kind == "float8_e5m2":
                return (bits << 8).cast("bitcast", "f16").to_f32() * scale
            return ((bits << 7) & _E4M3_AS_HALF).cast("bitcast", "f16").to_f32() * (scale * _E4M3_BIAS)
        per_word = self.quantization.per_word
        zero: Register | int = 0 if per_word == 1 else 2 ** (32 // per_word - 1)
        if "zero_point" in parts:
            word = parts["zero_point"][(*leading, row // per_word if per_word > 1 else grid_row, grid_column)]
            zero = self._field(word, (row % per_word).cast("index_cast", "i32"))
        return (self._field(words, field) - zero).cast("sitofp", "f32") * scale

    def _field(self, words: Register, field: Register) -> Register:
        """A signed byte, or an unsigned field of a packed word."""
        assert self.quantization
        if self.quantization.per_word == 1:
            return words.cast("extsi", "i32")
        bits = 32 // self.quantization.per_word
        return (words >> field * bits) & ((1 << bits) - 1)

    def as_tensor(self) -> Tensor:
        """In the stored float type, or in float32 if it is quantized."""
        values = self.parts["values"]
        code = values.code
        if self.quantization:
            values = code.generate(self.shape, "f32", lambda *indices: self.at(indices))
        if self.transposed:
            shape, experts = (*self.shape[:-2], self.shape[-1], self.shape[-2]), "e" * (len(self.shape) - 2)
            values = code.einsum(
                f"{experts}ab->{experts}ba", [values], shape, values.element, lambda _, value: value
            )
        return values
