"""Matmuls on a CPU, from weights as they are stored.

A few rows of x are bound by memory, and meet the weight as it streams by. Many rows are bound by arithmetic:
for them, a panel of the weight at a time is taken apart and packed for a tile, on the stack.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.packing import CHUNK_STEPS, PackedWeight, Packing
from sharding.compiler.kernels.cpu.panel import Panel, panel_width
from sharding.compiler.kernels.cpu.panels import multiply_by_panels
from sharding.compiler.kernels.cpu.streams import Streams
from sharding.compiler.kernels.cpu.tiles import AmxTile, Turns, vector_tile
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.mlir import Register, static


def many_rows(packing: Packing, has_amx: bool) -> int:
    """From so many on, packing pays."""
    if has_amx:
        return 12 if packing.group else 5
    if packing.fold > 1 and packing.lanes == 16:
        return 18
    return 12 if packing.group else 21


@dataclass(frozen=True)
class Matmul:
    """Writes the code of one workgroup: outputs `first` to `last`, for some rows of x."""

    kernel: Kernel
    words: PackedWeight
    x: Activations
    paired: Activations | None  # for AMX
    result: Buffer
    partial: Buffer  # the sums so far, in rows that are a little longer than the result's
    outputs: int  # there are at least so many
    first: Register
    last: Register
    heights: range  # of the tiles for few rows, such as a token and its drafts

    @cached_property
    def _memory(self) -> Buffer:
        """Of a panel."""
        lanes = min(self.x.packing.unit.lanes, self.outputs)
        return self.kernel.scratch([CHUNK_STEPS, self.outputs // lanes * lanes], "i32")

    def _panel(self, packing: Packing) -> Panel:
        words, lanes = replace(self.words, packing=packing), min(packing.unit.lanes, self.outputs)
        return Panel(self.kernel, words, self._memory, lanes, static(self._memory.shape[1]))

    def multiply(self, turns: Turns, rows: Register) -> None:
        """The number of `rows` picks the kernel: those of the whole product, or an expert's."""
        code, packing = self.kernel.code, self.x.packing
        is_many = rows.compare("uge", many_rows(packing, bool(self.paired)))
        if self.paired:
            with code.when(is_many):
                tile = AmxTile(self._panel(self.paired.packing), self.paired, self.partial)
                multiply_by_panels(tile, turns, self.first, self.last, self.result)
            turns = replace(turns, count=turns.count.like(0).where(is_many, turns.count))
        has_streams = not self.words.weight.lies_by_outputs
        is_wide = self.outputs == panel_width(packing.unit) and packing.lanes == packing.unit.lanes
        by_panels = code.constant(0, "i1")
        if not has_streams or (is_wide and not self.paired):
            with code.when(by_panels := is_many if has_streams else turns.count.compare("ne", 0)):
                on_vectors = vector_tile(self._panel(packing), self.x, self.partial)
                multiply_by_panels(on_vectors, turns, self.first, self.last, self.result)
        if has_streams:
            few = replace(turns, count=turns.count.like(0).where(by_panels, turns.count))
            streams = Streams(self.kernel, self.words, self.x, self.result, self.heights)
            streams.multiply(few, self.first, self.last)
        if packing.group:
            self._add_outliers(turns, by_panels)

    def _add_outliers(self, turns: Turns, by_panels: Register) -> None:
        """To the outputs that this workgroup has written: its range, or else its share of every stream."""
        code, outliers, streams = self.kernel.code, self.x.outliers, self.words.packing.unit.streams
        total = code.index(self.result.shape[1])
        last = self.last.where(by_panels, blocks(self.last, streams) * streams)
        with code.each(0, turns.count) as turn:
            source, target = turns.row_of(turn)
            count = outliers.count(source)
            with code.when(count.compare("ne", 0)), code.each(self.first, last) as place:
                output = place.where(by_panels, place // streams + place % streams * blocks(total, streams))

                def product(number: Register) -> Register:
                    at, value = outliers.at(source, number)
                    return self.words.element(output, at) * value

                with code.when(output.compare("ult", total)):
                    self.result[target, output] += code.sum(count, product)
