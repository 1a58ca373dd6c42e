"""The tiles and grids of attention on tensor cores."""

from dataclasses import replace

from sharding.compiler.kernels.executable import blocks
from sharding.compiler.kernels.gpu.attention import Operands
from sharding.compiler.kernels.gpu.workgroup import power_of_two_from
from sharding.compiler.kernels.interface import Indexed, Whole
from sharding.compiler.kernels.tensor_cores import forms
from sharding.compiler.kernels.tensor_cores.embedding import Embedded
from sharding.compiler.kernels.tensor_cores.tiles import AttentionTile, Schedule
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.batch import Rows

WIDEST_KEYS, WIDEST_VALUES = 640, 512  # beyond these, a tile does not fit into registers and shared memory
FEW_TOKENS = 8  # the keys of a row of up to so many are cut into parts, which fill the card
KEYS_PER_PART, MOST_PARTS = 256, 32
_NARROWEST = 16  # of a product's operands
_JOINED_COLUMNS = 64


def fits(queries: Tensor, value_width: Size) -> bool:
    return static(queries.shape[3]) <= WIDEST_KEYS and static(value_width) <= WIDEST_VALUES


def _span(start: int, stop: int) -> forms.Span:
    return forms.Span(start, stop - start, max(_NARROWEST, power_of_two_from(stop - start)))


