"""Drafts from a second model with the same vocabulary."""

from sharding.ir.batch import Outputs
from sharding.ir.functions import STEP
from sharding.runtime.engine.batching import guessing_inputs
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.pipeline import Stages
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.speculation.drafter import Drafter, Guess
from sharding.runtime.engine.state.combined import State


class DraftModel(Drafter):
    """Each sequence has a shadow with state of its own, which catches up by at most a step at a time."""

    def __init__(self, stages: Stages, capacity: Capacity, vocabulary: int) -> None:
        """The two models may pad their vocabularies to different sizes; `vocabulary` is the other's."""
        self._stages, self._capacity, self.state = stages, capacity, State(capacity, stages.submit)
        self._vocabulary = min(vocabulary, capacity.vocabulary)
        self._shadows: dict[Sequence, Sequence] = {}

    def guess(self, sequences: list[Sequence]) -> list[Guess | None]:
        spans, room = dict[Sequence, Span](), self._capacity.step
        for sequence in sequences[: self._capacity.batch]:
            if room and (span := self._next_span(self._shadow(sequence), room)):
                spans[sequence], room = span, room - (span.stop - span.start)
        if not spans:
            return [None] * len(sequences)
        own, ready = list(spans.values()), [it for it, span in spans.items() if span.stop == len(it.tokens)]
        tokens = [
            min(it, self._vocabulary - 1)
            for span in own
            for it in span.sequence.tokens[span.start : span.stop]
        ]
        draws = [it.draw_for_draft() if it in ready else None for it in spans]
        future = self._stages.submit(STEP, guessing_inputs(own, self.state, tokens, draws))
        for span in own:
            self.state.advance(span)
        outputs = Outputs.among(future.result())
        self.state.awaited()
        chosen = zip(ready, outputs.next_tokens.tolist(), outputs.logprobs.tolist(), strict=True)
        guesses = {
            it: Guess.of_model(token, logprob)
            for it, token, logprob in chosen
            if 0 <= token < self._vocabulary
        }
        return list(map(guesses.get, sequences))

    def _shadow(self, sequence: Sequence) -> Sequence:
        """With the sequence's tokens, and no state of any others."""
        if sequence not in self._shadows:
            self._shadows[sequence] = Sequence(sequence.request, sequence.arrival, self._capacity.refill_at)
        shadow = self._shadows[sequence]
        same, most = shadow.certain, min(len(shadow.tokens), len(sequence.tokens))
        while same < most and shadow.tokens[same] == sequence.tokens[same]:
            same += 1
        shadow.tokens[same:], shadow.drafts = sequence.tokens[same:], sequence.drafts
        if (kept := min(same, len(shadow.tokens) - 1)) < shadow.computed:
            self.state.truncate(shadow, kept)
        self.state.settle(shadow)
        shadow.wanted = shadow.certain - 1
        return shadow

    def _next_span(self, shadow: Sequence, room: int) -> Span | None:
        state, capacity = self.state, self._capacity
        if len(shadow.tokens) > min(capacity.longest, capacity.refill_at or capacity.longest):
            return None
        if shadow.computed < len(shadow.request.prompt):
            state.share(shadow)
        shadow.is_running = True
        stop = state.limit(shadow, min(len(shadow.tokens), shadow.computed + room))
        if not state.reserve(shadow, stop) or (stop > shadow.certain and not state.keep_way_back(shadow)):
            state.release(shadow)
            return None
        return Span(shadow, shadow.computed, stop)

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.state.release(shadow)
