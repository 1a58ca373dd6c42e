"""The engine: add a request, step, cancel. It knows pages, slots and stages, and nothing of text.

Every stage sees the calls in the same order. So a page counts as filled, or as free again, from the moment
that the call is made, and what the engine does never depends on timing.
"""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np

from sharding.bundle.manifest import Model
from sharding.ir.encoder import ENCODE
from sharding.ir.paging import CHUNK_TOKENS, chunk_tokens
from sharding.runtime.device.loaded import CLEAR, Values
from sharding.runtime.engine.batching import (
    Span,
    call_of,
    prompt_spans,
    step_spans,
)
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput
from sharding.runtime.engine.non_finite import non_finite_error
from sharding.runtime.engine.pages import PagePool
from sharding.runtime.engine.request import Event, Finish, Request, Row
from sharding.theta.layout import Array


class Stages(Protocol):
    """What the engine needs of a `Pipeline`."""

    @property
    def depth(self) -> int: ...

    def submit(self, function: str, inputs: Values) -> Future[Values]: ...


@dataclass
class Totals:
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Engine:
    def __init__(
        self, pipeline: Stages, model: Model, capacity: Capacity, prompts_first: bool = False
    ) -> None:
        """With `prompts_first`, rows wait for others' prompts. Otherwise they get a token between chunks."""
        self.pool, self.totals = PagePool(capacity.pages), Totals()
        self.running: list[Row] = []
        self.waiting: deque[Row] = deque()
        self._pipeline, self._model, self._capacity = pipeline, model, capacity
        self._prompts_first = prompts_first
        self._window_pages = list(range(capacity.pools.window_pages))  # enough for whatever `pool` allows
        self._sources = PagePool(capacity.batch)  # each "page" is the place of one source's state
        self._rows: dict[Request, Row] = {}
        self._slots = list(reversed(range(capacity.batch)))
        # Each call under way, with the places of those spans whose logits are wanted.
        self._flying: deque[tuple[Future[Values], list[Span], set[int]]] = deque()
        self._arrivals, self._turns = count(), count(1)
        self._chunks = 0
        self._tokens_since_step = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._rows or self._flying)

    def add(self, request: Request) -> None:
        self._capacity.check(request.prompt, request.max_new_tokens, request.name)
        self._rows[request] = row = Row(request, self._capacity, next(self._arrivals))
        self.waiting.append(row)
        self.totals.prompt_tokens += request.asked_tokens

    def cancel(self, request: Request) -> None:
        """Its pages are free at once, and it has no more events. A finished request is left alone."""
        if (row := self._rows.pop(request, None)) is None:
            return
        if row.slot is None:
            self.waiting.remove(row)
        else:
            self._unseat(row)

    def step(self) -> list[Event]:
        """Give every stage a call, and wait for the oldest."""
        self._admit()
        while len(self._flying) < self._pipeline.depth and (spans := self._next_spans()):
            self._send(spans)
        if not self._flying:
            return []
        future, spans, wanted = self._flying.popleft()
        logits = future.result().get("logits", ())
        is_finite = [np.isfinite(it.max()) for it in logits]
        events = []
        for place, (row, _, stop) in enumerate(spans):
            if row.request not in self._rows:
                continue
            if not is_finite[place]:
                what = f"the logits of {row.request.name} at position {stop - 1} are not finite"
                events.append(self._fail(row, stop - 1, logits[place], non_finite_error(what, self._model)))
            elif place in wanted:
                events.append(self._land(row, stop - 1, logits[place]))
        if not all(is_finite):
            self._start_afresh()
        for row in sorted(self.running, key=lambda row: row.arrival):
            self._grow(row)
        return events

    def _start_afresh(self) -> None:
        """NaN that is left in a page would spoil its next row, even where that row's mask hides it."""
        for row in sorted(self.running, key=lambda row: -row.arrival):
            self._send_back(row)
        self.pool, self._sources = PagePool(self.pool.size), PagePool(self._sources.size)
        self._flying.append((self._pipeline.submit(CLEAR, {}), [], set()))

    def _admit(self) -> None:
        while self.waiting and self._slots and not (row := self.waiting[0]).awaited:
            self._share(row)
            self._take_over(row)
            lacking = self._capacity.pages_for(len(row.tokens)) - len(row.pages)
            # A row that took the last pages would only be sent back.
            if lacking + sum(other.may_grow for other in self.running) > self.pool.free:
                self._forget(row)
                return
            row.pages += [self.pool.take() for _ in range(lacking)]
            row.slot = self._slots.pop()
            self.running.append(self.waiting.popleft())
            if row.request.source:
                row.source_slot = self._encoded(row.request.source)

    def _encoded(self, source: EncoderInput) -> int:
        if (slot := self._sources.share(source.key)) is None:
            self._sources.publish(slot := self._sources.take(), source.key)
            future = self._pipeline.submit(ENCODE, source.call(slot * self._capacity.source_pages))
            self._flying.append((future, [], set()))
        return slot

    def _take_over(self, row: Row) -> None:
        """A beam's first heir goes on in its last page. The others compute that page again."""
        known = len(row.tokens) - 1
        is_within = row.request.is_beam and 0 < known - row.sent < self._capacity.page_size
        if is_within and (page := self.pool.claim(row.key_up_to(known))) is not None:
            row.pages, row.sent = [*row.pages, page], known

    def _share(self, row: Row) -> None:
        """Skip the pages that some row has filled with the same tokens."""
        while (key := row.next_key()) and (page := self.pool.share(key)) is not None:
            place = row.sent // self._capacity.page_size
            self.pool.release(row.pages[place : place + 1])
            row.pages[place : place + 1] = [page]
            row.sent += self._capacity.page_size
            if row.wanted < len(row.request.prompt):
                row.reused += self._capacity.page_size

    def _grow(self, row: Row) -> None:
        """Find a page for its new token. The latest rows make way, so the earliest always gets on."""
        while row.slot is not None and len(row.pages) < self._capacity.pages_for(len(row.tokens)):
            if self.pool.free:
                row.pages.append(self.pool.take())
            else:
                self.totals.preemptions += 1
                self._send_back(max(self.running, key=lambda row: row.arrival))

    def _send_back(self, row: Row) -> None:
        """It keeps its tokens, and is computed again when there is room."""
        self._unseat(row)
        self.waiting.appendleft(row)

    def _unseat(self, row: Row) -> None:
        assert row.slot is not None
        self.running.remove(row)
        self._slots.append(row.slot)
        if row.source_slot is not None:
            self._sources.release([row.source_slot])
        page, within = divmod(row.sent, self._capacity.page_size)
        if row.request.is_beam and within and not self._capacity.has_slots:
            self.pool.publish(row.pages[page], row.key_up_to(row.sent))
        self._forget(row)

    def _forget(self, row: Row) -> None:
        self.pool.release(row.pages)
        self._window_pages += row.ring
        row.slot, row.pages, row.ring, row.sent = None, [], [], 0
        if row.wanted < len(row.request.prompt):
            row.reused = 0

    def _next_spans(self) -> list[Span]:
        for row in self.running:
            self._share(row)
        prompts = [row for row in self.running if row.prefills]
        stepping = [row for row in self.running if not row.prefills]
        ready = sorted((row for row in stepping if row.unsent or row.revisits), key=lambda row: row.turn)
        depth = self._pipeline.depth
        if self._chunks % 2:  # so that a short prompt does not wait for all of a long one
            prompts.sort(key=lambda row: row.unsent)
        spans = prompt_spans(
            prompts, chunk_tokens(sum(len(row.tokens) for row in self.running), depth), self._capacity
        )
        self._tokens_since_step += sum(span.stop - span.start for span in spans)
        if spans and (not ready or self._prompts_first or self._tokens_since_step <= CHUNK_TOKENS):
            self._chunks += 1
            return spans
        self._tokens_since_step = 0
        # The rows go round in as many groups as the pipeline is deep, so that no stage is idle.
        return step_spans(ready, -(-len(stepping) // depth), self._capacity)

    def _send(self, spans: list[Span]) -> None:
        for row in (span.row for span in spans):
            while len(row.ring) < min(self._capacity.ring, len(row.pages)):
                row.ring.append(self._window_pages.pop())
        for image in (it for span in spans for it in span.images if it.features is None):
            image.features = self._pipeline.submit(ENCODE, image.source.call(0)).result()["features"]
        future = self._pipeline.submit(*call_of(spans, self._capacity))
        size, turn, wanted = self._capacity.page_size, next(self._turns), set()
        for place, span in enumerate(spans):
            row = span.row
            if not self._capacity.has_slots:
                for page in range(row.sent // size, span.stop // size):
                    self.pool.publish(row.pages[page], row.key(page))
            row.sent, row.turn = max(row.sent, span.stop), turn
            if span.stop - 1 == row.wanted:
                row.wanted += 1
                row.awaited += 1
                wanted.add(place)
        self._flying.append((future, spans, wanted))

    def _land(self, row: Row, position: int, logits: Array) -> Event:
        row.awaited -= 1
        try:
            token, finish = self._follow(row, position, logits)
        except Exception as error:
            return self._fail(row, position, logits, error)
        if finish:
            self.cancel(row.request)
        return Event(row.request, position, logits, token, finish, reused=row.reused)

    def _fail(self, row: Row, position: int, logits: Array, error: Exception) -> Event:
        self.cancel(row.request)
        return Event(row.request, position, logits, error=error)

    def _follow(self, row: Row, position: int, logits: Array) -> tuple[int | None, Finish | None]:
        request = row.request
        if position + 1 < len(request.prompt):
            return request.prompt[position + 1], None
        if position + 1 == len(request.prompt):
            self.totals.reused_tokens += row.reused
        if not request.max_new_tokens:
            return None, "length"
        row.tokens.append(token := request.choose(logits))
        self.totals.generated_tokens += 1
        if token in request.ends:
            return token, "stop"
        if len(row.tokens) - 1 == self._capacity.refill_at:
            row.keys.clear()
            if row.slot is not None:
                self._send_back(row)
        is_full = len(row.tokens) == len(request.prompt) + request.max_new_tokens
        return token, "length" if is_full else None
