"""Which sequences run, and which of their tokens go into the next step. It knows no kind of state."""

import time
from collections import deque
from collections.abc import Collection
from itertools import count

from sharding.ir.paging import chunk_tokens
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.combined import State

_SLACK_PARTS = 8  # a chunk grows by up to such a part to end a prompt, whose rest would cost a whole step


class Scheduler:
    """Admits sequences in their order of arrival. When state runs out, the latest is preempted."""

    def __init__(self, state: State, capacity: Capacity, depth: int, prompts_first: bool) -> None:
        """With `prompts_first`, no row gets a token while a prompt is computed."""
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._state, self._capacity, self.depth, self._prompts_first = state, capacity, depth, prompts_first
        self._turns, self._chunks = count(1), 0
        self._burst = 0  # the most tokens of the running sequences, since there was last no prompt to compute

    def remove(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        if sequence.is_running:
            self.running.remove(sequence)
            self._state.release(sequence, is_spoiled=is_spoiled)
        else:
            self.waiting.remove(sequence)
        sequence.is_running = False

    def restart(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        """It keeps its tokens, and is computed again when there is room."""
        self.remove(sequence, is_spoiled=is_spoiled)
        self.waiting.appendleft(sequence)

    def fork(self, parent: Sequence, token: int) -> Sequence:
        child = parent.continued(token)
        if parent.is_running and not child.is_outgrown:
            self._state.fork(parent, child)
            child.is_running = True
            self.running.append(child)
        else:
            self.waiting.appendleft(child)
        return child

    def preempt(self) -> None:
        """Of the latest request's sequences, first one that has nothing to compute."""
        self.preemptions += 1
        self.restart(max(self.running, key=lambda it: (it.arrival, it.computed == len(it.tokens))))

    def next_spans(self, arriving: Collection[Sequence] = ()) -> list[Span]:
        """A token of each decoding sequence, and chunks of prompts in the rest of the step.

        The sequences that are `arriving` will have their next token by the time that the step is submitted.
        """
        self._admit()
        prompts, decoding = list[Sequence](), list[Sequence]()
        for sequence in self.running:
            (prompts if len(sequence.tokens) - sequence.computed > 1 else decoding).append(sequence)
        # Chunks do not shrink as the first of several prompts finish, since short ones cost more a token.
        self._burst = max(self._burst, sum(len(it.tokens) for it in self.running)) if prompts else 0
        ready = [it for it in decoding if it.computed < len(it.tokens) or it in arriving]
        # The rows go round in as many groups as the pipeline is deep, so that no stage is idle.
        most = min(-(-len(decoding) // self.depth), self._capacity.batch, self._capacity.step)
        if len(ready) > most:
            ready.sort(key=lambda it: it.turn)
        is_prefilling = self._prompts_first and any(it.computed < len(it.request.prompt) for it in prompts)
        if is_prefilling and (spans := self._with_chunks([], prompts)):
            return spans
        spans = [
            Span(it, it.computed, it.computed + 1) for it in ready[:most] if self._has_next_token_room(it)
        ]
        spans = self._with_chunks(spans, prompts) if prompts else spans
        return [span for span in spans if span.sequence.is_running]

    def submitted(self, spans: Collection[Span]) -> None:
        turn = next(self._turns)
        for span in spans:
            self._state.advance(span)
            sequence = span.sequence
            sequence.turn = turn
            if span.stop > sequence.wanted:
                sequence.awaited += span.stop - sequence.wanted
                sequence.wanted = span.stop

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._capacity.batch:
            # One that has all its outputs is a beam that waits for the others.
            sequence = next((it for it in self.waiting if it.awaited or it.wanted < len(it.tokens)), None)
            if sequence is None or sequence.awaited:
                return
            skipped = self._state.share(sequence) if sequence.may_share else 0
            if not self._state.reserve(sequence, sequence.computed + 1):
                self._state.release(sequence)
                return
            if sequence.wanted < len(sequence.request.prompt):
                sequence.reused = skipped
            sequence.is_running = True
            sequence.request.admissions.append(time.perf_counter())
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _has_next_token_room(self, sequence: Sequence) -> bool:
        stop = sequence.computed + 1
        return self._reserve(sequence, stop) and self._state.limit(sequence, stop) == stop

    def _reserve(self, sequence: Sequence, stop: int) -> bool:
        """The latest sequences make way, so the earliest always gets on."""
        while sequence.is_running and not self._state.reserve(sequence, stop):
            self.preempt()
        return sequence.is_running

    def _with_chunks(self, spans: list[Span], prompts: list[Sequence]) -> list[Span]:
        capacity, self._chunks = self._capacity, self._chunks + 1
        if self._chunks % 2:  # so that a short prompt does not wait for all of a long one
            prompts.sort(key=lambda it: len(it.tokens) - it.computed)
        chunk = chunk_tokens(self._burst, self.depth, capacity.step)
        tokens, outputs = min(chunk, capacity.step - len(spans)), capacity.outputs - len(spans)
        slack = min(chunk // _SLACK_PARTS, capacity.step - len(spans) - tokens)
        being_filled, is_first = set[bytes | None](), True
        for sequence in prompts:
            if tokens <= 0 or outputs <= 0 or len(spans) == capacity.batch:
                break
            if not sequence.is_running:
                continue
            skipped = self._state.share(sequence) if sequence.may_share else 0
            if sequence.wanted < len(sequence.request.prompt):
                sequence.reused += skipped
            start, key = sequence.computed, sequence.next_key()
            if key and key in being_filled:  # it can share that page after this step
                continue
            end = len(sequence.tokens) if len(sequence.tokens) <= start + tokens + slack else start + tokens
            stop = self._state.limit(sequence, min(end, sequence.wanted + outputs))
            # A chunk that cannot be cut may be longer than the step, beside no other chunk.
            if stop > start and (is_first or stop <= end) and self._reserve(sequence, stop):
                spans.append(Span(sequence, start, stop))
                tokens, outputs, is_first = (
                    tokens - (stop - start),
                    outputs - max(0, stop - sequence.wanted),
                    False,
                )
                being_filled.add(key)
        return spans
