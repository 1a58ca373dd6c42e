"""Which tokens of each page a rank's cache holds, where a stage splits its cache by tokens."""

from dataclasses import dataclass

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.mlir import Register, Tensor
from sharding.ir.paging import PAGE_SIZE


@dataclass(frozen=True)
class HeldSlots:
    """A run of every page's slots. A `key` counts a row's held tokens, and a `position` all of them."""

    count: int = PAGE_SIZE
    first: Tensor | None = None  # one int32; without it the cache is whole, and keys are positions

    @property
    def is_split(self) -> bool:
        return self.first is not None

    def _first(self, kernel: Kernel, like: Register) -> Register:
        assert self.first
        return like.like(kernel.buffer(self.first)[0,].cast("index_cast", like.element))

    def keys_before(self, kernel: Kernel, position: Register) -> Register:
        if not self.is_split:
            return position
        within = (position % PAGE_SIZE - self._first(kernel, position)).max(0).min(self.count)
        return position // PAGE_SIZE * self.count + within

    def position(self, kernel: Kernel, key: Register) -> Register:
        """Also of a vector of keys."""
        if not self.is_split:
            return key
        return key // self.count * PAGE_SIZE + self._first(kernel, key) + key % self.count

    def holds(self, kernel: Kernel, position: Register) -> Register:
        if not self.is_split:
            return kernel.code.constant(1, "i1")
        return (position % PAGE_SIZE - self._first(kernel, position)).compare("ult", self.count)

    def slot(self, kernel: Kernel, position: Register) -> Register:
        """Within the rank's part of the page. For a token that it does not hold, the nearest."""
        if not self.is_split:
            return position % PAGE_SIZE
        return (position % PAGE_SIZE - self._first(kernel, position)).max(0).min(self.count - 1)


WHOLE_PAGES = HeldSlots()
