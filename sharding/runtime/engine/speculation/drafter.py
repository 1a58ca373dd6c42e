"""What every source of drafts answers."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.combined import State

_GRADES = 5


class Guess(NamedTuple):
    token: int
    chance: float  # one of a few values, each of which is corrected by how such guesses have fared

    @classmethod
    def of_model(cls, token: int, logprob: float) -> "Guess":
        return cls(token, (min(int(math.exp(logprob) * _GRADES), _GRADES - 1) + 1) / (_GRADES + 0.5))


class Drafter(ABC):
    looks_ahead = True  # it can go on from drafts that are still being checked

    @abstractmethod
    def guess(self, sequences: list[Sequence]) -> list[Guess | None]:
        """For each, the token after its tokens, which may end in drafts."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    def observe(self, spans: list[Span], results: Values, state: State) -> None:  # noqa: B027
        """Take note of a step whose drafts have been checked."""
