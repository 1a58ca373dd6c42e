"""Beam search. Each beam is a sequence, and the beams that go on are forks of those that they continue."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from sharding.errors import InputError
from sharding.runtime.engine.request import Event, Search
from sharding.runtime.engine.sampling import FORBIDDEN, log_softmax, score_of
from sharding.runtime.engine.sequence import Sequence
from sharding.theta.layout import Array


@dataclass(frozen=True, eq=False)
class _Beam:
    tokens: tuple[int, ...] = ()
    logits: tuple[Array, ...] = ()  # that each was chosen from, if the request needs them
    score: float = 0.0


class BeamSearch:
    """One request's beams."""

    def __init__(self, first: Sequence, search: Search) -> None:
        self._request, self._search = first.request, search
        self._beams = {first: _Beam()}
        self._logits: dict[Sequence, Array] = {}
        self._finished: list[_Beam] = []  # the best first

    def has_all(self, sequence: Sequence, logits: Array) -> bool:
        """Take a beam's logits, and say whether every beam now has its own."""
        self._logits[sequence] = logits
        return len(self._logits) == len(self._beams)

    def advance(self, fork: Callable[[Sequence, int], Sequence]) -> list[Sequence]:
        """The beams that go on. There are none when the search is over."""
        search, request, running = self._search, self._request, []
        width = max(2, 1 + len(request.ends)) * search.beams  # so that enough go on, whichever end
        longer = ((parent, beam) for parent in self._beams for beam in self._continuations(parent, width))
        for rank, (parent, beam) in enumerate(sorted(longer, key=lambda it: -it[1].score)[:width]):
            if beam.tokens[-1] not in request.ends and len(beam.tokens) < request.max_new_tokens:
                running.append((parent, beam))
            elif rank < search.beams:
                self._finished.append(
                    replace(beam, score=beam.score / len(beam.tokens) ** search.length_penalty)
                )
        self._finished = sorted(self._finished, key=lambda it: -it.score)[: search.beams]
        running = running[: search.beams] if running and self._may_improve(running[0][1]) else []
        self._beams, self._logits = {fork(parent, beam.tokens[-1]): beam for parent, beam in running}, {}
        return list(self._beams)

    def _continuations(self, sequence: Sequence, count: int) -> Iterator[_Beam]:
        request, beam, logits = self._request, self._beams[sequence], self._logits[sequence]
        scores = request.sampler.after(beam.tokens, log_softmax(logits))
        kept = (*beam.logits, logits) if request.keeps_logits or request.logprobs is not None else ()
        for token in np.argpartition(scores, -min(count, len(scores)))[-count:].tolist():
            if scores[token] > -np.inf:
                yield _Beam((*beam.tokens, token), kept, beam.score + float(scores[token]))

    def _may_improve(self, best: _Beam) -> bool:
        search = self._search
        if len(self._finished) < search.beams:
            return True
        is_patient = search.early_stopping == "never" and search.length_penalty > 0
        length = self._request.max_new_tokens if is_patient else len(best.tokens)
        return search.early_stopping is not True and bool(
            best.score / length**search.length_penalty > self._finished[-1].score
        )

    def events(self) -> Iterator[Event]:
        """Those of the best beam."""
        if not self._finished:
            raise InputError(FORBIDDEN)
        request, best = self._request, self._finished[0]
        for at, token in enumerate(best.tokens):
            event = Event(
                request, len(request.prompt) + at - 1, token, logits=best.logits[at] if best.logits else None
            )
            if request.logprobs is not None:
                event = event._replace(score=score_of(best.logits[at], token, request.logprobs))
            is_last = at + 1 == len(best.tokens)
            yield event._replace(finish="stop" if token in request.ends else "length") if is_last else event
