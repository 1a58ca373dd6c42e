"""Choosing a token from logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sharding.errors import InputError
from sharding.theta.layout import Array


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None

    @classmethod
    def asked(cls, temperature: float | None, top_p: float | None, seed: int | None) -> "Sampling":
        """Top-p alone samples at temperature 1."""
        if temperature is None:
            temperature = 0.0 if top_p is None else 1.0
        return cls(temperature, 1.0 if top_p is None else top_p, seed)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and self.seed < 0:
            raise InputError(f"the seed must be 0 or more, not {self.seed}")

    def chooser(self, row: int) -> Callable[[Array], int]:
        """Each row draws from a stream of its own, so the order in which rows are served is no matter."""
        if self.temperature == 0:
            return lambda logits: int(logits.argmax())
        random = np.random.default_rng(None if self.seed is None else [self.seed, row])
        return lambda logits: self._draw(logits, random)

    def _draw(self, logits: Array, random: np.random.Generator) -> int:
        with np.errstate(over="ignore"):
            shares = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        shares /= shares.sum()
        candidates = np.arange(len(shares))
        if self.top_p < 1:
            # The tokens under this share together hold less than 1 - top_p, and need not be sorted.
            candidates = np.flatnonzero(shares >= min((1 - self.top_p) / len(shares), shares.max()))
            candidates = candidates[np.argsort(-shares[candidates], kind="stable")]
            candidates = candidates[: np.searchsorted(shares[candidates].cumsum(), self.top_p) + 1]
        kept = shares[candidates]
        return int(random.choice(candidates, p=kept / kept.sum()))
