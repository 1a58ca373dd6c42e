"""How a weight of any format reaches a dot instruction: as 32-bit words, each of a few neighbouring inputs.

A word is taken apart in `steps`, each of which fills a lane of the instruction. Step s holds the word's
inputs s, s + steps, and so on, so a shift and a mask make it. x is laid out to match, by `activations.py`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sharding.compiler.kernels.buffer import Buffer, rounded
from sharding.compiler.kernels.cpu import dots
from sharding.compiler.kernels.cpu.dots import FLOAT32, Dot
from sharding.compiler.kernels.cpu.vectors import CACHE_LINE, FOLD, VectorUnit
from sharding.compiler.kernels.weight_parts import Run, WeightParts
from sharding.compiler.mlir import Register, Size, static

CHUNK_STEPS = 128  # a panel of so many takes 4 to 32 KiB, and stays in the first cache

_HIGH_HALF = -(2**16)
_E2M1_MIDDLE = 12
_TWICE_E2M1 = [_E2M1_MIDDLE + sign * it for sign in (1, -1) for it in (0, 1, 2, 3, 4, 6, 8, 12)]


@dataclass(frozen=True)
class Packing:
    unit: VectorUnit
    dot: Dot
    inputs: int
    per_word: int  # inputs
    group: int = 0  # of an integer dot: so many inputs share their scales
    fold: int = 1  # a tile of few rows takes so many blocks at once, and scales their sums only once

    @property
    def steps(self) -> int:
        return self.per_word // self.dot.inputs

    @property
    def lanes(self) -> int:
        """The words of a block."""
        return min(self.unit.lanes, 1 << (self.inputs // self.per_word).bit_length() - 1)

    @property
    def block(self) -> int:
        return self.lanes * self.per_word

    @property
    def blocks(self) -> int:
        return math.ceil(self.inputs / self.block)

    @property
    def blocks_per_chunk(self) -> int:
        return min(max(1, CHUNK_STEPS // (self.lanes * self.steps)), 1 << (self.blocks - 1).bit_length())

    @property
    def by_matrices(self) -> bool:
        """Whether a panel meets both planes of x in one instruction."""
        return "i8mm" in self.unit.features and self.dot.planes == self.steps == 2

    def start_of(self, block: Register) -> Register:
        """The last block steps back to fit. x is zero in the inputs that it repeats."""
        return (
            (block * self.block).min(self.inputs - self.block)
            if self.inputs % self.block
            else block * self.block
        )

    def repeated_words(self, block: Register) -> Register:
        return (block * self.block - self.start_of(block)) // self.per_word


def _is_bfloat16(weight: WeightParts) -> bool:
    return weight.quantization is None and weight.parts["values"].element == "bf16"


def choose_packing(unit: VectorUnit, weight: WeightParts, element: str) -> Packing:
    """`element` is the type of x. With float32, so is all arithmetic."""
    inputs, part = static(weight.shape[-2 if weight.transposed else -1]), weight.part("values")
    has_room = inputs >= 2 * unit.lanes and (
        not weight.lies_by_outputs or static(weight.outputs) >= 2 * unit.lanes
    )
    if has_room and element != "f32" and (packing := _with_integers(unit, weight, inputs)):
        return packing
    is_bfloat16 = _is_bfloat16(weight)
    if has_room and inputs % 2 == 0:
        if (
            element == "bf16"
            and (is_bfloat16 or part.numbers in ("e4m3", "e5m2"))
            and (dot := dots.bfloat16_dot(unit))
        ):
            return Packing(unit, dot, inputs, 2)
        if is_bfloat16 and not weight.lies_by_outputs:
            return Packing(unit, FLOAT32, inputs, 2)
    return Packing(unit, FLOAT32, inputs, 1)


def amx_packing(unit: VectorUnit, weight: WeightParts, element: str) -> Packing | None:
    """Any format is widened or rounded to bfloat16."""
    inputs, dot = static(weight.shape[-2 if weight.transposed else -1]), dots.bfloat16_dot(unit)
    fits = min(inputs, static(weight.outputs)) >= 2 * unit.lanes and inputs % 2 == 0
    return Packing(unit, dot, inputs, 2) if unit.has_amx and dot and element == "bf16" and fits else None


def _with_integers(unit: VectorUnit, weight: WeightParts, inputs: int) -> Packing | None:
    dot, quantization, part = dots.integer_dot(unit), weight.quantization, weight.part("values")
    if not dot or not quantization or quantization.groups or part.numbers in ("e4m3", "e5m2"):
        return None
    per_word = 32 // (part.bits or 8)
    group = math.gcd(quantization.block[not weight.transposed], unit.lanes * per_word, inputs)
    if weight.lies_by_outputs:
        is_read = part.numbers != "e2m1"
    else:
        is_read = (part.per_word == 1 or part.along == weight.axis) and list(part.fields) == sorted(
            part.fields
        )
    fits_its_lane = per_word > dot.inputs or "zero_point" not in weight.parts
    fits = is_read and fits_its_lane and group % per_word == 0 and inputs >= unit.lanes * per_word
    per_lane = FOLD * per_word
    folds = not weight.lies_by_outputs and group % per_lane == inputs % (unit.lanes * per_lane) == 0
    return Packing(unit, dot, inputs, per_word, group, FOLD if folds else 1) if fits else None


@dataclass(frozen=True)
class PackedWeight:
    """Reads one matrix inside a kernel. A vector runs along whichever axis lies side by side in memory."""

    packing: Packing
    weight: WeightParts
    parts: Mapping[str, Buffer]
    expert: tuple[Register, ...]
    outputs_aligned: int  # a vector along the outputs starts at a multiple of this

    def _run(self, output: Register, at: Register, lanes: int, every: int = 1) -> Run:
        indices = (*self.expert, *((at, output) if self.weight.transposed else (output, at)))
        along_inputs = math.gcd(self.packing.block, self.packing.inputs)
        return Run(
            indices, lanes, self.outputs_aligned if self.weight.lies_by_outputs else along_inputs, every
        )

    def _bytes(self, numbers: int) -> int:
        return numbers * (self.weight.part("values").bits or self.parts["values"].stored_bits) // 8

    @property
    def bytes_per_block(self) -> int:
        return self._bytes(self.packing.block)

    def lines(self, numbers: int) -> range:
        """Where the cache lines of so many neighbouring weights start, in bytes."""
        return range(0, self._bytes(numbers), CACHE_LINE)

    def prefetch(self, output: Register, at: Register, ahead: Size = 0, cache: int = 1) -> None:
        """The line so many bytes after a weight."""
        (*leading, last), values = self.weight.address(self._run(output, at, 0)), self.parts["values"]
        values.prefetch((*leading, last + ahead // (values.stored_bits // 8)), cache)

    def at(self, output: Register, at: Register, lanes: int) -> Register:
        packing, weight, part = self.packing, self.weight, self.weight.part("values")
        is_as_stored = packing.group or (_is_bfloat16(weight) and packing.per_word == 2)
        if is_as_stored and (not weight.lies_by_outputs or (part.bits and part.along != weight.axis)):
            words = self.parts["values"].words(weight.address(self._run(output, at, 0)), lanes)
            return words if part.bits or not packing.group else words.apply("arith.xori", _in_each(8, 0x80))
        if packing.group:
            runs = (weight.stored(self._run(output, at + it, lanes)) for it in range(packing.per_word))
            fields = [weight.numbers("values", run, self.parts) + (0 if part.bits else 128) for run in runs]
            return sum(
                (it << place * 32 // len(fields) for place, it in enumerate(fields) if place), fields[0]
            )
        if packing.per_word == 1:
            return weight.read(self._run(output, at, lanes), self.parts).cast("bitcast", "i32")
        if not weight.lies_by_outputs:
            return dots.as_bfloat16_pairs(
                packing.unit, weight.read(self._run(output, at, 2 * lanes), self.parts)
            )
        pair = [weight.read(self._run(output, at + it, lanes), self.parts) for it in (0, 1)]
        low, high = (
            (it if _is_bfloat16(weight) else rounded(it, "bf16")).cast("bitcast", "i32") for it in pair
        )
        return (low >> 16) + high

    def element(self, output: Register, at: Register) -> Register:
        """One weight, in float32."""
        return self.weight.read(self._run(output, at, 0), self.parts)

    def steps(self, words: Register) -> list[Register]:
        """Integers come with their zero point still in them, and are unsigned unless they fill a byte."""
        packing = self.packing
        if not packing.group:
            return [words << 16, words & _HIGH_HALF] if packing.steps == 2 else [words]
        if packing.steps == 1:
            return [words.apply("arith.xori", _in_each(8, 0x80))]
        bits, width = 32 // packing.per_word, 32 // packing.dot.inputs
        steps = [(words >> step * bits) & _in_each(width, 2**bits - 1) for step in range(packing.steps)]
        if width == 16:  # shifting the halves leaves the last step nothing to mask
            steps[-1] = (words.viewed("i16") >> width - bits).viewed("i32")
        if self.weight.part("values").numbers == "e2m1":
            return [dots.look_up_bytes(packing.unit, _TWICE_E2M1, it) & _in_each(width, 0xFF) for it in steps]
        return steps

    def scale_and_zero(self, output: Register, at: Register, lanes: int) -> tuple[Register, Register]:
        """For the lanes of `at(output, at, lanes)`, as `steps` gives them. Either may be a scalar."""
        every = 1 if self.weight.lies_by_outputs else self.packing.per_word
        return self._scale_and_zero(self._run(output, at, lanes, every))

    def folded_scale_and_zero(self, output: Register, block: Register) -> tuple[Register, Register]:
        """For the lanes of the `folded` blocks from this one on."""
        packing = self.packing
        run = self._run(output, block * packing.block, packing.lanes, FOLD * packing.per_word)
        run = replace(run, aligned=FOLD * packing.block)
        order = [lane % FOLD * packing.lanes // FOLD + lane // FOLD for lane in range(packing.lanes)]
        scale, zero = (it.shuffle(it, order) if it.lanes else it for it in self._scale_and_zero(run))
        return scale, zero

    def _scale_and_zero(self, run: Run) -> tuple[Register, Register]:
        weight, part, run = self.weight, self.weight.part("values"), self.weight.stored(run)
        scale, zero = weight.scale(run, self.parts), weight.zero_point(run, self.parts)
        zero = zero if isinstance(zero, Register) else scale.code.constant(zero, "i32")
        if part.numbers == "e2m1":
            return scale * 0.5, zero + _E2M1_MIDDLE
        return scale, zero + ((0 if part.bits else 128) - (128 if self.packing.steps == 1 else 0))

    def centred(self, step: Register, zero: Register) -> Register:
        width = 32 // self.packing.dot.inputs
        own = step.viewed(f"i{width}")
        return (own - (step.like(zero & 2**width - 1) * _in_each(width, 1)).viewed(own.element)).viewed("i32")


def _in_each(width: int, number: int) -> int:
    """A word with the number in each of its fields of this many bits."""
    word = sum(number << at for at in range(0, 32, width))
    return word - 2**32 * (word >> 31)
