"""Attention over chosen keys on a GPU. The heads that share those keys are the rows of a tile."""

from sharding.compiler.kernels.gpu.matrices import Matrix
from sharding.compiler.kernels.gpu.workgroup import Workgroup
from sharding.compiler.kernels.interface import LOWEST, Indexed
from sharding.compiler.mlir import Register, static


class ChosenKeys:
    """One token's heads of one KV head, as `Blocked` takes them."""

    def __init__(self, kernel: Workgroup, given: Indexed, index: Register, kv_head: Register) -> None:
        self.kernel, self.width, self.value_width = kernel, static(given.queries.shape[3]), given.value_width
        self._given, self._index, self._kv_head = given, index, kv_head
        self._row, self._keys = given.keys_of(kernel, index)
        self.first_head, self.count = given.heads_of(kernel, kv_head)
        self.run = kernel.run_of(8, self.width, given.cache.shape[-1], given.value_start, given.value_width)

    def queries(self) -> Matrix:
        def read(head: Register, at: Register, lanes: int) -> Register:
            place = (0, self._index, self.first_head + head, at)
            return self.kernel.buffer(self._given.queries).run(place, lanes)

        return Matrix(self.kernel, self.count, self.width, read, run=self.run)

    def keys(self, end: Register) -> Matrix:
        return Matrix(self.kernel, end, self.width, lambda *place: self._held(0, *place), run=self.run)

    def value(self, key: Register, at: Register, lanes: int) -> Register:
        return self._held(static(self._given.cache.shape[1]) - 1, key, at + self._given.value_start, lanes)

    def _held(self, plane: int, key: Register, at: Register, lanes: int) -> Register:
        entry, is_key = self._given.entry(self.kernel, self._index, self._kv_head, key)
        page, slot = self._given.place(self.kernel, self._row, entry)
        place = (page, plane, self._kv_head, slot, at)
        return self.kernel.buffer(self._given.cache).run(place, lanes).where(is_key, 0)

    def seen(self, first: Register, last: Register) -> tuple[Register, Register]:
        return self.kernel.code.index(0), self._keys

    def score(self, product: Register, head: Register, key: Register, end: Register) -> Register:
        _, is_key = self._given.entry(self.kernel, self._index, self._kv_head, key.min(end - 1))
        return (product * self._given.scale).where(is_key & key.compare("ult", end), LOWEST)

    def before_any_key(self) -> list[Register]:
        return [self.kernel.code.constant(it, "f32") for it in (LOWEST, 1)]
