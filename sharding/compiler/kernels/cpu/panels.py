"""The product of many rows: for each chunk of the inputs, each panel of the weight meets all rows of x.

So the panel stays in the first cache, and x's chunk and the workgroup's sums in the second.
"""

from dataclasses import replace
from functools import partial

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.panel import Corner
from sharding.compiler.kernels.cpu.tiles import Chunk, FloatTile, Tile, Turns
from sharding.compiler.kernels.executable import blocks
from sharding.compiler.mlir import Register

_FEW_ROWS = 3  # up to so many are not worth a tile of vectors
_FEW_TILES = 2  # up to so many take less time than packing


def multiply_by_panels(tile: Tile, turns: Turns, first: Register, last: Register, result: Buffer) -> None:
    """Of the outputs from `first` to `last`."""
    panel, count = tile.panel, turns.count
    code, packing, width = panel.kernel.code, panel.words.packing, panel.width
    with code.each(0, count) as turn, code.each(first, last, width) as nominal:
        tile.partial[turns.row_of(turn)[1], nominal] = code.constant(0, f"vector<{width}xf32>")
    with (
        tile.set_up(),
        code.each(0, tile.x.blocks, packing.blocks_per_chunk) as begin,
        code.each(first, last, width) as nominal,
    ):
        chunk = Chunk(nominal, begin, (begin + packing.blocks_per_chunk).min(tile.x.blocks))
        is_last = (nominal + width).compare("uge", last)
        following = first.where(is_last, nominal + width), chunk.end.where(is_last, begin) * packing.block
        pack_and_multiply = _as_it_lies if panel.words.weight.lies_by_outputs else _transposed
        pack_and_multiply(tile, turns, chunk, nominal.min(last - width), following)
    with code.each(0, count) as turn, code.each(first, last, width) as nominal:
        target = turns.row_of(turn)[1]
        result[target, nominal.min(last - width)] = tile.partial.vector((target, nominal), width)


def _as_it_lies(tile: Tile, turns: Turns, chunk: Chunk, output: Register, following: Corner) -> None:
    """Such a weight has no other kernel for few rows."""
    code, count, height = tile.panel.kernel.code, turns.count, tile.height
    with code.each(chunk.begin, chunk.end) as block:
        tile.panel.pack_as_it_lies(output, block, chunk.begin, following, tile.arrange)
    tiled = count
    if has_single_rows := isinstance(tile, FloatTile):
        tiled = count.where((count % height).compare("ugt", _FEW_ROWS), count // height * height)
    with code.each(0, tiled, height) as turn:
        tile.add(turns, turn, height, chunk)
    if has_single_rows:
        with code.each(tiled, count) as turn:
            tile.add(turns, turn, 1, chunk)


def _transposed(tile: Tile, turns: Turns, chunk: Chunk, output: Register, following: Corner) -> None:
    """The next panel is fetched during the packing or the tiles, whichever is longer.

    That goes a few lines at each block, since a core stalls once it waits for more than a dozen.
    """
    panel, count, height = tile.panel, turns.count, tile.height
    code, width, is_short = panel.kernel.code, panel.width, count.compare("ule", _FEW_TILES * height)
    own = chunk.end - chunk.begin
    with code.each(chunk.begin, chunk.end) as block:
        with code.when(is_short):
            panel.prefetch(following, *((it - chunk.begin) * width // own for it in (block, block + 1)))
        panel.pack_transposed(output, block, chunk.begin, tile.arrange)
    visits = code.index(blocks(count, height)) * own
    pace = count.like(0).where(is_short, (visits + (width - 1)) // visits)

    def fetch(tiles_before: Register, block: Register) -> None:
        start = (tiles_before * own + block - chunk.begin) * pace
        panel.prefetch(following, start, (start + pace).min(width))

    with code.each(0, count, height) as turn:
        tile.add(turns, turn, height, replace(chunk, before_block=partial(fetch, turn // height)))
