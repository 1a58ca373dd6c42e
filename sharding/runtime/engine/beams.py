"""Beam search over the engine. Each step of each beam is a request, which finds its past in shared pages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sharding.errors import InputError
from sharding.runtime.engine.request import Event, Request, Search
from sharding.runtime.engine.scheduler import Engine
from sharding.theta.layout import Array


@dataclass(frozen=True, eq=False)
class _Beam:
    tokens: tuple[int, ...] = ()
    logits: tuple[Array, ...] = ()  # that each was chosen from
    score: float = 0.0


class _Searching:
    def __init__(self, request: Request, search: Search) -> None:
        self.request, self._search = request, search
        self.finished: list[_Beam] = []  # the best first
        self._go_on([_Beam()])

    def _go_on(self, beams: list[_Beam]) -> None:
        step = replace(self.request, max_new_tokens=0, search=None, is_beam=True)
        self.steps = {replace(step, prompt=[*step.prompt, *beam.tokens]): beam for beam in beams}
        self.logits: dict[Request, Array] = {}

    def advance(self) -> None:
        """Once every step has its logits. No steps are left when the search is over."""
        search, request = self._search, self.request
        width = max(2, 1 + len(request.ends)) * search.beams  # so that enough go on, whichever end
        longer = (it for step in self.steps for it in self._continuations(step, width))
        best, running = sorted(longer, key=lambda it: -it.score)[:width], []
        for rank, beam in enumerate(best):
            if beam.tokens[-1] not in request.ends and len(beam.tokens) < request.max_new_tokens:
                running.append(beam)
            elif rank < search.beams:
                self.finished.append(
                    replace(beam, score=beam.score / len(beam.tokens) ** search.length_penalty)
                )
        self.finished = sorted(self.finished, key=lambda it: -it.score)[: search.beams]
        self._go_on(running[: search.beams] if running and self._may_improve(running[0]) else [])

    def _continuations(self, step: Request, count: int) -> Iterator[_Beam]:
        beam, logits = self.steps[step], self.logits[step]
        shifted = logits - logits.max()
        scores = self._search.adjusted(beam.tokens, shifted - np.log(np.exp(shifted).sum()))
        for token in np.argpartition(scores, -min(count, len(scores)))[-count:].tolist():
            if scores[token] > -np.inf:
                yield _Beam((*beam.tokens, token), (*beam.logits, logits), beam.score + float(scores[token]))

    def _may_improve(self, best: _Beam) -> bool:
        search = self._search
        if len(self.finished) < search.beams:
            return True
        is_patient = search.early_stopping == "never" and search.length_penalty > 0
        length = self.request.max_new_tokens if is_patient else len(best.tokens)
        return search.early_stopping is not True and bool(
            best.score / length**search.length_penalty > self.finished[-1].score
        )

    def events(self) -> Iterator[Event]:
        request = self.request
        if not self.finished:
            yield Event(
                request, 0, np.empty(0), error=InputError("the settings for generating forbid every token")
            )
            return
        best = self.finished[0]
        for count, (token, logits) in enumerate(zip(best.tokens, best.logits, strict=True), start=1):
            event = Event(request, len(request.prompt) + count - 2, logits, token)
            is_last = count == len(best.tokens)
            yield event._replace(finish="stop" if token in request.ends else "length") if is_last else event


class SearchingEngine(Engine):
    """A request with a `search` has all its events at the end."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._searches: dict[Request, _Searching] = {}  # by each of their steps

    def add(self, request: Request) -> None:
        if request.search is None:
            super().add(request)
        else:
            self._add_steps(_Searching(request, request.search))

    def _add_steps(self, searching: _Searching) -> None:
        for step in searching.steps:
            self._searches[step] = searching
            super().add(step)

    def cancel(self, request: Request) -> None:
        super().cancel(request)
        for step in [step for step, it in self._searches.items() if it.request is request]:
            del self._searches[step]
            super().cancel(step)

    def step(self) -> list[Event]:
        return [it for event in super().step() for it in self._outcome(event)]

    def _outcome(self, event: Event) -> Iterator[Event]:
        if not event.request.is_beam:
            yield event
        elif (searching := self._searches.pop(event.request, None)) and event.error:
            self.cancel(searching.request)
            yield event._replace(request=searching.request)
        elif searching:
            searching.logits[event.request] = event.logits
            if len(searching.logits) == len(searching.steps):
                searching.advance()
                self._add_steps(searching)
                yield from () if searching.steps else searching.events()
