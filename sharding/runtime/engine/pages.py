"""The pool of cache pages. A full page is known by all the tokens up to its end, so rows can share it."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """`before` is the key of the page before."""
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but worth keeping; the oldest goes first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """A page to write to. One must be free."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """The page that holds this already, if any does."""
        if (page := self._pages.get(key)) is not None:
            self._users[page] += 1
            self._idle.pop(page, None)
        return page

    def claim(self, key: bytes) -> int | None:
        """A part-filled page that was left under this key, to go on writing to."""
        if (page := self.share(key)) is not None:
            del self._pages[self._keys.pop(page)]
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        """Last first, since a page is of no use without those before it."""
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)
