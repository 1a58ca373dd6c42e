"""How many drafts each row of a step gets."""

import math
import time
from dataclasses import dataclass, field

from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.batching import PreparedStep
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.speculation.drafter import Drafter, Guess
from sharding.runtime.engine.speculation.estimates import Acceptance, StepCost
from sharding.runtime.engine.state.combined import State

MOST_DRAFTS = 16  # of a row in one step, unless their number is fixed
_LONGEST_ROW = 16  # tokens, after which a row gets drafts; recurrent state that was rolled back makes it long
_LEAST_CHANCE_AHEAD = 0.15  # that a step for an idle stage is of use


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    fixed: int | None = None  # the number of drafts; else it adapts
    slope: float = 0.15  # a first idea of what one more token adds to the time of a step of one


@dataclass
class _Record:
    acceptance: Acceptance = field(default_factory=Acceptance)
    # By position, also one that was not worth checking.
    guesses: dict[int, Guess] = field(default_factory=dict)


class Speculator:
    """It adds guesses, a round at a time, while they raise the tokens that a step gives for its time."""

    def __init__(self, speculation: Speculation, state: State, capacity: Capacity) -> None:
        self.drafter, self._fixed, self.cost = (
            speculation.drafter,
            speculation.fixed,
            StepCost(speculation.slope),
        )
        self._state, self._capacity = state, capacity
        self._records: dict[Sequence, _Record] = {}
        self._round_seconds = [0.0, 0.0]  # of the drafter's first round in a step, and of a later one

    def with_drafts(self, spans: list[Span]) -> list[Span]:
        last = [it for it, start, stop in spans if len(it.tokens) == stop <= start + _LONGEST_ROW]
        self._add_drafts(spans, last)
        return [Span(it, start, len(it.tokens) if it in last else stop) for it, start, stop in spans]

    def ahead(self, running: list[Sequence]) -> list[Span]:
        """A step for stages that would be idle, of rows whose last tokens are still being checked."""
        if not self.drafter.looks_ahead or self._capacity.has_slots:
            return []
        waiting = [it for it in running if it.computed == len(it.tokens) and it.awaited][
            : self._capacity.batch
        ]
        self._add_drafts([], waiting)
        return [Span(it, it.computed, len(it.tokens)) for it in waiting if it.computed < len(it.tokens)]

    def _add_drafts(self, spans: list[Span], sequences: list[Sequence]) -> None:
        capacity, cost = self._capacity, self.cost
        tokens = sum(stop - start for _, start, stop in spans)
        outputs = sum(max(0, stop - it.wanted) for it, _, stop in spans)
        room = min(capacity.step - tokens, capacity.outputs - outputs)
        # Tokens that are computed again, after their state was rolled back, are no progress.
        gained = float(
            sum(stop - start if start < len(it.request.prompt) else 1 for it, start, stop in spans)
        )
        reached, spent = dict.fromkeys((it for it in sequences if not it.request.search), 1.0), 0.0
        for turn in range(self._fixed or MOST_DRAFTS):
            rate = gained / (cost.of(tokens) + spent) if tokens else 0
            price = rate * cost.slope * (1 + capacity.has_slots)  # of one more token, in tokens
            guessing = [it for it in reached if self._can_grow(it)][: max(0, room)]
            if not guessing or not (self._fixed or self._is_worth(turn, guessing, reached, price, rate)):
                return
            before, reached = reached, {}
            for sequence, guess in zip(guessing, self._timed_guesses(turn, guessing), strict=True):
                if guess is None:
                    continue
                record = self._record(sequence)
                record.guesses[len(sequence.tokens)] = guess
                chance = before[sequence] * record.acceptance.chance(guess.chance)
                is_ahead = sequence.computed == len(sequence.tokens)
                is_good = self._chance_of_all(record) >= _LEAST_CHANCE_AHEAD if is_ahead else chance > price
                if (self._fixed or is_good) and self._append(sequence, guess.token):
                    reached[sequence] = 1 if is_ahead else chance
                    tokens, room, gained = tokens + 1, room - 1, gained + reached[sequence]
            spent += self._round_cost(turn)

    def _record(self, sequence: Sequence) -> _Record:
        if sequence not in self._records:
            self._records[sequence] = _Record()
        return self._records[sequence]

    @staticmethod
    def _chance_of_all(record: _Record) -> float:
        return math.prod(record.acceptance.chance(it.chance) for it in record.guesses.values())

    def _can_grow(self, sequence: Sequence) -> bool:
        """Not past its last token, nor past the length at which its rotary frequencies change."""
        length, limit = len(sequence.tokens), self._capacity.refill_at
        has_ended = sequence.drafts and sequence.tokens[-1] in sequence.request.ends
        return length < sequence.longest and length != limit and not has_ended

    def _round_cost(self, turn: int) -> float:
        return self._round_seconds[turn > 0] / self.cost.unit if self.cost.unit else 0

    def _is_worth(
        self, turn: int, sequences: list[Sequence], reached: dict[Sequence, float], price: float, rate: float
    ) -> bool:
        records = {it: self._record(it).acceptance for it in sequences}
        if sum(own.gain(reached[it], price) for it, own in records.items()) > rate * self._round_cost(turn):
            return True
        self._round_seconds[turn > 0] *= 0.99  # one slow round must not end all drafting
        for own in records.values() if not turn else ():
            own.fade()
        return False

    def _timed_guesses(self, turn: int, sequences: list[Sequence]) -> list[Guess | None]:
        """A request's first round does not count, since the drafter then reads its prompt."""
        is_usual, began = (
            all(it.certain > len(it.request.prompt) + 1 for it in sequences),
            time.perf_counter(),
        )
        guesses = self.drafter.guess(sequences)
        if is_usual and any(guesses):
            seconds, known = time.perf_counter() - began, self._round_seconds[turn > 0]
            self._round_seconds[turn > 0] = min(seconds, 0.8 * known + 0.2 * seconds)
        return guesses

    def _append(self, sequence: Sequence, token: int) -> bool:
        """Unless there is no room. No other sequence makes way for a draft."""
        state, stop = self._state, len(sequence.tokens) + 1
        if (
            state.limit(sequence, stop) < stop
            or not state.reserve(sequence, stop)
            or not state.keep_way_back(sequence)
        ):
            return False
        sequence.tokens.append(token)
        sequence.drafts += 1
        return True

    def note(self, sequence: Sequence, position: int, token: int) -> None:
        """The model's own token at this position."""
        if (record := self._records.get(sequence)) and (guess := record.guesses.pop(position, None)):
            record.acceptance.note(guess.chance, guess.token == token)
            if guess.token != token:
                record.guesses.clear()

    def observe(self, step: PreparedStep, results: Values, seconds: float, behind: int | None) -> None:
        """A step whose outputs have all been noted. If it queued behind its own rows, it is not timed."""
        is_short = all(stop - start <= _LONGEST_ROW + MOST_DRAFTS and start for _, start, stop in step.spans)
        if is_short and behind is not None:
            self.cost.note(sum(stop - start for _, start, stop in step.spans), seconds, behind)
        self.drafter.observe(step.spans, results, self._state)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.drafter.forget(sequence)
