"""All of a model's state behind the calls that the scheduler makes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from sharding.ir.functions import ENCODE
from sharding.ir.paging import PAGES, SLOTS, WINDOW_PAGES, pages_for
from sharding.runtime.device.loaded import COPY, Values, copy_inputs
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.encoded import Images, Sources
from sharding.runtime.engine.state.manager import Manager
from sharding.runtime.engine.state.pages import Pages, WindowPages
from sharding.runtime.engine.state.slots import Slots
from sharding.theta.layout import Array

_NARROWEST_TABLE = 8


class State:
    """The managers of the kinds that a model has. It keeps `Sequence.computed` true of all of them."""

    def __init__(self, capacity: Capacity, submit: Callable[[str, Values], Future[Values]]) -> None:
        self._capacity, self._submit, pools = capacity, submit, capacity.pools
        self._copies: deque[Future[Values]] = deque()
        self.pages = Pages(pools.pages, partial(self._copy, PAGES))
        self.managers: list[Manager] = [self.pages]
        if capacity.window:
            self.managers.append(
                WindowPages(pools.window_pages, partial(self._copy, WINDOW_PAGES), capacity.window)
            )
        if capacity.has_slots:
            self.managers.append(Slots(pools.slots, partial(self._copy, SLOTS)))
        if capacity.encoder:  # last, so that no other cuts an image, and nothing is encoded without room
            kind = Sources if capacity.encoder.leaves_state else Images
            self.managers.append(kind(capacity, partial(submit, ENCODE)))

    def _copy(self, pool: str, source: int, target: int) -> None:
        self._copies.append(self._submit(COPY, copy_inputs(pool, source, target)))

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        return all(manager.reserve(sequence, stop) for manager in self.managers)

    def share(self, sequence: Sequence) -> int:
        """Skip as many of its tokens as the prefix cache has the state for, and give their number."""
        stop = known = self.pages.cached(sequence, sequence.wanted)
        while (
            stop > sequence.computed
            and (least := min(it.cached(sequence, stop) for it in self.managers)) < stop
        ):
            stop = least
        if known > sequence.computed:
            sequence.branch_at(known)  # another went this far with it, so a third may
        if stop <= sequence.computed:
            return 0
        for manager in self.managers:
            manager.share(sequence, stop)
        skipped, sequence.has_shared = stop - sequence.computed, True
        sequence.computed = sequence.settled = stop
        return skipped

    def fork(self, parent: Sequence, child: Sequence) -> None:
        for manager in self.managers:
            manager.fork(parent, child)
        child.computed = child.settled = parent.computed

    def truncate(self, sequence: Sequence, stop: int) -> None:
        """Forget its tokens from `stop` on. State that cannot be cut back is dropped, for `share` to find."""
        stop = self._way_back(sequence, stop)
        if all(manager.truncate(sequence, stop) for manager in self.managers):
            sequence.computed, sequence.settled = stop, min(stop, sequence.settled)
        else:
            self.release(sequence)

    def keep_way_back(self, sequence: Sequence) -> bool:
        return all(manager.keep_way_back(sequence) for manager in self.managers)

    def _way_back(self, sequence: Sequence, stop: int) -> int:
        return min(manager.way_back(sequence, stop) for manager in self.managers)

    def release(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        for manager in self.managers:
            manager.release(sequence, is_spoiled=is_spoiled)
        sequence.computed = sequence.settled = 0

    def limit(self, sequence: Sequence, stop: int) -> int:
        for manager in self.managers:
            stop = manager.limit(sequence, stop)
        return stop

    def advance(self, span: Span) -> None:
        """Note that a step which computes these tokens has been submitted."""
        span.sequence.computed = span.stop
        self.settle(span.sequence)

    def settle(self, sequence: Sequence) -> None:
        """Managers hear only of tokens that will not be rolled back, so the prefix cache has no others."""
        stop = min(sequence.computed, sequence.certain)
        if sequence.settled < stop and (stop == sequence.computed or self._way_back(sequence, stop) == stop):
            span, sequence.settled = Span(sequence, sequence.settled, stop), stop
            for manager in self.managers:
                manager.advance(span)

    def inputs(self, spans: list[Span]) -> dict[str, Array]:
        """Tables grow by doubling, so that a step's shapes, and with them its recording, seldom change."""
        needed = max(_NARROWEST_TABLE, pages_for(max(span.stop for span in spans)))
        width = min(1 << (needed - 1).bit_length(), pages_for(self._capacity.context))
        inputs = {name: it for manager in self.managers for name, it in manager.inputs(spans, width).items()}
        # A model's signature may name state that none of its layers turned out to keep.
        return {"slots": np.zeros(len(spans), np.int32), "window_table": inputs["page_table"], **inputs}

    def awaited(self) -> Future[Values] | None:
        """The oldest call for the state that is still under way. One that has failed raises its error."""
        while self._copies and self._copies[0].done():
            self._copies.popleft().result()
        return next(filter(None, (manager.awaited() for manager in self.managers)), None)
