"""Attention over chosen keys on a CPU. The lanes run along the heads that share those keys."""

from collections.abc import Sequence

from sharding.compiler.kernels.cpu.paged import KEYS
from sharding.compiler.kernels.cpu.query_tiles import Keys, Located, VectorQueries
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import LOWEST, Indexed
from sharding.compiler.mlir import Register, Size, Tensor, static
from sharding.ir.paging import PAGE_SIZE


def heads_per_tile(unit: VectorUnit, given: Indexed) -> int:
    tile = VectorQueries.size_for(
        unit, static(given.queries.shape[3]), given.value_width, given.queries.element
    )
    while tile > 2 and tile // 2 >= given.most_heads:
        tile //= 2
    return tile


def attend_to_chosen(
    kernel: Kernel, unit: VectorUnit, given: Indexed, place: Sequence[Register], results: Sequence[Tensor]
) -> None:
    """One workgroup: a token, a KV head, and a tile of that one's query heads."""
    code, (index, kv_head, number), cache = kernel.code, place, kernel.buffer(given.cache)
    tile = heads_per_tile(unit, given)
    (row, count), (first, heads) = given.keys_of(kernel, index), given.heads_of(kernel, kv_head)
    first, heads = first + number * tile, (heads - number * tile).min(tile)
    found = kernel.scratch([PAGE_SIZE, 2], "i32")  # the page and the slot of each key of a turn

    def note(at: Register, filled: list[Register]) -> list[Register]:
        entry, is_key = given.entry(kernel, index, kv_head, at)
        for part, value in enumerate(given.place(kernel, row, entry)):
            found[filled[0], part] = value.cast("index_cast", "i32")
        return [(filled[0] + 1).where(is_key, filled[0])]

    def add_turn(at: Register, running: list[Register]) -> list[Register]:
        (filled,) = code.loop(at, (at + PAGE_SIZE).min(count), 1, note, [code.index(0)])

        def score(slot: Register, products: Register) -> Register:
            return (products * given.scale).where(slot.compare("ult", filled), LOWEST)

        def held(plane: int, slot: Register, dim: Size) -> Located:
            page, within = (found[slot.min(filled - 1), it].to_index() for it in range(2))
            return cache, (page, plane, kv_head, within, dim)

        keys = Keys(
            lambda slot, dim: held(KEYS, slot, dim),
            lambda slot, dim: held(static(cache.shape[1]) - 1, slot, dim + given.value_start),
            filled,
            score,
        )
        return code.choose(filled.compare("ne", 0), lambda: queries.add_keys(keys, running), lambda: running)

    with code.when(heads.compare("sgt", 0)):
        asked = kernel.buffer(given.queries)
        queries = VectorQueries(kernel, unit, tile, static(asked.shape[3]), given.value_width)
        queries.load(lambda lane, dim: (asked, (0, index, first + lane.min(heads - 1), dim)))
        maximum, total = code.loop(0, count, PAGE_SIZE, add_turn, [queries.zero + LOWEST, queries.zero])
        total = total.max(1)  # where it saw no key
        queries.store(
            total, heads, lambda lane, dim: (kernel.buffer(results[0]), (0, index, first + lane, dim))
        )
        log_weights = kernel.scratch([tile], "f32")
        log_weights[0,] = maximum + total.apply("math.log")
        with code.each(0, heads) as lane:
            kernel.buffer(results[1])[0, index, first + lane, 0] = log_weights[lane,]