def _head_form(
    tile: AttentionTile, width: Size, values: forms.Span, is_one_plane: bool, scale: float
) -> forms.HeadForm:
    width, stop = static(width), values.start + values.width
    are_values_main = is_one_plane and stop <= width and (values.start == 0 or stop == width)
    if are_values_main:
        main, rest = values, _span(0, values.start) if values.start else _span(stop, width)
    else:
        cut = min(width, max(_NARROWEST, power_of_two_from(width + 1) // 2))
        main, rest = _span(0, cut), _span(cut, width)
    return forms.HeadForm(
        main, rest if rest.width else None, values, are_values_main, width, tile.queries, tile.keys, scale
    )


def _row_arguments(rows: Rows[Tensor]) -> dict[str, object]:
    return {"offsets": rows.offsets, "starts": rows.start, "counts": rows.count, "table": rows.table}


class TiledAttention:
    def __init__(self, embedded: Embedded) -> None:
        self._embedded, self._family = embedded, embedded.family

    def _prefill_tile(self, queries: Tensor, value_width: int) -> AttentionTile:
        family, width = self._family, static(queries.shape[3])
        if value_width <= 128 and width <= 192:
            return family.prefill
        return family.wide_prefill if max(width, value_width) <= 256 else family.latent

    def _decode_tile(self, queries: Tensor, value_width: int, group: int) -> AttentionTile:
        """As high as one token's group of heads, where that fits."""
        largest, tile = self._prefill_tile(queries, value_width), self._family.decode
        if largest is not self._family.prefill:
            tile = replace(largest, queries=tile.queries)
        return replace(tile, queries=min(max(tile.queries, power_of_two_from(group)), largest.queries, 64))

    def _cache_form(self, queries: Tensor, cache: Tensor, group: int) -> forms.CacheForm:
        (planes, kv_heads, slots, width), heads = map(static, cache.shape[1:]), static(queries.shape[2])
        return forms.CacheForm(
            planes, kv_heads, slots, width, heads, power_of_two_from(heads), group, self._family.has_float8
        )

    def attend(self, given: Operands) -> Tensor:
        code, how, (_, step, heads, _) = given.queries.code, given.how, given.queries.shape
        batch, group = code.index(given.rows.offsets.shape[0]), how.group or 1
        groups = given.cache.shape[2] if how.group else heads
        longest = code.index(step) + 1 - batch  # that a row can be
        few = longest.min(FEW_TOKENS)

        tile = self._decode_tile(given.queries, how.value_width, group)
        seen = code.index(given.rows.table.shape[1]) * how.held.count
        parts = code.index(blocks(seen.min(how.window) if how.window else seen, KEYS_PER_PART))
        parts = (
            parts.min(code.index(4 * self._family.multiprocessors) // (batch * groups)).min(MOST_PARTS).max(1)
        )
        is_cut = parts.compare("ugt", 1)
        result = how.result(given.queries)
        size = batch * few * parts * (static(heads) * _note_width(how.value_width))
        result, notes = self._embedded.launch(
            "attend_decode",
            "attention.attend",
            self._paged_arguments(
                given, tile, few, result, notes := code.fresh_tensor([size.where(is_cut, 1)], "f32")
            ),
            tile,
            [batch * blocks(few * group, tile.queries), groups, parts],
            made=[result, notes],
        )
        result = self._join(given, notes, result, few, parts)

        tile = self._prefill_tile(given.queries, how.value_width)
        if given.cache.element != given.queries.element:  # converting the keys takes registers
            tile = replace(tile, keys=min(tile.keys, 32))
        return self._embedded.launch(
            "attend_prefill",
            "attention.attend",
            self._paged_arguments(given, tile, 0, result, None),
            tile,
            [code.index(step) * group // tile.queries + batch, groups],
            updated=[result],
            wanted=longest.compare("ugt", FEW_TOKENS),
        )[0]

    def _paged_arguments(
        self, given: Operands, tile: AttentionTile, longest: Size, result: Tensor, notes: Tensor | None
    ) -> dict[str, object]:
        code, how, queries, cache = result.code, given.how, given.queries, given.cache
        values = _span(how.value_start, how.value_start + how.value_width)
        form = forms.PagedForm(
            head=_head_form(tile, queries.shape[3], values, cache.shape[1] == 1, how.scale),
            cache=self._cache_form(queries, cache, how.group),
            window=how.window,
            chunk=how.chunk,
            soft_cap=how.soft_cap,
            reach=static(how.distance_bias.shape[1]) // 2 if how.distance_bias else 0,
            is_last_seen_by_token=bool(how.last_seen and len(how.last_seen.shape) == 2),
            few_tokens=FEW_TOKENS,
            takes_short_rows=notes is not None,
            note_width=_note_width(how.value_width),
            result_width=static(result.shape[3]),
        )
        return {
            "queries": queries,
            "cache": cache,
            "kv_head_of": given.kv_head_of,
            **_row_arguments(given.rows),
            "first_slot": how.held.first,
            "sinks": how.sinks,
            "key_bias": how.key_bias,
            "distance_bias": how.distance_bias,
            "last_seen": how.last_seen,
            "result": result,
            "notes": notes,
            "step": code.index(queries.shape[1]),
            "batch": code.index(given.rows.offsets.shape[0]),
            "table_width": given.rows.table.shape[1],
            "bias_width": how.key_bias.shape[1] if how.key_bias else 0,
            "longest": longest,
            "form": form,
        }

    def _join(self, given: Operands, notes: Tensor, result: Tensor, few: Register, parts: Register) -> Tensor:
        code, rows, heads, width = result.code, given.rows, static(result.shape[2]), given.how.value_width
        batch = code.index(rows.offsets.shape[0])
        arguments = {
            "notes": notes,
            "offsets": rows.offsets,
            "counts": rows.count,
            "result": result,
            "step": code.index(result.shape[1]),
            "batch": batch,
            "longest": few,
            "parts": parts,
            "form": forms.JoinForm(
                heads,
                width,
                _note_width(width),
                static(result.shape[3]),
                _JOINED_COLUMNS,
                MOST_PARTS,
                FEW_TOKENS,
            ),
        }
        return self._embedded.launch(
            "join_parts",
            "attention.join_parts",
            arguments,
            Schedule(warps=2, stages=1),
            [batch * few, heads, blocks(width, _JOINED_COLUMNS)],
            updated=[result],
            wanted=parts.compare("ugt", 1),
        )[0]

    def attend_to_chosen(self, given: Indexed) -> list[Tensor]:
        code, queries, cache, results = given.queries.code, given.queries, given.cache, given.results()
        tile = self._decode_tile(queries, given.value_width, given.most_heads)
        values = _span(given.value_start, given.value_start + given.value_width)
        form = forms.IndexedForm(
            head=_head_form(tile, queries.shape[3], values, cache.shape[1] == 1, given.scale),
            cache=self._cache_form(queries, cache, given.most_heads),
            tokens_per_entry=given.group,
            chosen_heads=static(given.chosen.shape[2]) if given.chosen else 0,
            head_tiles=static(blocks(given.most_heads, tile.queries)),
        )
        arguments = {
            "queries": queries,
            "cache": cache,
            "kv_head_of": given.kv_head_of,
            **_row_arguments(given.rows),
            "first_slot": given.held.first,
            "chosen": given.chosen,
            "result": results[0],
            "log_weights": results[1],
            "batch": code.index(given.rows.offsets.shape[0]),
            "table_width": given.rows.table.shape[1],
            "chosen_width": given.chosen.shape[3] if given.chosen else 0,
            "form": form,
        }
        grid = [code.product([queries.shape[1], form.head_tiles]), cache.shape[2]]
        function = "indexed_attention.attend_to_chosen"
        return self._embedded.launch("attend_to_chosen", function, arguments, tile, grid, made=results)

    def attend_to_all(self, given: Whole) -> Tensor:
        result, mask, (batch, heads, length, width) = given.result(), given.mask, given.queries.shape
        code, values = result.code, _span(0, static(result.shape[3]))
        tile, shape = self._prefill_tile(given.queries, values.width), mask.shape if mask else ()
        is_by_query = bool(shape and shape[2] != 1)
        if is_by_query and tile is self._family.prefill:  # a tile of the mask takes registers too
            tile = self._family.wide_prefill
        arguments = {
            "queries": given.queries,
            "keys": given.keys,
            "values": given.values,
            "mask": mask,
            "result": result,
            "heads": heads,
            "length": length,
            "key_count": given.keys.shape[2],
            "mask_strides": tuple(
                0 if it == 1 else code.product(shape[at + 1 :]) for at, it in enumerate(shape)
            )
            or None,
            "form": forms.WholeForm(
                _head_form(tile, width, values, False, given.scale),
                bool(mask and mask.element != "i1"),
                is_by_query,
            ),
        }
        grid = [code.product([batch, heads, blocks(length, tile.queries)])]
        function = "whole_attention.attend_to_all"
        return self._embedded.launch("attend_to_all", function, arguments, tile, grid, made=[result])[0]


def _note_width(value_width: int) -> int:
    """A part's values, its maximum score and the sum of its probabilities, in whole accesses of 16 bytes."""
    return static(blocks(value_width + 2, 4)) * 4
