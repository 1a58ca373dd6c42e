"""The product of a few rows, which is bound by memory: they meet the weight as it streams by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations
from sharding.compiler.kernels.cpu.packing import PackedWeight
from sharding.compiler.kernels.cpu.stream_sums import Lead, Row, StreamSums
from sharding.compiler.kernels.cpu.tiles import Turns
from sharding.compiler.kernels.cpu.vectors import sum_each
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.mlir import Register, Size, static

AHEAD_BYTES = 1024
LOWEST_TILE = 3  # fewer rows are as fast one by one
STRETCH_CHUNKS = 6  # of x, which for five rows take half of the first cache


@dataclass(frozen=True)
class Streams:
    """The weight is cut into a stream for each column, and a workgroup takes its share of every stream."""

    kernel: Kernel
    words: PackedWeight
    x: Activations
    result: Buffer
    heights: range  # of the tiles, such as for a token and its drafts

    @property
    def _has_every_height(self) -> bool:
        """Then no tile has rows to spare."""
        return self.heights[0] == LOWEST_TILE

    def multiply(self, turns: Turns, begin: Register, end: Register) -> None:
        """The rows go in as few tiles as can be, of even heights, and what is left one by one."""
        code, count, streams = self.kernel.code, turns.count, self.words.packing.unit.streams
        tallest = self.heights[-1]
        rest = count if self._has_every_height else count % tallest
        tiled = count.where(rest.compare("uge", LOWEST_TILE), count - rest)
        tiles = code.index(blocks(tiled, tallest))
        with code.when(count.compare("ne", 0)), code.each(begin // streams, blocks(end, streams)) as first:
            with code.each(0, tiles) as tile:
                top, bottom = (it * tiled // tiles for it in (tile, tile + 1))
                self._several_rows(turns, top, bottom - top, first, self._lead(tile, tiles))
            with code.each(tiled, count) as turn:
                (source, target), outputs = turns.row_of(turn), self._outputs(first, 0, streams)
                sums = StreamSums(self.words, [(self.x, source)], outputs, self._just_ahead)
                self._write(target, outputs, sums.added(0, self.x.blocks, [self._zero()] * streams))

    def _just_ahead(self, block: Register) -> Register:
        return block * self.words.bytes_per_block + AHEAD_BYTES

    def _lead(self, tile: Register, tiles: Register) -> Lead:
        """Each of several tiles fetches its share of the next outputs, so that memory is never idle."""
        is_alone, size = tiles.compare("eq", 1), self.words.bytes_per_block
        row = tile.code.index(self.x.blocks) * size
        start = tile.like(AHEAD_BYTES).where(is_alone, row + row * tile // tiles)
        pace = (tiles + size - 1) // tiles
        return lambda block: start + block * pace

    def _outputs(self, first: Register, stream: Size, columns: int) -> list[Register]:
        """Of so many streams. Past the end it repeats `first`, which no other workgroup writes."""
        total = self.kernel.code.index(self.result.shape[1])
        apart = self.kernel.code.index(blocks(total, self.words.packing.unit.streams))
        places = (first + apart * stream + apart * it for it in range(columns))
        return [place.where(place.compare("ult", total), first) for place in places]

    def _zero(self) -> Register:
        return self.kernel.code.constant(0, f"vector<{self.words.packing.lanes}xf32>")

    def _write(self, target: Register, outputs: Sequence[Register], sums: Sequence[Register]) -> None:
        for output, total in zip(outputs, sum_each(sums).elements(), strict=True):
            self.result[target, output] = total

    def _several_rows(self, turns: Turns, top: Register, own: Register, first: Register, lead: Lead) -> None:
        """A stretch of the inputs at a time meets every stream, so that x stays in the first cache."""
        code, packing = self.kernel.code, self.words.packing
        # The sums of a tile, a vector for each of its columns and one of x fill the registers.
        width = (4 if packing.unit.registers >= 32 else 2) // (2 if packing.group else 1)
        streams = packing.unit.streams
        stretch = static(blocks(STRETCH_CHUNKS * packing.blocks_per_chunk, packing.fold)) * packing.fold
        held = self.kernel.scratch([self.heights[-1], streams, packing.lanes], "f32")
        with code.each(0, self.heights[-1]) as row, code.each(0, streams) as stream:
            held[row, stream, 0] = self._zero()
        for height in self.heights:
            with code.when(own.max(self.heights[0]).compare("eq", height)):
                rows = self._rows(turns, top, height)
                with code.each(0, self.x.blocks, stretch) as begin, code.each(0, streams, width) as stream:
                    places = [(row, stream + it, 0) for row in range(height) for it in range(width)]
                    sums = [held.vector(place, packing.lanes) for place in places]
                    tile = StreamSums(self.words, rows, self._outputs(first, stream, width), lead)
                    sums = tile.added(begin, (begin + stretch).min(self.x.blocks), sums)
                    for place, total in zip(places, sums, strict=True):
                        held[place] = total
        with code.each(0, own) as row:
            sums = [held.vector((row, stream, 0), packing.lanes) for stream in range(streams)]
            self._write(turns.row_of(top + row)[1], self._outputs(first, 0, streams), sums)

    def _rows(self, turns: Turns, top: Register, height: int) -> list[Row]:
        if turns.are_neighbours and self._has_every_height:
            first = turns.row_of(top)[0]
            return [(replace(self.x, rows_ahead=it), first) for it in range(height)]
        return [(self.x, turns.row_of((top + it).min(turns.count - 1))[0]) for it in range(height)]
