"""Choosing tokens. The settings mean what they mean in transformers, or else in OpenAI's API.

A module draws from the logits as they are. Where a setting changes them, the host gets them whole and draws.
"""

import math
import struct
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2s
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from sharding.errors import InputError
from sharding.ir.batch import MOST_CANDIDATES, Outputs
from sharding.ir.race import times
from sharding.theta.layout import Array

FORBIDDEN = "the settings for generating forbid every token"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity

Rule = Callable[
    [Sequence[int], Array], None
]  # given the new tokens, it forbids some of the next one's scores


@dataclass(frozen=True)
class Sampling:
    """The settings that decide a request's tokens."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0  # on the tokens of the prompt too
    presence_penalty: float = 0.0  # on new tokens only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_new_tokens: int = 0
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    forced_bos_token_id: int | None = None  # the second token of all
    forced_eos_token_id: int | list[int] | None = None  # the last that is allowed
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    def but(self, **asked: Any) -> "Sampling":
        """With the settings that are not None. Top-p or top-k alone samples at temperature 1."""
        given = {name: value for name, value in asked.items() if value is not None}
        if not self.temperature and given.keys() & {"top_p", "top_k"}:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)

    def __post_init__(self) -> None:
        for name, value, fits, range_ in (
            ("the temperature", self.temperature, 0 <= self.temperature < math.inf, "0 or more"),
            ("top-p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top-k", self.top_k, self.top_k >= 0, "0 or more"),
            ("min-p", self.min_p, 0 <= self.min_p <= 1, "from 0 to 1"),
            ("the seed", self.seed, (self.seed or 0) >= 0, "0 or more"),
            (
                "the repetition penalty",
                self.repetition_penalty,
                1e-6 <= self.repetition_penalty <= 1e6,
                "above 0 and at most a million",
            ),
        ):
            if not fits:
                raise InputError(f"{name} must be {range_}, not {value}")


class Constraint(Protocol):
    def forbid(self, logits: Array) -> None:
        """Set the logits of the tokens that may not come next to minus infinity."""

    def accept(self, token: int) -> None: ...

    def is_complete(self) -> bool: ...


class Draw(NamedTuple):
    """How one token is drawn from logits, as in `Choices`."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    first_seed: int = 0
    second_seed: int = 0


GREEDY = Draw()


