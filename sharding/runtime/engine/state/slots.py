"""Recurrent state: one slot sums up all of a sequence's tokens, so it can be resumed only from a snapshot."""

import numpy as np

from sharding.ir.paging import PAGE_SIZE
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.manager import SNAPSHOT_INTERVAL, Manager
from sharding.runtime.engine.state.pool import Copy, Pool, Worth
from sharding.theta.layout import Array


class Slots(Manager):
    """A snapshot is a slot that is published, after which its sequence goes on in a copy.

    One is made at each branch point, at intervals, and after the last full page of an answer.
    """

    def __init__(self, size: int, copy: Copy) -> None:
        self.pool, self._copy = Pool(size), copy
        self._slots: dict[Sequence, int] = {}
        self._snapshots: dict[Sequence, dict[int, bytes]] = {}  # the keys of those that it made, by position
        # For each, a position before its drafts, and the slot there.
        self._ways_back: dict[Sequence, tuple[int, int]] = {}

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        if (before := self._slots.get(sequence)) is None:
            slot = self.pool.take() if self.pool.free else None
        else:
            is_interval = (
                sequence.computed < len(sequence.request.prompt)
                and sequence.computed not in sequence.branch_points
            )
            slot = self.pool.writable(before, self._copy, Worth.INTERVAL if is_interval else Worth.LIKELY)
        if slot is not None:
            self._slots[sequence] = slot
        return slot is not None

    def _snapshot(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(sequence.key(position // PAGE_SIZE - 1))

    def cached(self, sequence: Sequence, stop: int) -> int:
        positions = range(stop // PAGE_SIZE * PAGE_SIZE, sequence.computed, -PAGE_SIZE)
        return next((it for it in positions if self._snapshot(sequence, it) is not None), 0)

    def share(self, sequence: Sequence, stop: int) -> None:
        found = self._snapshot(sequence, stop)
        assert found is not None
        self.pool.retain(found)
        self.pool.release([self._slots[sequence]] if sequence in self._slots else [])
        self._slots[sequence] = found

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._slots[child] = self.pool.retain(self._slots[parent])

    def truncate(self, sequence: Sequence, stop: int) -> bool:
        if stop == sequence.computed:
            return True
        if self._ways_back.get(sequence, (None,))[0] != stop:
            return False
        self.pool.release([self._slots[sequence]])
        _, self._slots[sequence] = self._ways_back.pop(sequence)
        return True

    def keep_way_back(self, sequence: Sequence) -> bool:
        if sequence not in self._ways_back and self.pool.free:
            self._ways_back[sequence] = sequence.computed, (slot := self.pool.take())
            self._copy(self._slots[sequence], slot)
        return sequence in self._ways_back

    def way_back(self, sequence: Sequence, stop: int) -> int:
        return self._ways_back.get(sequence, (stop,))[0] if stop < sequence.computed else stop

    def _drop_way_back(self, sequence: Sequence) -> None:
        self.pool.release(self._ways_back.pop(sequence, ())[1:])

    def release(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        self._drop_way_back(sequence)
        keys, slot = self._snapshots.pop(sequence, {}).values(), self._slots.pop(sequence, None)
        for block in (*map(self.pool.find, keys), slot) if is_spoiled else ():
            if block is not None:
                self.pool.unpublish(block)
        self.pool.release([] if slot is None else [slot])

    def limit(self, sequence: Sequence, stop: int) -> int:
        if not self.pool.free:
            return stop
        interval = (sequence.computed // SNAPSHOT_INTERVAL + 1) * SNAPSHOT_INTERVAL
        return min(it for it in (stop, interval, *sequence.branch_points) if it > sequence.computed)

    def advance(self, span: Span) -> None:
        sequence, stop = span.sequence, span.stop
        self._drop_way_back(sequence)
        is_answer = stop > len(sequence.request.prompt) and span.stop - span.start == 1
        if stop % PAGE_SIZE or not (
            is_answer or stop in sequence.branch_points or not stop % SNAPSHOT_INTERVAL
        ):
            return
        made = self._snapshots.setdefault(sequence, {})
        if is_answer and stop - PAGE_SIZE > len(sequence.request.prompt):
            earlier = self.pool.find(made.pop(stop - PAGE_SIZE, b""))
            if earlier is not None:
                self.pool.unpublish(earlier)
        made[stop] = sequence.key(stop // PAGE_SIZE - 1)
        self.pool.publish(self._slots[sequence], made[stop])

    def inputs(self, spans: list[Span], width: int) -> dict[str, Array]:
        return {"slots": np.array([self._slots[span.sequence] for span in spans], np.int32)}
