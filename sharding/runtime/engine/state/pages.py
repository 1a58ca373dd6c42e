"""Paged state: the keys and values of every token, or only of those within a sliding window."""

from array import array
from collections.abc import Reversible

import numpy as np

from sharding.ir.paging import PAGE_SIZE, pages_for
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.manager import SNAPSHOT_INTERVAL, Manager
from sharding.runtime.engine.state.pool import Copy, Pool, Worth
from sharding.theta.layout import Array

_GONE = -1  # in a table, a page that the window has passed


class Pages(Manager):
    """A sequence holds pages for all its tokens. A full page is published under the tokens up to its end."""

    _input = "page_table"

    def __init__(self, size: int, copy: Copy) -> None:
        self.pool, self._copy = Pool(size), copy
        self._tables: dict[Sequence, array[int]] = {}

    def _first(self, position: int) -> int:
        """The first page that a token at this position sees."""
        return 0

    def _table(self, sequence: Sequence) -> "array[int]":
        if sequence not in self._tables:
            self._tables[sequence] = array("i")
        return self._tables[sequence]

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """For a whole prompt at once. A newcomer leaves the others a page each, lest it be preempted."""
        spare = 0
        if not sequence.is_running:
            growing = (it for it, table in self._tables.items() if len(table) < pages_for(it.longest))
            spare = sum(it is not sequence for it in growing)
        return self._extend(sequence, max(stop, len(sequence.tokens)), spare)

    def _extend(self, sequence: Sequence, stop: int, spare: int = 0) -> bool:
        table, (page, within) = self._table(sequence), divmod(sequence.computed, PAGE_SIZE)
        if within:
            if (own := self.pool.writable(table[page], self._copy)) is None:
                return False
            table[page] = own
        if (lacking := pages_for(stop) - len(table)) > 0:
            if lacking + spare > self.pool.free:
                return False
            table.extend(self.pool.take() for _ in range(lacking))
        return True

    def cached(self, sequence: Sequence, stop: int) -> int:
        page = sequence.computed // PAGE_SIZE
        while page < stop // PAGE_SIZE and self.pool.find(sequence.key(page)) is not None:
            page += 1
        return page * PAGE_SIZE

    def share(self, sequence: Sequence, stop: int) -> None:
        table, first, end = self._table(sequence), self._first(stop), stop // PAGE_SIZE
        table.extend([_GONE] * (end - len(table)))
        for page in range(max(first, sequence.computed // PAGE_SIZE), end):
            found = self.pool.find(sequence.key(page))
            assert found is not None
            self.pool.retain(found)
            self._drop(table[page : page + 1])
            table[page] = found
        self._drop(table[:first])
        table[:first] = array("i", [_GONE] * first)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._tables[child] = table = self._table(parent)[: pages_for(parent.computed)]
        for page in table:
            if page != _GONE:
                self.pool.retain(page)

    def truncate(self, sequence: Sequence, stop: int) -> bool:
        table = self._table(sequence)
        if _GONE in table[self._first(stop) : pages_for(stop)]:
            return False
        self._drop(table[pages_for(stop) :])
        del table[pages_for(stop) :]
        return True

    def release(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        table = self._tables.pop(sequence, ())
        for page in table if is_spoiled else ():
            self.pool.unpublish(page)
        self._drop(table)

    def _drop(self, pages: Reversible[int]) -> None:
        """The last first, since a page is of no use without those before it."""
        self.pool.release(page for page in reversed(pages) if page != _GONE)

    def advance(self, span: Span) -> None:
        for page in range(span.start // PAGE_SIZE, span.stop // PAGE_SIZE):
            self.pool.publish(self._tables[span.sequence][page], span.sequence.key(page))

    def inputs(self, spans: list[Span], width: int) -> dict[str, Array]:
        tables = array("i", [0]) * (len(spans) * width)
        for at, span in zip(range(0, len(tables), width), spans, strict=True):
            own, first = self._tables[span.sequence][:width], self._first(span.start)
            if first:  # a kernel may read a little before the window, and must find no other's NaN there
                own[:first] = own[first : first + 1] * first
            tables[at : at + len(own)] = own
        return {self._input: np.frombuffer(tables, np.int32).reshape(len(spans), width)}


class WindowPages(Pages):
    """A sequence holds the pages of its window. Those before a position are a snapshot to resume from."""

    _input = "window_table"

    def __init__(self, size: int, copy: Copy, window: int) -> None:
        super().__init__(size, copy)
        self._window = window

    def _first(self, position: int) -> int:
        return max(0, position + 1 - self._window) // PAGE_SIZE

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        return self._extend(sequence, stop)

    def limit(self, sequence: Sequence, stop: int) -> int:
        room = (len(self._table(sequence)) + self.pool.free) * PAGE_SIZE
        return min(stop, max(room, sequence.computed + 1))

    def cached(self, sequence: Sequence, stop: int) -> int:
        end, held = stop // PAGE_SIZE, sequence.computed // PAGE_SIZE
        page = end - 1
        while page >= max(held, self._first(end * PAGE_SIZE)):
            if self.pool.find(sequence.key(page)) is None:
                end = page
            page -= 1
        return end * PAGE_SIZE

    def advance(self, span: Span) -> None:
        super().advance(span)
        table = self._tables[span.sequence]
        for page in range(self._first(span.start), self._first(span.stop)):
            self.pool.release([table[page]], self._worth(span.sequence, page))
            table[page] = _GONE

    def _worth(self, sequence: Sequence, page: int) -> Worth:
        def is_in_window_before(position: int) -> bool:
            return self._first(position) <= page < position // PAGE_SIZE

        if any(map(is_in_window_before, sequence.branch_points)):
            return Worth.LIKELY
        interval = -(-2 * self._window // SNAPSHOT_INTERVAL) * SNAPSHOT_INTERVAL
        return (
            Worth.INTERVAL
            if is_in_window_before((page * PAGE_SIZE // interval + 1) * interval)
            else Worth.PASSED
        )