class Score(NamedTuple):
    """The log-probabilities of a token and of the likeliest ones, before penalties and temperature."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class Sampler:
    """Chooses one sequence's tokens in turn, or tells a module how to."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        stream: int = 0,
        ends: Collection[int] = (),
        constraint: Constraint | None = None,
        budget: int = 0,
        rule: Rule | None = None,
    ) -> None:
        """Each `stream` has random numbers of its own, so the order of serving sequences is no matter."""
        self._sampling, self._ends, self._constraint = sampling, ends, constraint
        self._budget, self._rule = budget, rule
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._seed = (
            np.random.SeedSequence(None if sampling.seed is None else [sampling.seed, stream])
            .generate_state(4)
            .tobytes()
        )
        self._shortest = sampling.min_new_tokens or sampling.min_length - len(prompt)
        self._always_adjusts = bool(
            constraint
            or rule
            or sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.no_repeat_ngram_size
            or sampling.suppress_tokens
            or sampling.bad_words_ids
            or (sampling.temperature and sampling.top_k > MOST_CANDIDATES)
        )

    def draw(self, new: int) -> Draw | None:
        """How a module is to choose the token after so many new ones. None if that needs the whole logits."""
        sampling = self._sampling
        if self._always_adjusts or (new < self._shortest and self._ends) or self._forced(new):
            return None
        return None if sampling.begin_suppress_tokens and not new else self._draw(new)

    def draw_as_is(self, new: int) -> Draw:
        """The nearest that a module can do by itself."""
        draw = self._draw(new)
        return draw._replace(top_k=0) if draw.top_k > MOST_CANDIDATES else draw

    @property
    def is_complete(self) -> bool:
        """Whether its constraint allows no more tokens."""
        return bool(self._constraint and self._constraint.is_complete())

    def _draw(self, new: int) -> Draw:
        sampling = self._sampling
        if not sampling.temperature:
            return GREEDY
        seeds = struct.unpack("<2i", blake2s(self._seed + new.to_bytes(8), digest_size=8).digest())
        temperature = min(max(sampling.temperature, 1e-30), 1e30)
        return Draw(temperature, max(sampling.top_p, 1e-30), sampling.min_p, sampling.top_k, *seeds)

    def choose(self, logits: Array) -> int:
        scores = self._adjusted(logits)
        if scores.max() == -np.inf:
            raise InputError(FORBIDDEN)
        return drawn(scores, self._draw(len(self._tokens) - self._prompt_length))

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        if self._always_adjusts:
            self._seen.add(token)
            self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)

    def after(self, new: Sequence[int], logits: Array) -> Array:
        """The scores, had it chosen these tokens."""
        self._tokens[self._prompt_length :] = new
        self._seen, self._counts = set(self._tokens), Counter(new)
        return self._adjusted(logits)

    @cached_property
    def _bias(self) -> tuple[Array, Array]:
        bias = self._sampling.logit_bias
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    def _adjusted(self, logits: Array) -> Array:
        sampling, scores = self._sampling, logits.copy()
        scores[self._bias[0]] += self._bias[1]
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            new, counts = (np.fromiter(it, np.intp) for it in (self._counts, self._counts.values()))
            scores[new] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if banned := [token for token in self._banned() if 0 <= token < len(scores)]:
            scores[banned] = -np.inf
        if forced := [
            it for it in self._forced(len(self._tokens) - self._prompt_length) if 0 <= it < len(scores)
        ]:
            scores[:], scores[forced] = -np.inf, 0
        if self._rule:
            self._rule(self._tokens[self._prompt_length :], scores)
        if self._constraint:
            self._constraint.forbid(scores)
        return scores

    def _forced(self, new: int) -> list[int]:
        first, last = self._sampling.forced_bos_token_id, self._sampling.forced_eos_token_id
        if last is not None and new + 1 == self._budget:
            return last if isinstance(last, list) else [last]
        return [first] if first is not None and self._prompt_length + new == 1 else []

    def _banned(self) -> list[int]:
        sampling, tokens = self._sampling, self._tokens
        banned, new = list(sampling.suppress_tokens), len(tokens) - self._prompt_length
        if not new:
            banned += sampling.begin_suppress_tokens
        if new < self._shortest:
            banned += self._ends
        for *opening, last in filter(None, sampling.bad_words_ids):
            if tokens[-len(opening) :] == opening if opening else last not in self._ends:
                banned.append(last)
        if 0 < (size := sampling.no_repeat_ngram_size) <= len(tokens):
            grams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
            banned += grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1].tolist()
        return banned


def drawn(logits: Array, draw: Draw) -> int:
    """The winner of the race that a module runs too. The logits have a finite maximum."""
    if not draw.temperature:
        return int(logits.argmax())
    floor = np.partition(logits, -draw.top_k)[-draw.top_k] if 0 < draw.top_k < len(logits) else -np.inf
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(draw.temperature))
    weights *= logits >= floor
    least = max(draw.min_p, _least_in_nucleus(weights, draw.top_p) if draw.top_p < 1 else 0)
    # No time is so short that a token of a lesser weight could win.
    tokens = np.flatnonzero(weights >= max(least, 1e-11))
    return int(tokens[(weights[tokens] / times(tokens, (draw.first_seed, draw.second_seed))).argmax()])


def _least_in_nucleus(weights: Array, top_p: float) -> float:
    total = float(weights.sum())
    # The weights under this bound together hold less than 1 - top_p, and need not be sorted.
    likely = np.sort(weights[weights >= min(total * (1 - top_p) / len(weights), 1)])[::-1]
    return float(likely[min(int(likely.cumsum(dtype=float).searchsorted(top_p * total)), len(likely) - 1)])


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max()
    logprobs: Array = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def score_of(logits: Array, token: int, count: int) -> Score:
    logprobs, count = np.maximum(log_softmax(logits), _LEAST_LOGPROB), min(count, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    best.sort(key=lambda it: (-logits[it], it))
    return Score(token, float(logprobs[token]), [(it, float(logprobs[it])) for it in best])


def listed_score(outputs: Outputs[Array], index: int, count: int) -> Score:
    """That of one of a step's outputs. Tokens of no probability are not listed."""
    listed = zip(
        outputs.top_tokens[index, :count].tolist(), outputs.top_logprobs[index].tolist(), strict=False
    )
    likeliest = [(token, max(logprob, _LEAST_LOGPROB)) for token, logprob in listed if logprob > -math.inf]
    return Score(
        int(outputs.next_tokens[index]), max(float(outputs.logprobs[index]), _LEAST_LOGPROB), likeliest
    )
