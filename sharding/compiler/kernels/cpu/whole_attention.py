"""Attention over whole tensors on a CPU, as in an encoder. It keeps no scores, and skips hidden keys."""

from sharding.compiler.kernels.cpu.outliers import reduced
from sharding.compiler.kernels.cpu.query_tiles import Keys, QueryTile
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task, Whole
from sharding.compiler.mlir import Register, Tensor


def by_keys(kernels: Kernels, mask: Tensor, spare: int) -> Tensor:
    """The mask with its last two dimensions swapped, and room for a vector from any query on."""
    *leading, queries, keys = mask.shape
    if queries == 1:
        return mask.code.reshape(mask, (*leading, keys, 1))
    result = mask.code.fresh_tensor((*leading, keys, queries + spare), mask.element)

    def copy(kernel: Kernel, item: Register, head: Register, key: Register) -> None:
        source, target = kernel.buffer(mask), kernel.buffer(result)
        with kernel.code.each(0, target.shape[3]) as query:
            target[item, head, key, query] = source[item, head, query.min(source.shape[2] - 1), key]

    return kernels.for_each(Task("mask_by_keys", result.shape[:3], copy, [result], cost=256))[0]


def attend_to_all(kernel: Kernel, given: Whole, tile: QueryTile, result: Tensor) -> None:
    """One workgroup: a tile of one head's queries. The mask is `by_keys`, and the keys have spare rows."""
    code, first, head, item = kernel.code, kernel.workgroup(0) * tile.size, *map(kernel.workgroup, (1, 2))
    queries, keys, values = map(kernel.buffer, (given.queries, given.keys, given.values))
    count, end = (code.index(queries.shape[2]) - first).min(tile.size), code.index(values.shape[2])

    def masked(key: Register) -> Register | None:
        if not given.mask:
            return None
        place = given.mask_place(item, head, key.min(end - 1), first)
        own = kernel.buffer(given.mask).vector(place, tile.size if given.mask.shape[3] != 1 else 0)
        return own if own.lanes else own.broadcast(tile.size)

    def add_turn(turn: Register, running: list[Register]) -> list[Register]:
        filled = (end - turn).min(tile.slots)
        own = Keys(
            lambda slot, dim: (keys, (item, head, turn + slot, dim)),
            lambda slot, dim: (values, (item, head, (turn + slot).min(end - 1), dim)),
            filled,
            lambda slot, products: given.score(products, masked(turn + slot), slot.compare("ult", filled)),
        )
        if not given.mask or given.mask.element != "i1":
            return tile.add_keys(own, running)

        def note(slot: Register, so_far: list[Register]) -> list[Register]:
            seen = masked(turn + slot)
            assert seen
            return [so_far[0].apply("arith.ori", seen.cast("extui", "i32"))]

        (seen,) = code.loop(0, filled, 1, note, [code.constant(0, f"vector<{tile.size}xi32>")])
        return code.choose(
            reduced("or", seen).compare("ne", 0), lambda: tile.add_keys(own, running), lambda: running
        )

    tile.load(lambda lane, dim: (queries, (item, head, first + lane.min(count - 1), dim)))
    with tile.set_up():
        _, total = code.loop(0, end, tile.slots, add_turn, [tile.zero + it for it in given.BEFORE_ANY_KEY])
    tile.store(total, count, lambda lane, dim: (kernel.buffer(result), (item, head, first + lane, dim)))
