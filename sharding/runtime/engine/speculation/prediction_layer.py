"""Drafts from the checkpoint's own multi-token prediction layer, which the last stage has as `draft`.

Its position i takes the model's hidden state at i and the token at i + 1, and guesses the token at i + 2. For
further guesses its own hidden state stands in. Its cache lies in the model's pages, so it is shared and cut
back with those.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from sharding.ir.batch import HIDDEN, NON_FINITE, PREVIOUS, Outputs
from sharding.ir.functions import DRAFT
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.batching import guessing_inputs
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.speculation.drafter import Drafter, Guess
from sharding.runtime.engine.state.combined import State
from sharding.theta.layout import Array


class _Asked(NamedTuple):
    """Where a call's results have the guess that follows so many tokens."""

    length: int
    results: Future[Values]
    output: int
    token: int


class PredictionLayer(Drafter):
    looks_ahead = False

    def __init__(self, submit: Callable[[str, Values], Future[Values]]) -> None:
        self._submit = submit
        self._asked: dict[Sequence, _Asked] = {}
        self._calls: list[Future[Values]] = []
        self._state: State | None = None

    def observe(self, spans: list[Span], results: Values, state: State) -> None:
        """Fills the cache for the tokens that turned out right, and asks for each sequence's first guess."""
        self._state, offset, own, hidden = state, 0, [], []
        for sequence, start, stop in spans:
            self._asked.pop(sequence, None)
            right = min(stop, sequence.certain - 1)
            if (
                start < right
                and sequence.is_running
                and (right <= sequence.computed or state.reserve(sequence, right))
            ):
                own.append(Span(sequence, start, right))
                hidden.append(results[HIDDEN][:, offset : offset + right - start])
            offset += stop - start
        if own:
            self._call(own, hidden)

    def _call(self, spans: list[Span], hidden: list[Array]) -> None:
        assert self._state
        tokens = [it for sequence, start, stop in spans for it in sequence.tokens[start + 1 : stop + 1]]
        draws = [it.draw_for_draft() if stop + 1 == len(it.tokens) else None for it, _, stop in spans]
        inputs = guessing_inputs(spans, self._state, tokens, draws)
        results = self._submit(DRAFT, inputs | {PREVIOUS: np.concatenate(hidden, 1).astype(np.float32)})
        ready = (span.sequence for span, draw in zip(spans, draws, strict=True) if draw)
        for output, (sequence, token) in enumerate(zip(ready, inputs["wanted"].tolist(), strict=True)):
            self._asked[sequence] = _Asked(len(sequence.tokens), results, output, token)
        while self._calls and self._calls[0].done():
            self._calls.pop(0).result()  # a device's failure is the engine's
        self._calls.append(results)

    def guess(self, sequences: list[Sequence]) -> list[Guess | None]:
        asked = {it: self._asked[it] for it in sequences if it in self._asked}
        if behind := {it: own for it, own in asked.items() if it.drafts and own.length + 1 == len(it.tokens)}:
            spans = [Span(it, own.length - 1, own.length) for it, own in behind.items()]
            self._call(spans, [it.results.result()[HIDDEN][:, it.token, None] for it in behind.values()])
        return list(map(self._answer, sequences))

    def _answer(self, sequence: Sequence) -> Guess | None:
        if not (asked := self._asked.get(sequence)) or asked.length != len(sequence.tokens):
            return None
        outputs = Outputs.among(asked.results.result())
        token = int(outputs.next_tokens[asked.output])
        return None if token == NON_FINITE else Guess.of_model(token, outputs.logprobs[asked.output])

    def forget(self, sequence: Sequence) -> None:
        self._asked.pop(sequence, None)
