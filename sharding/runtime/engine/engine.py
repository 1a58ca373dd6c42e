"""The engine: add a request, step, cancel. It knows tokens and stages, and nothing of text."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from sharding.bundle.manifest import Model
from sharding.ir.batch import NON_FINITE, Outputs
from sharding.ir.functions import STEP, TRUNK
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.batching import PreparedStep, Wanted
from sharding.runtime.engine.beams import BeamSearch
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.dropping import drop, is_dropped, new_mark
from sharding.runtime.engine.non_finite import non_finite_error
from sharding.runtime.engine.pipeline import Stages
from sharding.runtime.engine.request import Event, Finish, Request
from sharding.runtime.engine.sampling import Score, listed_score, score_of
from sharding.runtime.engine.scheduler import Scheduler
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.speculation.speculator import Speculation, Speculator
from sharding.runtime.engine.state.combined import State
from sharding.theta.layout import Array

POLL_SECONDS = (
    0.01  # for which a step waits for an encoder or another replica, before new requests get their turn
)


@dataclass
class Totals:
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class _Submitted(NamedTuple):
    step: PreparedStep
    results: Future[Values]
    at: float
    behind: int | None  # so many earlier steps were under way; None if one of them has a row of this one
    mark: Values  # by which it is dropped; only a step of nothing but drafts has one
    function: str


class Engine:
    """Submits the scheduler's steps to the stages, and turns their outputs into events."""

    def __init__(
        self,
        stages: Stages,
        model: Model,
        capacity: Capacity,
        prompts_first: bool = False,
        speculation: Speculation | None = None,
        shares_head: bool = False,
    ) -> None:
        self.state, self.totals = State(capacity, stages.submit), Totals()
        self.scheduler = Scheduler(self.state, capacity, stages.depth, prompts_first)
        self._stages, self._model, self._capacity = stages, model, capacity
        self._sequences: dict[Request, list[Sequence]] = {}
        self._searches: dict[Request, BeamSearch] = {}
        self._in_flight: deque[_Submitted] = deque()
        self._oldest: tuple[_Submitted, PreparedStep | None] | None = None  # with the step that is to follow
        self._speculator = speculation and Speculator(speculation, self.state, capacity)
        self._shares_head = shares_head and not speculation  # a draft's verdict must not wait in a queue
        self._last_result_at = 0.0
        self._arrivals = count()

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences or self._in_flight or self._oldest or self.state.awaited())

    @property
    def is_stepping(self) -> bool:
        """Whether `end_step` is due."""
        return self._oldest is not None

    @property
    def load(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    @property
    def has_room(self) -> bool:
        return self.load < self._capacity.batch

    def cached_tokens(self, request: Request) -> int:
        """How many of its tokens have pages in the prefix cache."""
        sequence = Sequence(request, 0, self._capacity.refill_at)
        return self.state.pages.cached(sequence, sequence.wanted)

    def add(self, request: Request) -> None:
        if not request.generated:
            self._capacity.check(request.prompt, request.max_new_tokens, request.name)
            self.totals.prompt_tokens += request.asked_tokens
        sequence = Sequence(request, next(self._arrivals), self._capacity.refill_at)
        self._sequences[request] = [sequence]
        if request.search:
            self._searches[request] = BeamSearch(sequence, request.search)
        self.scheduler.waiting.append(sequence)

    def cancel(self, request: Request) -> None:
        """Its state is free at once, and it has no more events. A finished request is left alone."""
        self._searches.pop(request, None)
        self._end(self._sequences.pop(request, []))

    def _end(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.is_finished = True
            self.scheduler.remove(sequence)
            if self._speculator:
                self._speculator.forget(sequence)

    def step(self) -> list[Event]:
        """Give every stage a step, and wait for the oldest. The next is prepared meanwhile."""
        awaited = self.begin_step()
        if self.is_stepping:
            return self.end_step()
        if awaited:
            wait([awaited], POLL_SECONDS)
        return []

    def begin_step(self) -> Future[Values] | None:
        """The half of `step` that does not wait. It gives what to wait for: a step, or an encoder."""
        if self._oldest:
            return self._oldest[0].results
        encoding = self.state.awaited()
        while len(self._in_flight) < self._most_in_flight() and (spans := self._next_spans()):
            self._submit(PreparedStep(spans, self.state))
        if not self._in_flight:
            encoding = encoding or self.state.awaited()
            if not encoding and self.scheduler.running and self.scheduler.waiting:
                self.scheduler.preempt()  # beams hold what their last one needs
            return encoding
        oldest = self._in_flight.popleft()
        self._oldest = oldest, self._prepare_after(oldest.step)
        return oldest.results

    def end_step(self) -> list[Event]:
        assert self._oldest
        ((oldest, future, submitted_at, behind, mark, _), following), self._oldest = self._oldest, None
        results = future.result()
        began, self._last_result_at = max(submitted_at, self._last_result_at), time.perf_counter()
        self.state.awaited()
        if is_dropped(mark):
            for wanted in oldest.wanted:
                wanted.sequence.awaited -= 1
            return []
        events = list(self._events(oldest, Outputs.among(results))) if oldest.wanted else []
        for later in self._in_flight:
            if later.mark and all(it.epoch != it.sequence.epoch for it in later.step.wanted):
                drop(later.mark)
        if following:
            self._submit_what_remains(following)
        if self._speculator:
            self._speculator.observe(oldest, results, self._last_result_at - began, behind)
        return events

    def _most_in_flight(self) -> int:
        """A spare chunk lets a stage go on while the next is late. It would delay any row that decodes."""
        depth, running = self._stages.depth, self.scheduler.running
        return depth + (depth > 1 and all(len(it.tokens) <= len(it.request.prompt) for it in running))

    def _next_spans(self) -> list[Span]:
        spans = self.scheduler.next_spans()
        if not self._speculator:
            return spans
        return (
            self._speculator.with_drafts(spans) if spans else self._speculator.ahead(self.scheduler.running)
        )

    def _prepare_after(self, oldest: PreparedStep) -> PreparedStep | None:
        """Only between short steps: before a long one, a request that has just come should get its turn."""
        if not oldest.wants_all:
            return None
        if self._searches or self._speculator:  # which beams or drafts go on is not known yet
            return None
        arriving = {
            it.sequence
            for it in oldest.wanted
            if it.position + 1 == len(it.sequence.tokens) <= it.sequence.longest
        }
        spans = self.scheduler.next_spans(arriving)
        return PreparedStep(spans, self.state) if spans else None

    def _submit_what_remains(self, step: PreparedStep) -> None:
        spans = [span for span in step.spans if span.sequence.is_running]
        if spans:
            self._submit(step if len(spans) == len(step.spans) else PreparedStep(spans, self.state))

    def _submit(self, step: PreparedStep) -> None:
        at = time.perf_counter()
        behind = None if any(span.sequence.awaited for span in step.spans) else len(self._in_flight)
        is_ahead = self._speculator and all(start >= it.certain for it, start, _ in step.spans)
        mark = new_mark() if is_ahead else {}
        function = self._function_for(step)
        results = self._stages.submit(function, {**step.inputs(), **mark})
        self._in_flight.append(_Submitted(step, results, at, behind, mark, function))
        self.scheduler.submitted(step.spans)

    def _function_for(self, step: PreparedStep) -> str:
        """Of steps that follow one another through the stages, every second leaves its head to the first."""
        follows_a_head = self._in_flight and self._in_flight[-1].function == STEP
        return TRUNK if self._shares_head and step.wants_all and follows_a_head else STEP

    def _events(self, step: PreparedStep, outputs: Outputs[Array]) -> Iterator[Event]:
        for index, (wanted, token) in enumerate(zip(step.wanted, outputs.next_tokens.tolist(), strict=True)):
            sequence, request = wanted.sequence, wanted.sequence.request
            sequence.awaited -= 1
            if sequence.is_finished or wanted.epoch != sequence.epoch:
                continue
            logits = None if wanted.kept is None else outputs.logits[wanted.kept]
            if wanted.position + 1 == len(request.prompt) and token != NON_FINITE:
                self.totals.reused_tokens += sequence.reused
            try:
                if token == NON_FINITE:
                    self._recompute_or_fail(wanted)
                elif request.search:
                    assert logits is not None
                    yield from self._search(self._searches[request], sequence, logits)
                else:
                    score = None
                    if wanted.is_chosen and request.logprobs is not None:
                        score = listed_score(outputs, index, request.logprobs)
                    yield self._continue(wanted, token, score, logits)
            except Exception as error:
                self.cancel(request)
                yield Event(request, wanted.position, error=error)

    def _recompute_or_fail(self, wanted: Wanted) -> None:
        """The NaN may have come with state that another sequence left, so then it tries once without any."""
        sequence, position = wanted.sequence, wanted.position
        self.scheduler.restart(sequence, is_spoiled=True)
        if not (sequence.has_shared and sequence.may_share):
            what = f"the logits of {sequence.request.name} at position {position} are not finite"
            raise non_finite_error(what, self._model)
        sequence.may_share = False
        sequence.go_back_to(position)

    def _continue(self, wanted: Wanted, token: int, score: Score | None, logits: Array | None) -> Event:
        sequence, position, request = wanted.sequence, wanted.position, wanted.sequence.request
        finish: Finish | None = None
        if position + 1 < len(request.prompt):
            return Event(request, position, token, None, score, logits, sequence.reused)
        if not request.max_new_tokens:
            self.cancel(request)
            return Event(request, position, None, "length", None, logits, sequence.reused)
        if not wanted.is_chosen:
            assert logits is not None
            token = request.sampler.choose(logits)
            score = None if request.logprobs is None else score_of(logits, token, request.logprobs)
        request.sampler.accept(token)
        was_drafted = bool(sequence.drafts) and sequence.tokens[position + 1] == token
        rejected = 0 if was_drafted else sequence.drafts
        self._extend(sequence, token, was_drafted)
        if token in request.ends or request.sampler.is_complete:
            finish = "stop"
        elif sequence.certain > sequence.longest:
            finish = "length"
        if finish:
            self.cancel(request)
        elif not was_drafted and sequence.is_outgrown:
            self.scheduler.restart(sequence)
        return Event(
            request, position, token, finish, score, logits, sequence.reused, None, was_drafted, rejected
        )

    def _extend(self, sequence: Sequence, token: int, was_drafted: bool) -> None:
        """By the model's own token. If the first draft is another, all drafts are rolled back."""
        self.totals.generated_tokens += 1
        if not self._speculator:
            sequence.append(token)
            return
        self._speculator.note(sequence, length := sequence.certain, token)
        self.totals.accepted_tokens += was_drafted
        self.totals.drafted_tokens += was_drafted or sequence.drafts
        if was_drafted:
            sequence.drafts -= 1
        else:
            if sequence.drafts:
                sequence.go_back_to(length)
            if sequence.computed > length:
                self.state.truncate(sequence, length)
            sequence.append(token)
        self.state.settle(sequence)

    def _search(self, search: BeamSearch, sequence: Sequence, logits: Array) -> Iterator[Event]:
        if not search.has_all(sequence, logits):
            return
        parents = self._sequences[sequence.request]
        self._sequences[sequence.request] = search.advance(self.scheduler.fork)
        self._end(parents)
        if not self._sequences[sequence.request]:
            self.cancel(sequence.request)
            yield from search.events()
