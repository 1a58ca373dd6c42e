"""What drafts are likely to gain and to cost, learnt as the engine runs."""

import math

_PRIOR_TRIALS = 3  # that a drafter's own chance counts for
_FADING = 0.96  # of older trials, with each new one
_UNTRIED = 0.7  # the chance of a guess that is not made yet, before any trial
# Variances of logarithms: of a ratio of two times, and of the slope per step.
_NOISE, _DRIFT = 0.2**2, 0.03**2


class Acceptance:
    """How one request's guesses have fared, by the chance that the drafter gave them."""

    def __init__(self) -> None:
        self._records: dict[float, tuple[float, float]] = {}  # the hits and the trials

    def chance(self, claimed: float) -> float:
        hits, trials = self._records.get(claimed, (0, 0))
        return (hits + _PRIOR_TRIALS * claimed) / (trials + _PRIOR_TRIALS)

    def note(self, claimed: float, is_hit: bool) -> None:
        self.fade()
        hits, trials = self._records.get(claimed, (0, 0))
        self._records[claimed] = hits + is_hit, trials + 1

    def fade(self) -> None:
        """So a request that has given up on drafts tries them again now and then."""
        self._records = {
            it: (hits * _FADING, trials * _FADING) for it, (hits, trials) in self._records.items()
        }

    def gain(self, reached: float, price: float) -> float:
        """The tokens to expect of one more guess, less its `price`, which is paid only if it looks good."""
        kinds = [(_UNTRIED, 1.0), *((self.chance(it), trials) for it, (_, trials) in self._records.items())]
        return sum(max(0, reached * chance - price) * trials for chance, trials in kinds) / sum(
            it for _, it in kinds
        )


class StepCost:
    """A step takes `unit * (1 + slope * (tokens - 1))` seconds.

    A machine's speed drifts, so the slope is learnt from consecutive steps only, by a Kalman filter.
    """

    def __init__(self, slope: float) -> None:
        self.slope, self.unit = slope, 0.0
        self._variance, self._last = 0.5, (0, 0.0, 0)

    def of(self, tokens: int) -> float:
        """In units."""
        return 1 + self.slope * (tokens - 1)

    def note(self, tokens: int, seconds: float, behind: int) -> None:
        """A step that went `behind` others is timed from the last result, so only its like compares."""
        (before, earlier, behind_before), self._last = self._last, (tokens, seconds, behind)
        if before and before != tokens and behind == behind_before and min(seconds, earlier) > 0:
            surprise = math.log(seconds / earlier * self.of(before) / self.of(tokens))
            gradient, variance = 1 / self.of(before) - 1 / self.of(tokens), self._variance + _DRIFT
            gain = variance * gradient / (variance * gradient**2 + _NOISE)
            self.slope = min(1, max(1e-4, self.slope * math.exp(gain * min(0.5, max(-0.5, surprise)))))
            self._variance = variance * (1 - gain * gradient)
        unit = seconds / self.of(tokens)
        self.unit = min(unit, 0.8 * self.unit + 0.2 * unit) if self.unit else unit
