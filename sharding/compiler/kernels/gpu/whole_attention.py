"""Attention over whole tensors on a GPU, as in an encoder."""

from sharding.compiler.kernels.gpu.matrices import Matrix
from sharding.compiler.kernels.gpu.workgroup import Workgroup
from sharding.compiler.kernels.interface import Whole
from sharding.compiler.mlir import Register, Tensor, static


class AllKeys:
    """One head of one item of the batch, as `Blocked` takes it."""

    def __init__(self, kernel: Workgroup, given: Whole, item: Register, head: Register) -> None:
        self.kernel, self._given, self._place = kernel, given, (item, head)
        self.width, self.value_width = (static(it.shape[3]) for it in (given.queries, given.values))
        self.count = kernel.code.index(kernel.size(given.queries.shape[2]))
        self.run = kernel.run_of(8, self.width, self.value_width)

    def _read(self, tensor: Tensor, row: Register, at: Register, lanes: int) -> Register:
        return self.kernel.buffer(tensor).run((*self._place, row, at), lanes)

    def _matrix(self, tensor: Tensor, rows: Register) -> Matrix:
        return Matrix(self.kernel, rows, self.width, lambda *place: self._read(tensor, *place), run=self.run)

    def queries(self) -> Matrix:
        return self._matrix(self._given.queries, self.count)

    def keys(self, end: Register) -> Matrix:
        return self._matrix(self._given.keys, end)

    def value(self, key: Register, at: Register, lanes: int) -> Register:
        return self._read(self._given.values, key, at, lanes)

    def seen(self, first: Register, last: Register) -> tuple[Register, Register]:
        code = self.kernel.code
        return code.index(0), code.index(self.kernel.size(self._given.keys.shape[2]))

    def score(self, product: Register, query: Register, key: Register, end: Register) -> Register:
        given, masked = self._given, None
        if given.mask:
            place = given.mask_place(*self._place, query.min(self.count - 1), key.min(end - 1))
            masked = self.kernel.buffer(given.mask)[place]
        return given.score(product, masked, key.compare("ult", end))

    def before_any_key(self) -> list[Register]:
        return [self.kernel.code.constant(it, "f32") for it in self._given.BEFORE_ANY_KEY]
