"""Weights inside a module. They stay as stored, and are expanded to float32 where they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

from sharding.compiler.kernels.buffer import Buffer, widened
from sharding.compiler.kernels.formula import spread
from sharding.compiler.mlir import FLOAT8, Register, Size, Tensor
from sharding.theta import Quantization
from sharding.theta.formats import COLUMNS, ROWS, Part

_DENSE = Part((), ())


class Readable(Protocol):
    def __getitem__(self, indices: tuple[Size, ...]) -> Register: ...


@dataclass(frozen=True)
class Run:
    """Neighbouring elements of a weight, along the axis on which its values lie side by side in memory."""

    indices: tuple[Register, ...]  # of the first
    lanes: int = 0  # 0 is one scalar
    aligned: int = 1  # the first one's index along the axis is a multiple of this
    every: int = 1  # it takes only one of each so many, which must share their numbers


@dataclass(frozen=True)
class WeightParts:
    """A weight as it is stored: its values, and perhaps their scales and zero points."""

    parts: Mapping[str, Tensor]  # by role, each in its `stored_shape`
    shape: tuple[Size, ...]  # expanded, before any transposing
    quantization: Quantization | None = None
    transposed: bool = False
    # A matrix as a stack of runs of its rows: how far apart those start, and where the first does.
    window: tuple[int, int] | None = None

    @staticmethod
    def of(tensor: Tensor) -> WeightParts:
        return WeightParts({"values": tensor}, tensor.shape)

    @property
    def outputs(self) -> Size:
        return self.shape[-1 if self.transposed else -2]

    @property
    def axis(self) -> int:
        """The one along which the values lie side by side in memory."""
        return ROWS if self.part("values").transposed else COLUMNS

    @property
    def lies_by_outputs(self) -> bool:
        """Whether neighbours in memory belong to neighbouring outputs of a product, and not to inputs."""
        return self.transposed == (self.axis == COLUMNS)

    def part(self, role: str) -> Part:
        return self.quantization.format.parts[role] if self.quantization else _DENSE

    def transpose(self) -> WeightParts:
        return replace(self, transposed=not self.transposed)

    def at(self, indices: Sequence[Register], parts: Mapping[str, Readable] | None = None) -> Register:
        """One element, read from `parts` if those stand in for the tensors."""
        return self.read(Run(tuple(indices)), parts or self.parts)

    def read(self, run: Run, parts: Mapping[str, Readable]) -> Register:
        """Floats come as float32. A vector is read from buffers only."""
        run = self.stored(run)
        values = spread(self.numbers("values", run, parts), run.lanes)
        if self.quantization is None:
            return values
        if not values.is_float:
            values = (values - self.zero_point(run, parts)).cast("sitofp", "f32")
        return values * self.scale(run, parts)

    def stored(self, run: Run) -> Run:
        """In the indices of the whole weight."""
        if self.window is None:
            return run
        (stride, first), (number, row, column) = self.window, run.indices
        aligned = math.gcd(run.aligned, stride, first) if self.axis == ROWS else run.aligned
        return replace(run, indices=(number * stride + row + first, column), aligned=aligned)

    def address(self, run: Run) -> tuple[Register, ...]:
        """Of the stored element that holds its first value."""
        part, (*leading, row, column) = self.part("values"), self.stored(run).indices
        place = [row, column]
        place[part.along] //= part.per_word
        return (*leading, *(place[::-1] if part.transposed else place))

    def zero_point(self, run: Run, parts: Mapping[str, Readable]) -> Register | int:
        assert self.quantization
        return (
            self.numbers("zero_point", run, parts)
            if "zero_point" in parts
            else self.quantization.format.middle
        )

    def scale(self, run: Run, parts: Mapping[str, Readable]) -> Register:
        assert self.quantization
        scale = self.numbers("scale", run, parts)
        if "global_scale" not in parts:
            return scale
        overall = self.numbers("global_scale", run, parts)
        return scale * (overall.like(1) / overall if self.quantization.format.divides else overall)

    def numbers(self, role: str, run: Run, parts: Mapping[str, Readable]) -> Register:
        """A part's numbers for the run, as float32 or int32. It is a scalar if they all share one."""
        part, axis, (*leading, row, column) = self.part(role), self.axis, run.indices
        steps = self.quantization.steps(role) if self.quantization else (1, 1)
        by_table = role in ("scale", "zero_point") and "groups" in parts
        step = 1 if by_table and axis == COLUMNS else steps[axis]
        # So many neighbours share one number, and so many numbers share one word.
        span = run.lanes * run.every
        sharing = math.gcd(step, span, run.aligned) if step else span
        count, together = span // sharing if span else 1, part.per_word if part.along == axis else 1
        lies_along = part.transposed == (axis == ROWS) and not (by_table and axis == COLUMNS)
        by_lane = [lane * run.every // sharing for lane in range(run.lanes)]
        if count > 1 and not (
            sharing == step and lies_along and count % together == run.aligned % (together * step) == 0
        ):
            each = [self.numbers(role, self._moved(run, it), parts) for it in range(0, span, sharing)]
            gathered = row.code.vector(each)
            return gathered.shuffle(gathered, by_lane)
        place = [
            index // step if step else index.like(0) for index, step in zip((row, column), steps, strict=True)
        ]
        if by_table:
            assert self.quantization
            group = self.numbers("groups", Run(run.indices), parts)
            place[COLUMNS] = group.max(0).min(self.quantization.groups - 1).to_index()
        inside, place[part.along] = place[part.along] % part.per_word, place[part.along] // part.per_word
        at = (*leading, *(place[::-1] if part.transposed else place))
        buffer = parts[role]
        if count in (2, 4) and run.every > 1 and isinstance(buffer, Buffer) and buffer.element == "bf16":
            return _spread_bfloat16(buffer.words(at, count // 2), by_lane)
        words = cast(Buffer, buffer).vector(at, count // together) if count > 1 else buffer[at]
        if part.bits:
            words = words.cast("extui", "i32")
            words = words + part.lacks if part.lacks else words
            if count > 1 and together > 1:
                words = words.shuffle(words, [lane // together for lane in range(count)])
                shifts = row.code.constant(
                    [it * part.bits for it in part.fields] * (count // together), words.type
                )
            else:
                shifts = _shift_of(inside.cast("index_cast", "i32"), part)
            words = (words >> shifts) & ((1 << part.bits) - 1)
        numbers = decoded(words, part) if self.quantization or words.is_float else words
        return numbers.shuffle(numbers, by_lane) if 1 < count < run.lanes else numbers

    def _moved(self, run: Run, lanes: int) -> Run:
        indices = list(run.indices)
        indices[self.axis - 2] += lanes
        return Run(tuple(indices))

    def as_tensor(self) -> Tensor:
        """In the stored float type, or in float32 if it is quantized."""
        values = self.parts["values"]
        code = values.code
        if self.quantization:
            values = code.generate(self.shape, "f32", lambda *indices: self.at(indices))
        elif self.window and self.window == (self.shape[1], 0):
            values = code.reshape(values, self.shape)
        elif self.window:
            whole = values
            values = code.generate(self.shape, whole.element, lambda *at: whole[self.stored(Run(at)).indices])
        if self.transposed:
            shape, experts = (*self.shape[:-2], self.shape[-1], self.shape[-2]), "e" * (len(self.shape) - 2)
            values = code.einsum(
                f"{experts}ab->{experts}ba", [values], shape, values.element, lambda _, value: value
            )
        return values


def _spread_bfloat16(words: Register, by_lane: Sequence[int]) -> Register:
    """Each lane picks from a copy in its own 128 bits, since CPUs are slow to shuffle across those."""
    whole = words.viewed(f"i{32 * words.lanes}").elements()[0]
    halves = whole.broadcast(len(by_lane) // words.lanes).viewed("i16")
    picks = (it for lane, own in enumerate(by_lane) for it in (halves.lanes, lane // 4 * 8 + own))
    return halves.shuffle(halves.like(0), list(picks)).viewed("f32")


def _shift_of(inside: Register, part: Part) -> Register:
    """Where in its word the number of this place starts."""
    if list(part.fields) == sorted(part.fields):
        return inside * part.bits
    table = sum(field << 4 * place for place, field in enumerate(part.fields))
    return ((inside.like(table) >> inside * 4) & 15) * part.bits


def decoded(stored: Register, part: Part) -> Register:
    """Narrow floats go through float16, whose subnormals a CPU converts at full speed."""
    match part.numbers:
        case "e4m3":
            return widened(stored, FLOAT8)
        case "e5m2":
            return (stored.cast("extsi", "i16") << 8).cast("bitcast", "f16").to_f32()
        case "e2m1":
            bits = ((stored & 7) << 9) + ((stored & 8) << 12)
            return bits.cast("trunci", "i16").cast("bitcast", "f16").to_f32() * 2.0**14
        case "e8m0":
            return (stored.cast("extui", "i32") << 23).max(1 << 22).cast("bitcast", "f32")
    return stored.to_f32() if stored.is_float else stored.cast("extsi", "i32")
