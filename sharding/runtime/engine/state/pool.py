"""A pool of blocks of state, such as pages or slots, which sequences share by reference count."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import IntEnum

Copy = Callable[[int, int], None]  # on every device, from one block to another


class Worth(IntEnum):
    """Of a published block without users. The least worth is evicted first, and of those the oldest."""

    PASSED = 0  # only a sequence that parts at just this place could use it
    INTERVAL = 1
    LIKELY = 2


class Pool:
    """A published block is known by a key and never changes. It outlives its users until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle = [OrderedDict[int, None]() for _ in Worth]
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + sum(map(len, self._idle))

    def take(self) -> int:
        """A block to write to. One must be free."""
        if not self._blank:
            self.unpublish(next(iter(next(filter(None, self._idle)))))
        self._users[block := self._blank.pop()] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def retain(self, block: int) -> int:
        self._users[block] += 1
        self._wake(block)
        return block

    def _wake(self, block: int) -> None:
        for idle in self._idle:
            idle.pop(block, None)

    def is_exclusive(self, block: int) -> bool:
        return self._users[block] == 1 and block not in self._keys

    def writable(self, block: int, copy: Copy, worth: Worth = Worth.LIKELY) -> int | None:
        """The block, or a copy in its place if others may read it. None if no block is free for that."""
        if self._users[block] == 1 and not self.free:
            self.unpublish(block)
        if self.is_exclusive(block):
            return block
        if not self.free:
            return None
        copy(block, own := self.take())
        self.release([block], worth)
        return own

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._blocks and block not in self._keys:
            self._blocks[key], self._keys[block] = block, key

    def unpublish(self, block: int) -> None:
        if (key := self._keys.pop(block, None)) is None:
            return
        del self._blocks[key]
        if not self._users[block]:
            self._wake(block)
            self._blank.append(block)

    def release(self, blocks: Iterable[int], worth: Worth = Worth.LIKELY) -> None:
        for block in blocks:
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._keys:
                self._idle[worth][block] = None
            else:
                self._blank.append(block)
