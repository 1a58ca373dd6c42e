"""Which tiles a matmul gets on tensor cores, and into how many splits its depth is cut."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.gpu.projection import Projection
from sharding.compiler.kernels.gpu.workgroup import power_of_two_from
from sharding.compiler.kernels.tensor_cores.embedding import ARRIVALS, Embedded
from sharding.compiler.kernels.tensor_cores.forms import MatmulForm
from sharding.compiler.kernels.tensor_cores.tiles import MatmulTile
from sharding.compiler.kernels.tensor_cores.weight_forms import form_of, is_ragged
from sharding.compiler.mlir import Register, Size, Tensor, static

SPLIT_ROWS = 64  # tiles of up to so many rows may split the depth
_MOST_SPLITS, _LEAST_STEPS = 16, 4  # and each split has at least so many steps along it
_WIDE = 512  # with fewer outputs, the largest tiles would leave most of a card idle


class TiledMatmul:
    """One projection. Every size of tile is launched, and the call's sizes give all but one an empty grid."""

    def __init__(self, embedded: Embedded, given: Projection, members: Tensor | None) -> None:
        """`members` lists each expert's choices, as `gpu/matmul.py` does."""
        self._embedded, self._family, self._given, self._members = embedded, embedded.family, given, members
        self._code, self._weight = given.x.code, given.weights[0]
        self._experts = static(self._weight.shape[0]) if members else 0

    def launch(self, results: Sequence[Tensor], is_done: Register | None) -> list[Tensor]:
        """With `is_done`, the results exist, and are left as they are where that holds."""
        tiles, best = self._tiles(), self._code.index(0)
        for number, tile in enumerate(tiles[1:], start=1):
            best = self._code.index(number).where(self._suits(tile, tiles[number - 1]), best)
        if is_done:
            best = self._code.index(len(tiles)).where(is_done, best)
        for number, tile in enumerate(tiles):
            results = self._launch(tile, results, best.compare("eq", number), bool(is_done or number))
        return list(results)

    def _tiles(self) -> list[MatmulTile]:
        *tiles, largest = self._family.matmuls
        largest = self._family.narrow if self._weight.quantization or self._members else largest
        if self._given.activation:  # a tile then holds two weights, and the sums of both
            largest = replace(largest, outputs=min(largest.outputs // 2, self._family.gated_outputs))
            if self._weight.quantization:
                tiles[1] = replace(tiles[1], warps=8)
            else:
                tiles[0] = replace(tiles[0], depth=tiles[0].depth // 2)
        outputs = reduce(add, (it.outputs for it in self._given.weights))
        return [*tiles, largest] if isinstance(outputs, int) and outputs >= _WIDE else tiles

    def _suits(self, tile: MatmulTile, smaller: MatmulTile) -> Register:
        rows = self._code.index(self._given.rows // self._experts if self._members else self._given.rows)
        is_filled = rows.compare("ugt", smaller.rows // 2 if self._members else smaller.rows)
        if tile.rows <= SPLIT_ROWS:
            return is_filled
        return is_filled & self._tile_count(tile).compare("uge", self._family.multiprocessors * 2 // 3)

    def _row_tiles(self, tile: MatmulTile) -> Register:
        rows = self._code.index(self._given.rows)
        if self._members:  # each expert that is chosen may leave one tile partly filled
            return rows // tile.rows + rows.min(self._experts)
        return self._code.index(blocks(rows, tile.rows))

    def _output_tiles(self, tile: MatmulTile) -> Size:
        return reduce(add, (blocks(it, tile.outputs) for it in self._given.widths))

    def _tile_count(self, tile: MatmulTile) -> Register:
        return self._row_tiles(tile) * self._code.product(
            [*self._given.x.shape[:-2], self._output_tiles(tile)]
        )

    def _launch(
        self, tile: MatmulTile, results: Sequence[Tensor], wanted: Register, exist: bool
    ) -> list[Tensor]:
        code, given, weights = self._code, self._given, self._given.weights
        inputs, count, splits = given.x.shape[-1], self._tile_count(tile), code.index(1)
        steps = blocks(inputs, tile.depth)
        most = min(_MOST_SPLITS, steps // _LEAST_STEPS) if isinstance(steps, int) else 1
        may_split, partial_sums = tile.rows <= SPLIT_ROWS and most > 1, []
        if may_split:  # two workgroups for each multiprocessor keep enough loads in flight
            enough = min(2 * self._family.multiprocessors, ARRIVALS)
            splits = (code.index(enough) // count.max(1)).min(most).max(1)
            size = count * splits * (tile.rows * tile.outputs * (2 if given.activation else 1))
            partial_sums = [code.fresh_tensor([size.where(wanted & splits.compare("ugt", 1), 1)], "f32")]
        form = MatmulForm(
            weight=form_of(
                weights, tile.outputs, tile.depth, tile.rows <= SPLIT_ROWS, self._family.has_float8
            ),
            rows=tile.rows,
            outputs=tile.outputs,
            depth=tile.depth,
            is_depth_ragged=is_ragged(inputs, tile.depth),
            # wgmma needs 64 rows on its left, and takes only that side from registers.
            weight_goes_first=tile.rows < 64 or bool(self._weight.quantization),
            may_split=may_split,
            activation=given.activation.name if given.activation else "",
            is_stack=len(given.x.shape) == 3,
            experts=self._experts,
            padded_experts=power_of_two_from(self._experts),
            shared_by=given.shared_by,
        )
        parts = tuple(tuple(weight.parts[role] for weight in weights) for role in self._weight.parts)
        arguments = {
            "x": given.x,
            "parts": parts,
            "biases": given.biases or None,
            "residual": given.residual,
            "members": self._members,
            "arrivals": self._embedded.arrivals(code) if may_split else None,
            "results": tuple(results),
            "partial_sums": partial_sums[0] if may_split else None,
            "rows": code.index(given.rows),
            "inputs": inputs,
            "outputs": tuple(given.widths),
            "pitches": tuple(tuple(it.shape[-1] for it in role) for role in parts),
            "sizes": tuple(tuple(map(self._matrix_size, role)) for role in parts),
            "row_tiles": self._row_tiles(tile),
            "output_tiles": self._output_tiles(tile),
            "form": form,
        }
        return self._embedded.launch(
            f"{given.label}_{tile.rows}x{tile.outputs}x{tile.depth}",
            "matmul.matmul",
            arguments,
            tile,
            [count, splits],
            updated=results if exist else (),
            made=partial_sums if exist else [*results, *partial_sums],
            wanted=wanted,
        )[: len(results)]

    def _matrix_size(self, part: Tensor) -> Size:
        """How far apart the matrices of a stack lie."""
        return self._code.product(part.shape[1:]) if len(part.shape) == 3 else 0
