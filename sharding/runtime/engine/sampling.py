"""Choosing a token from logits. The settings mean what they mean in transformers, or else in OpenAI's API."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

from sharding.errors import InputError
from sharding.theta.layout import Array

_BLOCK = 256

Rule = Callable[
    [Sequence[int], Array], None
]  # given the new tokens, it forbids some of the next one's scores


@dataclass(frozen=True)
class Sampling:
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


class Sampler:
    """Chooses one row's tokens in turn."""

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
        """Each `stream` has random numbers of its own, so the order of serving rows is no matter."""
        self._sampling, self._ends, self._constraint = sampling, ends, constraint
        self._budget, self._rule = budget, rule
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        seed = None if sampling.seed is None else [sampling.seed, stream]
        self._random = np.random.default_rng(seed) if sampling.temperature else None

    def __call__(self, logits: Array) -> int:
        scores = self._adjusted(logits)
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            raise InputError("the settings for generating forbid every token")
        if self._random:
            token = self._draw(scores - scores[token], self._random.random())
        self._tokens.append(token)
        self._seen.add(token)
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        return token

    def after(self, new: Sequence[int], logits: Array) -> Array:
        """The scores, had it chosen these tokens."""
        self._tokens[self._prompt_length :] = new
        self._seen, self._counts = set(self._tokens), Counter(new)
        return self._adjusted(logits)

    def _adjusted(self, logits: Array) -> Array:
        sampling, scores = self._sampling, logits.copy()
        if bias := sampling.logit_bias:
            scores[list(bias)] += list(bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            new, counts = (np.fromiter(it, np.intp) for it in (self._counts, self._counts.values()))
            scores[new] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if banned := [token for token in self._banned() if 0 <= token < len(scores)]:
            scores[banned] = -np.inf
        if forced := [token for token in self._forced() if 0 <= token < len(scores)]:
            scores[:], scores[forced] = -np.inf, 0
        if self._rule:
            self._rule(self._tokens[self._prompt_length :], scores)
        if self._constraint:
            self._constraint.forbid(scores)
        return scores

    def _forced(self) -> list[int]:
        first, last = self._sampling.forced_bos_token_id, self._sampling.forced_eos_token_id
        if last is not None and len(self._tokens) + 1 == self._prompt_length + self._budget:
            return last if isinstance(last, list) else [last]
        return [first] if first is not None and len(self._tokens) == 1 else []

    def _banned(self) -> list[int]:
        sampling, tokens = self._sampling, self._tokens
        banned, new = list(sampling.suppress_tokens), len(tokens) - self._prompt_length
        if not new:
            banned += sampling.begin_suppress_tokens
        if new < (sampling.min_new_tokens or sampling.min_length - self._prompt_length):
            banned += self._ends
        for *opening, last in filter(None, sampling.bad_words_ids):
            if tokens[-len(opening) :] == opening if opening else last not in self._ends:
                banned.append(last)
        if 0 < (size := sampling.no_repeat_ngram_size) <= len(tokens):
            grams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
            banned += grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1].tolist()
        return banned

    def _draw(self, scores: Array, chance: float) -> int:
        """`scores` are at most 0, and `chance` is between 0 and 1."""
        sampling, candidates = self._sampling, None
        if 0 < sampling.top_k < len(scores):
            candidates = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
            scores = scores[candidates]
        with np.errstate(over="ignore"):
            shares = np.exp(scores / np.float32(np.clip(sampling.temperature, 1e-30, 1e30)))
        least = max(sampling.min_p, _least_in_nucleus(shares, sampling.top_p) if sampling.top_p < 1 else 0)
        if least:
            shares *= shares >= least
        place = _pick(shares, chance)
        return place if candidates is None else int(candidates[place])


def _least_in_nucleus(shares: Array, top_p: float) -> float:
    total = float(shares.sum())
    # The shares under this bound together hold less than 1 - top_p, and need not be sorted.
    likely = np.sort(shares[shares >= min(total * (1 - top_p) / len(shares), 1)])[::-1]
    return float(likely[min(int(likely.cumsum(dtype=float).searchsorted(top_p * total)), len(likely) - 1)])


def _pick(shares: Array, chance: float) -> int:
    """First a block and then a place in it, since a running sum over the whole vocabulary is slow."""
    bounds = np.add.reduceat(shares, np.arange(0, len(shares), _BLOCK)).cumsum(dtype=float)
    block = int(np.searchsorted(bounds, chance * bounds[-1], "right"))
    low = bounds[block - 1] if block else 0.0
    within = (chance * bounds[-1] - low) / (bounds[block] - low)
    inner = shares[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=float)
    return block * _BLOCK + int(np.searchsorted(inner, min(within, 1 - 1e-12) * inner[-1], "right"))
